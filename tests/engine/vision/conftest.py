from functools import cache

import pytest

from engine import LLM
from tests.vision import FIXTURES, REMOTE, Oracle, make_vision_checkpoint


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def find(family):
        return (
            FIXTURES / family if family in REMOTE else make_vision_checkpoint(tmp_path_factory.mktemp(family), family)
        )

    return find


@pytest.fixture(scope="session")
def llm_of(folder_of):
    """Its steps are short, so that every picture spans several chunks."""
    return cache(lambda family: LLM(folder_of(family), device="cpu", max_num_batched_tokens=50))


@pytest.fixture(scope="session")
def oracle_of(folder_of):
    return cache(lambda family: Oracle(folder_of(family)))
