import secrets

import pytest
from django.conf import settings

from engine.info import ModelInfo
from inference_site.accounts.models import ApiKey
from inference_site.jobs.broker import broker
from inference_site.jobs.models import Request
from inference_site.registry.models import Replica, ServedModel
from tests.e2e.service import redis_server

INFO = ModelInfo(
    folder="/models/m",
    revision=None,
    family="llama",
    device="cpu",
    vocab_size=100,
    max_model_len=100,
    max_num_seqs=4,
    kv_cache_tokens=400,
    eos_token_ids=(2,),
    sampling_defaults={},
)


@pytest.fixture(scope="package")
def redis_url():
    with redis_server() as url:
        yield url


@pytest.fixture
def redis(redis_url, monkeypatch):
    monkeypatch.setattr(settings, "REDIS_URL", redis_url)
    broker.cache_clear()
    broker().redis.flushall()
    yield broker().redis
    broker.cache_clear()


@pytest.fixture
def model(db):
    return ServedModel.objects.create(name="m", source="owner/m")


@pytest.fixture
def replica(model):
    replica = Replica.begin(model, "a node")
    replica.become_ready(INFO)
    return replica


@pytest.fixture
def new_request(model):
    key = ApiKey(name="an app")
    key.issue()

    def create(**fields):
        given = {"kind": "completion", "key": key, "model": model, "model_name": "m", "body": {"prompt": "a"}}
        return Request.objects.create(id=f"cmpl-{secrets.token_hex(4)}", **given | fields)

    return create


@pytest.fixture
def files(settings, tmp_path):
    """Gives the contents of the media folder."""
    settings.MEDIA_ROOT = tmp_path / "media"
    return lambda: [path.read_bytes() for path in settings.MEDIA_ROOT.rglob("*") if path.is_file()]
