"""A key's limits, judged as requests are stored."""

from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError
from inference_site.jobs import dispatch
from inference_site.jobs.limits import Admission
from inference_site.jobs.models import Request
from inference_site.protocols.openai.completions import PROTOCOL
from inference_site.usage import ledger
from inference_site.usage.models import Charge, next_month_start
from tests.batch_files import jsonl
from tests.inference_site.conftest import answered, claim, process_batches

SPEC = PROTOCOL.parse({"model": "m", "prompt": "a"}).spec
ROW = {"model": "m", "prompt": "a"}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=timezone.now())
    monkeypatch.setattr(timezone, "now", lambda: clock.now)
    return clock


@pytest.fixture
def ask(model, app_key, redis):
    """Gives the stored request or the refusal's code, and the headers."""

    def submit(**limits):
        ApiKey.objects.update(**limits)
        admission = Admission(key := ApiKey.objects.get())
        request = Request(id=PROTOCOL.new_id(), kind=PROTOCOL.kind, key=key, model_name="m", spec=SPEC)
        try:
            return dispatch.submit(request, admission=admission), admission.headers
        except ApiError as error:
            return (error.failure.status, error.failure.code), admission.headers

    return submit


def spend(request, replica, tokens):
    answered(claim(request.pk, replica), prompt_tokens=tokens - 1)
    Charge.objects.filter(pk=Charge.objects.latest("pk").pk).update(at=timezone.now())


def test_requests_a_minute_come_in_one_burst_and_then_evenly(ask, clock):
    clock.now += timedelta(minutes=5)
    assert [ask(requests_per_minute=3)[1]["x-ratelimit-remaining-requests"] for _ in range(3)] == ["2", "1", "0"]
    assert ask() == (
        (429, "rate_limit_exceeded"),
        {
            "x-ratelimit-limit-requests": "3",
            "x-ratelimit-remaining-requests": "0",
            "x-ratelimit-reset-requests": "60s",
            "Retry-After": "20",
            "retry-after-ms": "20000",
        },
    )
    clock.now += timedelta(seconds=20)
    ask(), ask()
    assert Request.objects.count() == 4


def test_tokens_a_minute_are_those_reported_and_come_back_a_minute_later(ask, replica, clock):
    spend(ask(tokens_per_minute=100)[0], replica, 70)
    clock.now += timedelta(seconds=15)
    request, headers = ask()
    assert (headers["x-ratelimit-remaining-tokens"], headers["x-ratelimit-reset-tokens"]) == ("30", "45s")
    spend(request, replica, 40)
    ledger.settle()
    refusal, headers = ask()
    assert (refusal, headers["Retry-After"]) == ((429, "rate_limit_exceeded"), "45")
    clock.now += timedelta(seconds=45)
    assert ask()[1]["x-ratelimit-remaining-tokens"] == "60"


def test_a_request_over_the_limit_at_once_costs_nothing_and_fits_when_another_ends(ask, clock):
    first, _ = ask(concurrent_requests=1, requests_per_minute=10)
    refusal, headers = ask()
    assert (refusal, headers["x-ratelimit-remaining-requests"]) == ((429, "rate_limit_exceeded"), "9")
    dispatch.cancel(first)
    assert ask()[0].status == "queued"


@pytest.mark.parametrize("settled", [False, True])
def test_a_months_budget_outlives_its_requests_and_ends_with_the_month(ask, replica, clock, settled):
    spend(ask(monthly_tokens=50)[0], replica, 49)
    request, _ = ask()
    running = claim(request.pk, replica)
    dispatch.delete(request)
    answered(running)
    if settled:
        ledger.settle()
    assert ask()[0] == (429, "insufficient_quota")
    clock.now = next_month_start()
    assert ask()[0].status == "queued"


def test_a_batch_stops_when_its_keys_budget_is_spent_and_no_other_starts(new_batch, app_key, replica):
    ApiKey.objects.update(monthly_tokens=10)
    batch = new_batch(jsonl([ROW] * 3))
    answered(batch.requests.claim(replica)[0], prompt_tokens=10)
    process_batches()
    batch.refresh_from_db()
    assert (batch.status, batch.completed) == ("completed", 1)
    assert [row.error.code for row in batch.requests.filter(status="failed")] == ["insufficient_quota"] * 2
    app_key.refresh_from_db()
    with pytest.raises(ApiError, match="10 tokens for the month"):
        new_batch(jsonl([ROW]))


def test_a_key_that_is_restricted_neither_sees_nor_uses_other_models(ask, new_batch, app_key, client):
    headers = {"Authorization": f"Bearer {app_key.issue()}"}
    assert ask(allowed_models=["another"])[0] == (403, "model_not_allowed")
    assert client.get("/v1/models", headers=headers).json()["data"] == []
    assert client.get("/v1/models/m", headers=headers).status_code == 403
    assert new_batch(jsonl([ROW])).requests.get().error.code == "model_not_allowed"
    assert ask(allowed_models=["another", "m"])[0].status == "queued"


def test_a_key_works_until_it_expires(app_key, clock):
    app_key.expires_at = clock.now + timedelta(seconds=1)
    assert ApiKey.find(secret := app_key.issue()) == app_key
    clock.now = app_key.expires_at
    assert (ApiKey.find(secret), app_key.state) == (None, "expired")


def test_a_precheck_refuses_what_a_request_would_be_refused_for_and_uses_up_nothing(ask, app_key):
    ApiKey.objects.update(requests_per_minute=1)
    app_key.refresh_from_db()
    dispatch.precheck("m", Admission(app_key))
    assert ask()[0].status == "queued"
    with pytest.raises(ApiError, match="1 requests a minute"):
        dispatch.precheck("m", Admission(app_key))
    with pytest.raises(ApiError, match="isn't served"):
        dispatch.precheck("another", Admission(app_key))


def test_a_queue_that_one_key_has_filled_still_takes_an_equal_share_of_anothers(model, redis, settings):
    settings.MAX_QUEUE = 12

    def accepted(key):
        with suppress(ApiError):
            for _ in range(20):
                dispatch.submit(Request(id=PROTOCOL.new_id(), kind=PROTOCOL.kind, key=key, model_name="m", spec=SPEC))
        return key.requests.count()

    keys = [ApiKey.objects.create(name=name, digest=name) for name in "abc"]
    assert [accepted(key) for key in (*keys, keys[0])] == [12, 6, 4, 12]
