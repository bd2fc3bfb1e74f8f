"""What /metrics counts, and as whose fault."""

from datetime import timedelta

import pytest
from django import db
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from engine import SamplingParams
from engine.types import Prompt
from inference_site.accounts.models import ApiKey
from inference_site.common.errors import INTERNAL, NO_STORAGE, Failure
from inference_site.console.charts import PERIODS, Traffic
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput, Input
from inference_site.monitoring import gauges
from inference_site.protocols.table import ENDPOINTS
from inference_site.registry.models import Replica
from inference_site.registry.replicas import DOWN_SHOWN, STABLE_AFTER
from inference_site.usage import ledger
from inference_site.usage.models import Charge, DailyUsage, UsageBucket
from inference_site.usage.stats import TrafficStats
from inference_site.usage.tally import Tally
from tests.batch_files import jsonl
from tests.inference_site.conftest import INFO, answered, claim
from tests.prometheus import Scrape
from tests.web_server import bearer, web  # noqa: F401

# ruff: noqa: F811

ROUTE, BODY = "/v1/completions", {"model": "m", "prompt": "a", "background": True}
TOO_LONG = Failure(400, "context_length_exceeded", "The prompt is too long.")


@pytest.fixture
def operator(db):
    return {"Authorization": f"Bearer {ApiKey(name='prometheus', operator=True).issue()}"}


@pytest.fixture
def scrape(client, operator):
    return lambda: Scrape(client.get("/metrics", headers=operator))


def charted_errors():
    return next(chart["figure"] for chart in Traffic(PERIODS["1h"], "").charts() if chart["title"] == "Errors")


@pytest.mark.parametrize("by_worker", [True, False])
@pytest.mark.parametrize(
    ("error", "ours"), [(TOO_LONG, 0), (Failure(429, "insufficient_quota", ""), 0), (INTERNAL, 1), (NO_STORAGE, 1)]
)
def test_only_a_5xx_is_our_failure(new_request, replica, scrape, by_worker, error, ours):
    request = claim(new_request().pk, replica)
    request.finish(Status.FAILED, error) if by_worker else Request.objects.end(Status.FAILED, error)
    now = scrape()
    assert [now("requests_total", status=status) for status in ("failed", "refused")] == [ours, 1 - ours]
    assert (*DailyUsage.objects.values_list("requests", "failed").get(), charted_errors()) == (1, ours, ours)


def test_bad_rows_of_a_batch_are_refused_and_invent_no_model(new_batch, scrape):
    new_batch(jsonl([{"model": "invented", "prompt": "a"}, {"model": "m", "prompt": "a", "temperature": -1}]))
    now = scrape()
    assert [now("requests_total", status=status) for status in ("failed", "refused")] == [0, 2]
    assert "invented" not in now.text


def test_a_requests_phases_lengths_and_endings_are_measured(new_request, replica, scrape):
    arrival = timezone.now() - timedelta(seconds=100)
    request = claim(new_request(created_at=arrival, body={"prompt": "a", "n": 2}).pk, replica)
    request.record_inputs([Input(Prompt((1,) * 30, "a"), SamplingParams(n=2))], "owner/m")
    request.scheduled_at, request.first_token_at = (arrival + timedelta(seconds=seconds) for seconds in (4, 10))
    request.output = [ChoiceOutput([1] * 3, finish_reason="stop"), ChoiceOutput([1] * 10, finish_reason="length")]
    request.finish(Status.COMPLETED)
    now = scrape()
    seconds = {"e2e_request_latency": 100, "request_decode_time": 90, "request_time_per_output_token": 10}
    for name, value in seconds.items():
        assert now(f"vllm:{name}_seconds_sum", model_name="m") == pytest.approx(value, rel=0.5)
    exact = {
        "request_queue_time_seconds_sum": 4,
        "request_prefill_time_seconds_sum": 6,
        "time_to_first_token_seconds_sum": 10,
        "request_prompt_tokens_sum": 30,
        "request_generation_tokens_sum": 13,
        "request_generation_tokens_count": 2,
        "request_max_num_generation_tokens_sum": 10,
        "generation_tokens_total": 13,
    }
    assert {name: now(f"vllm:{name}", model_name="m") for name in exact} == exact
    assert [now("vllm:request_generation_tokens_bucket", le=le) for le in ("2.0", "5.0", "10.0")] == [0, 1, 2]
    assert [now("vllm:request_success_total", finished_reason=why) for why in ("stop", "length", "abort")] == [1, 1, 0]


