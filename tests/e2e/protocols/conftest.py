import pytest

from tests.e2e.thinker import thinker

CONTEXT = 32768


@pytest.fixture(scope="package")
def shared_service(tmp_path_factory):
    with thinker(tmp_path_factory.mktemp("thinker"), context=CONTEXT) as service:
        yield service
