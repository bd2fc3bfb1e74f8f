"""What requests used, as the usage page, the charts and /metrics show it."""

import csv
import io
from datetime import timedelta

import pytest
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import INTERNAL
from inference_site.console.charts import PERIODS, Traffic
from inference_site.jobs.models import Request, Status
from inference_site.monitoring import gauges
from inference_site.registry.replicas import EngineLoad
from inference_site.usage import ledger
from inference_site.usage.models import Charge, DailyUsage, UsageBucket
from inference_site.usage.stats import Histogram, TrafficStats
from tests.inference_site.conftest import answered, claim


def test_each_request_is_counted_once_however_it_ends(new_request, replica):
    lost = claim(new_request().pk, replica)
    lost.requeue()
    answered(claim(lost.pk, replica), "abc", prompt_tokens=10)
    answered(lost, "abcdef", prompt_tokens=10)
    new_request().ask_to_cancel()
    new_request(), new_request()
    for _ in range(2):
        Request.objects.end(Status.FAILED, INTERNAL)
        ledger.settle()
    Request.objects.all().delete()
    counts = DailyUsage.objects.values_list("requests", "failed", "prompt_tokens", "completion_tokens")
    assert list(counts) == [(4, 2, 10, 3)]


@pytest.mark.parametrize("share", [0.5, 0.95])
def test_a_quantile_of_added_histograms_is_close_to_the_true_one(share):
    values, halves = [0.001 * 1.01**i for i in range(1000)], (Histogram(), Histogram())
    for i, value in enumerate(values):
        halves[i % 2].observe(value)
    halves[0].add(halves[1])
    assert halves[0].quantile(share) == pytest.approx(values[int(share * 1000)], rel=0.03)


def test_charts_put_traffic_and_load_at_their_times_and_old_buckets_are_forgotten(new_request, replica, app_key):
    now = timezone.now()
    for age, status in [(timedelta(hours=3), "failed"), (timedelta(days=40), "completed"), (timedelta(), "completed")]:
        (stats := TrafficStats()).first_token.observe(0.21)
        tokens = {"prompt_tokens": 10, "cached_tokens": 4, "stats": stats}
        Charge.objects.create(key=app_key, model_name="m", at=now - age, status=status, requests=1, **tokens)
    new_request()
    replica.beat(EngineLoad(running=3, waiting=2, cache_use=0.25))
    gauges.update_usage()

    def figures(period, model=""):
        return {chart["title"]: chart["figure"] for chart in Traffic(PERIODS[period], model).charts()}

    hour = figures("1h")
    assert [hour[name] for name in ("Queue depth", "KV cache use", "Cache hits", "Errors")] == [3, 0.25, 0.4, 0]
    assert 0.2 < hour["First token"] < 0.25
    assert [figures(period)["Requests"] for period in PERIODS] == [1, 2, 2, 2]
    assert figures("24h", "another")["Requests"] == 0
    assert UsageBucket.objects.filter(span__gt=0, start__lt=now - timedelta(days=31)).count() == 0
    assert (Charge.objects.count(), DailyUsage.objects.count() > 1) == (1, True)


def test_metrics_keep_a_models_name_as_one_label_and_outlive_its_requests(new_request, replica, client):
    name = 'a"} 1\nevil{x="\\'
    answered(claim(new_request(model_name=name).pk, replica), "abc", prompt_tokens=10)
    Request.objects.all().delete()
    new_request()
    secret = ApiKey(name="prometheus", operator=True).issue()
    text = client.get("/metrics", headers={"Authorization": f"Bearer {secret}"}).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name.removeprefix("inference_"), *sample.labels.values()): sample.value for sample in samples}
    assert values["requests_total", name, "completed"] == values["first_token_seconds_count", name] == 1
    assert (values["prompt_tokens_total", name], values["completion_tokens_total", name]) == (10, 3)
    assert values["queue_depth", "m"] == values["replicas", "m", "ready"] == 1


@pytest.mark.parametrize("name", ["=1+1", " @SUM(A1)", "+1", "-1", "\t=1"])
def test_a_name_in_the_export_is_never_a_formula(new_request, replica, admin_client, name):
    ApiKey.objects.update(name=name)
    answered(claim(new_request(model_name='é,"\n').pk, replica), "abc", prompt_tokens=10)
    content = admin_client.get("/admin/usage/export/").content.decode("utf-8-sig")
    (row,) = csv.DictReader(io.StringIO(content))
    assert (row["key"], row["model"], row["completion_tokens"]) == (f"'{name}", 'é,"\n', "3")


def test_usage_is_summed_by_key_model_or_day_within_the_filters(app_key, admin_client):
    for day, name, requests in [("2026-01-01", "a", 1), ("2026-01-02", "a", 2), ("2026-01-02", "b", 4)]:
        DailyUsage.objects.create(key=app_key, day=day, model_name=name, requests=requests)

    def sums(**query):
        groups = admin_client.get("/admin/usage/", {"since": "", "until": "", **query}).context["groups"]
        return [group["all_requests"] for group in groups]

    assert [sums(by=way) for way in ("key", "model", "day")] == [[7], [3, 4], [6, 1]]
    assert (sums(model="a", since="2026-01-02"), sums(until="2026-01-01"), sums(since="soon")) == ([2], [1], [])
