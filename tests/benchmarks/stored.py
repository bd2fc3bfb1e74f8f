"""A month of made-up traffic, written straight into the tables, with the sums that serving it would have left."""

import math
import random
from collections import Counter, defaultdict
from datetime import timedelta

from django.db import connection, transaction
from django.utils import timezone

from engine import SamplingParams
from engine.types.messages import Prompt
from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch, BatchStatus
from inference_site.common.errors import INTERNAL
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceOutput, Input, StoredInputs
from inference_site.protocols.openai import chat
from inference_site.registry.models import ServedModel
from inference_site.usage import ledger
from inference_site.usage.models import DailyUsage, UsageBucket
from inference_site.usage.stats import TrafficStats
from tests.benchmarks.batches import WORDS

PERIOD = timedelta(days=28)  # within the retention, so that none is removed meanwhile
MODELS, KEYS, BATCHES, PATTERNS, CHUNK = 5, 20, 20, 2000, 20_000
ENDINGS = {("completed", "stop"): 90, ("completed", "length"): 7, ("cancelled", "abort"): 2, ("failed", "error"): 1}
FIELDS = Request._meta.concrete_fields


def fill(count):
    """The oldest tenth are rows of batches. The model and the key named "unused" have no requests."""
    draw, now = random.Random(0), timezone.now()
    ServedModel.objects.create(name="unused", source="a/b", enabled=False)
    ApiKey(name="unused").issue()
    models = [ServedModel.objects.create(name=f"model-{i}", source="a/b", enabled=False) for i in range(MODELS)]
    keys = [ApiKey(name=f"Team {i}") for i in range(KEYS)]
    for key in keys:
        key.issue()
    size, done = (
        max(count // 10 // BATCHES, 1),
        {"status": BatchStatus.COMPLETED, "finished_at": now, "expires_at": now},
    )
    batches = [Batch.objects.create(key=keys[0], total=size, completed=size, **done) for _ in range(BATCHES)]
    patterns = [_pattern(draw, draw.choice(models), draw.choice(keys)) for _ in range(PATTERNS)]
    sums, stamp = Sums(now), connection.ops.adapt_datetimefield_value

    def row(number):
        request, stored = draw.choice(patterns)
        days = PERIOD.days * (1 - number / count)
        at = now - timedelta(days=days + math.sin(days * math.tau) / 12)  # busier at one time of day than at another
        first, each = draw.lognormvariate(-2, 0.6), draw.lognormvariate(-4, 0.3)
        sums.add(request, at, first, each)
        waits = {
            "started_at": first / 4,
            "first_token_at": first,
            "finished_at": first + each * request.completion_tokens,
        }
        own = {name: stamp(at + timedelta(seconds=seconds)) for name, seconds in waits.items()}
        own |= {"id": f"chatcmpl-{draw.getrandbits(128):032x}", "created_at": stamp(at), "queued_at": stamp(at)}
        if number < size * BATCHES:
            own |= {"batch_id": batches[number // size].pk, "line": number % size + 1}
        return list((stored | own).values())

    columns = ", ".join(connection.ops.quote_name(field.column) for field in FIELDS)
    insert = f"INSERT INTO {Request._meta.db_table} ({columns}) VALUES ({', '.join(['%s'] * len(FIELDS))})"
    for start in range(0, count, CHUNK):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.executemany(insert, [row(number) for number in range(start, min(start + CHUNK, count))])
    sums.store()
    if connection.vendor == "postgresql":  # as its autovacuum would have, in a month
        connection.cursor().execute("VACUUM ANALYZE")


def _pattern(draw, model, key):
    """A short chat, and the values of its columns."""
    asked, said = (draw.choices(WORDS, k=draw.randint(10, 110)) for _ in range(2))
    asked_ids, said_ids = ([draw.randrange(50_000) for _ in words] for words in (asked, said))
    [(status, reason)] = draw.choices(list(ENDINGS), list(ENDINGS.values()))
    body = {"model": model.name, "messages": [{"role": "user", "content": " ".join(asked)}]}
    spec = chat.parse(body).spec
    request = Request(
        kind="chat",
        status=status,
        finish_reason=reason,
        key=key,
        model=model,
        model_name=model.name,
        attempt=1,
        prompt_tokens=len(asked),
        cached_tokens=len(asked) // 32 * 16,
        completion_tokens=len(said),
        error=INTERNAL if status == "failed" else None,
        body=body,
        spec=spec,
        inputs=StoredInputs.of([Input(Prompt(tuple(asked_ids), " ".join(asked)), SamplingParams(seed=1))], spec.params),
        output=[ChoiceOutput(said_ids, " ".join(said), finish_reason=reason)],
    )
    return request, {f.column: f.get_db_prep_save(getattr(request, f.attname), connection) for f in FIELDS}


class Sums:
    def __init__(self, now):
        self._now, self._days, self._buckets = now, defaultdict(Counter), defaultdict(TrafficStats)

    def add(self, request, at, first_token, per_token):
        age = (self._now - at).total_seconds()
        span = 60 if age < 3600 else 1800 if age < 86400 else 3 * 3600  # the finest that a chart shows of that age
        stats = self._buckets[UsageBucket.start_of(span, at), request.model_name]
        day = self._days[request.key_id, at.date(), request.model_name]
        stats.requests[request.status] = stats.requests.get(request.status, 0) + 1
        stats.first_token.observe(first_token)
        stats.per_token.observe(per_token)
        stats.deepest_queue = max(stats.deepest_queue, int(first_token * 10))
        stats.fullest_cache = max(stats.fullest_cache, min(first_token, 1))
        day["requests"] += 1
        day["failed"] += request.status == "failed"
        for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
            setattr(stats, name, getattr(stats, name) + getattr(request, name))
            day[name] += getattr(request, name)
        stats.generated_tokens += request.completion_tokens

    def store(self):
        ledger.record(self._buckets)
        days = self._days.items()
        DailyUsage.objects.bulk_create(DailyUsage(key_id=k, day=d, model_name=m, **sums) for (k, d, m), sums in days)
