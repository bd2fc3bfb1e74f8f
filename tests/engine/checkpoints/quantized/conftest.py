import pytest

from tests.quantized import apply_fixture, make_base


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def checkpoint_in(base, tmp_path):
    """Makes the checkpoint of a fixture, which a test may change."""

    def make(name):
        apply_fixture(base, name, tmp_path / name)
        return tmp_path / name

    return make
