from pathlib import Path

import pytest

from engine import LLM
from engine.checkpoints.hub import fetch_weights, find_checkpoint
from tests.checkpoints import SMOLLM2, make_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"), dtype="bfloat16")


@pytest.fixture(scope="session")
def llm(tiny):
    return LLM(tiny, device="cpu")


@pytest.fixture(scope="session")
def smollm2_folder() -> Path:
    checkpoint = find_checkpoint(SMOLLM2)
    fetch_weights(SMOLLM2, checkpoint)
    return checkpoint.folder
