import pytest

from tests.e2e.service import CREDENTIALS, Service
from tests.pooling import make_classifier, make_embedder, make_reranker

PROMPTS = {"query": "query: ", "passage": "passage: "}


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    return {
        "embedder": make_embedder(root / "embedder", prompts=PROMPTS),
        "reranker": make_reranker(root / "reranker"),
        "classifier": make_classifier(root / "classifier"),
    }


@pytest.fixture(scope="package")
def shared_service(checkpoint, folders, tmp_path_factory):
    """One `serve` with a model of each task."""
    models = folders | {"tiny": checkpoint}
    flags = [part for folder in models.values() for part in ("--model", folder)]
    with Service(tmp_path_factory.mktemp("service"), *flags, "--served-model-name", *models, **CREDENTIALS) as service:
        yield service