def test_no_counter_falls_for_retention_a_deleted_model_or_a_clock_that_is_behind(new_request, replica, model, scrape):
    answered(claim(new_request().pk, replica), "abc")
    before = scrape()
    answered(claim(new_request(created_at=timezone.now() + timedelta(hours=1)).pk, replica), "abc")
    ledger.settle()
    Charge.objects.update(at=timezone.now() - timedelta(days=99))
    UsageBucket.objects.filter(span__gt=0).update(start=F("start") - timedelta(days=99))
    gauges.update_usage()
    Request.objects.all().delete()
    model.delete()
    counters = [one for one in before.samples if one.name.endswith(("_total", "_sum", "_count", "_bucket"))]
    after = {(one.name, *one.labels.values()): one.value for one in scrape().samples}
    assert [one for one in counters if after[one.name, *one.labels.values()] < one.value] == []


def test_a_scrape_reads_no_finished_request(new_request, replica, scrape):
    answered(claim(new_request().pk, replica))
    scrape()
    with CaptureQueriesContext(connection) as queries:
        scrape()
    on_requests = [query["sql"] for query in queries if "jobs_request" in query["sql"]]
    assert on_requests and all("\"status\" = 'queued'" in sql for sql in on_requests)


def test_refusals_that_store_nothing_are_counted_with_no_write_of_their_own(web, model, operator):
    limited = bearer("limited")
    ApiKey.objects.filter(name="limited").update(concurrent_requests=1)
    app, stranger = web.client(limited), web.client({"Authorization": "Bearer wrong"})
    assert [app.post(ROUTE, json=BODY).status_code for _ in range(3)] == [202, 429, 429]
    assert {stranger.post(route, json=BODY).status_code for route in ENDPOINTS} == {401}
    assert stranger.get("/v1/models").status_code == 401
    assert app.post(ROUTE, json=BODY | {"model": "invented"}).status_code == 404
    Replica.begin(model, "a node").end("It doesn't fit.", failed=True)
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = {"model": "m", "messages": [{"role": "user", "content": [picture]}]}
    assert app.post(ROUTE, json=BODY).status_code == app.post("/v1/chat/completions", json=chat).status_code == 503
    assert app.get("/ready", params={"model": "m"}).status_code == 503
    assert not UsageBucket.objects.exists() and not Charge.objects.exists()

    now = Scrape(web.client(operator).get("/metrics"))
    errors = [one for one in now.samples if one.name == "inference_api_errors_total" and one.value]
    assert {(one.labels["model"], one.labels["status"], one.labels["code"]): one.value for one in errors} == {
        ("m", "429", "rate_limit_exceeded"): 2,
        ("", "401", "invalid_api_key"): len(ENDPOINTS) + 1,
        ("", "404", "model_not_found"): 1,
        ("m", "503", "model_unavailable"): 2,
    }
    assert now("requests_total") == now("requests_total", model="m", status="failed") == charted_errors() == 2


def test_a_tally_keeps_its_counts_while_the_database_is_down(model, scrape, monkeypatch):
    def refuse(_):
        raise db.OperationalError

    (tally := Tally()).add("m", TrafficStats(requests={"failed": 2}))
    with monkeypatch.context() as patch, pytest.raises(db.Error):
        patch.setattr(ledger, "record", refuse)
        tally.flush()
    tally.add("m", TrafficStats(requests={"failed": 1}))
    tally.flush(), tally.flush()
    assert scrape()("requests_total", status="failed") == 3


@pytest.mark.parametrize("gets_ready", [True, False])
def test_a_replica_that_keeps_crashing_is_failed_until_it_has_proved_stable(model, scrape, gets_ready):
    def failed():
        return scrape()("replicas", model="m", state="failed")

    seen = []
    for _ in range(3):
        replica = Replica.begin(model, "a node")
        if gets_ready:
            replica.become_ready(INFO)
        seen.append(failed())
        replica.end("The engine was killed.")
        seen.append(failed())
    assert seen == [0, 1, 0, 1, 1, 1]
    (replica := Replica.begin(model, "a node")).become_ready(INFO)
    assert failed() == 1
    Replica.objects.filter(pk=replica.pk).update(ready_at=timezone.now() - 2 * STABLE_AFTER)
    assert failed() == 0
    replica.end("The engine was killed.")
    Replica.begin(model, "a node")
    assert failed() == 0


def test_a_replica_that_cannot_load_counts_once_and_one_that_stopped_or_is_long_gone_does_not(model, scrape):
    for _ in range(3):
        Replica.begin(model, "a small node").end("It doesn't fit.", failed=True)
        Replica.begin(model, "a restarted node").end()
    Replica.begin(model, "a retired node").end("Its worker stopped sending heartbeats.")
    Replica.objects.filter(node="a retired node").update(heartbeat_at=timezone.now() - DOWN_SHOWN)
    assert scrape()("replicas", state="failed") == 1
