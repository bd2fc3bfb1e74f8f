import pytest

from tests.e2e.thinker import thinker


@pytest.fixture(scope="package")
def shared_service(tmp_path_factory):
    with thinker(tmp_path_factory.mktemp("thinker"), context=32768) as service:
        yield service
