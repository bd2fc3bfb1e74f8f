import pytest
from tokenizers import Tokenizer

from tests.checkpoints import make_checkpoint
from tests.e2e.service import CREDENTIALS, Service

CONTEXT = 65536
ALLOWED = "https://app.example"
ENDLESS = {"model": "tiny", "prompt": "Hello", "max_tokens": CONTEXT - 100, "ignore_eos": True}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Its context is long, so that a request can outlast any test."""
    return make_checkpoint(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return Tokenizer.from_file(str(checkpoint / "tokenizer.json"))


@pytest.fixture(scope="package")
def shared_service(checkpoint, tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("service") / ("a folder with spaces, too long for a socket " + "x" * 100)
    env = CREDENTIALS | {"INFERENCE_CORS_ORIGINS": ALLOWED}
    with Service(data_dir, "--model", checkpoint, "--served-model-name", "tiny", **env) as service:
        yield service


@pytest.fixture
def service(shared_service):
    start = len(shared_service.log)
    yield shared_service.wait_until_ready()
    print(log := shared_service.log[start:])
    assert "Traceback" not in log
