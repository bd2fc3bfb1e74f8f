import io
import secrets
from datetime import timedelta

import pytest
from django.conf import settings
from django.utils import timezone

from engine import SamplingParams
from engine.types.info import ModelInfo
from engine.types.messages import Prompt
from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.batches.processor import BatchProcessor
from inference_site.files import store
from inference_site.jobs.messaging.broker import broker
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput, Input
from inference_site.protocols.table import PROTOCOLS
from inference_site.registry.models import Replica, ServedModel
from tests.batch_files import COMPLETIONS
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
def app_key(db):
    key = ApiKey(name="an app")
    key.issue()
    return key


@pytest.fixture
def new_request(model, app_key):
    def create(**fields):
        given = {"kind": "completion", "key": app_key, "model": model, "model_name": "m", "body": {"prompt": "a"}}
        given |= fields
        if "spec" not in given:
            given["spec"] = PROTOCOLS[given["kind"]].parse({"model": "m"} | given["body"]).spec
        return Request.objects.create(id=f"cmpl-{secrets.token_hex(4)}", **given)

    return create


def claim(request_id, replica):
    """Starts the next attempt of a request as a worker would. Returns None if it isn't queued."""
    return next(iter(Request.objects.claimable(replica.model_id).filter(pk=request_id).claim(replica)), None)


def answered(claimed, text="a", *, prompt="a", prompt_tokens=1, **params):
    """Ends a request as its worker would. Each character of the answer is a token."""
    claimed.record_inputs([Input(Prompt((1,) * prompt_tokens, prompt), SamplingParams(**params))], "owner/m")
    claimed.output, claimed.first_token_at = [ChoiceOutput([1] * len(text), text, finish_reason="stop")], timezone.now()
    claimed.finish(Status.COMPLETED)


def upload(content, key, purpose="batch"):
    file = store.draft(io.BytesIO(content), key.pk, purpose, "a file")
    file.publish(None)
    return file


def process_batches():
    for _ in range(2):  # a batch's second stage may follow its first at once
        processor = BatchProcessor()
        while processor.work():
            pass


@pytest.fixture
def new_batch(model, app_key, files):
    def create(content, endpoint=COMPLETIONS, *, loaded=True, key=app_key):
        batch = Batch(key=key, endpoint=endpoint)
        batch.input_file_id = upload(content, key).id
        batch.submit(timedelta(days=1))
        if loaded:
            process_batches()
        return Batch.objects.get(pk=batch.pk)

    return create


@pytest.fixture
def files(settings, tmp_path):
    """Gives the contents of the media folder."""
    settings.MEDIA_ROOT = tmp_path / "media"
    return lambda: [path.read_bytes() for path in settings.MEDIA_ROOT.rglob("*") if path.is_file()]
