"""`/metrics`, for Prometheus.

Every figure is read from the database, so each web process gives the same, and a restart resets none.
"""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from django.db.models import Count
from django.http import HttpResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request as HttpRequest
from rest_framework.views import APIView

from inference_site.accounts.models import ApiKey
from inference_site.api.http.auth import find_any_key, key_headers
from inference_site.automation.budgets import budget_gauges
from inference_site.automation.metric_names import CHOICES, COUNTERS, GAUGES, HISTOGRAMS, Name
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs.models import Request
from inference_site.monitoring.gauges import Gauges, read_gauges
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Node
from inference_site.usage import ledger
from inference_site.usage.models import ALL_TIME, UsageBucket
from inference_site.usage.stats import OUTCOMES, Details, Histogram, TrafficStats

NO_MODEL = ""  # the label of what was refused before its model was found
SLOT = ("model", "node", "number")  # what a replica shares with its successors
FINISH_REASONS = ("stop", "length", "abort", "error")
# These errors are exported before the first one happens, because a series that starts above 0 has no rate at first.
SERVICE_ERRORS = ("401 invalid_api_key", "500 internal_error", "503 database_unavailable")
MODEL_ERRORS = ("429 insufficient_quota", "429 queue_full", "429 rate_limit_exceeded", "503 model_unavailable")
NO_METRICS = Failure(
    403, "not_an_operator", "This needs an operator key, or one for metrics, as from `key create NAME --metrics-only`."
)


class MetricsKey(BaseAuthentication):
    """Admits operator keys, and keys for metrics alone."""

    def authenticate(self, request: HttpRequest) -> tuple[None, ApiKey]:
        key = find_any_key(*key_headers(request.META))
        if not (key.metrics_only or key.operator):
            raise ApiError(NO_METRICS)
        return None, key


class Metrics(APIView):
    """The view, which is also the collector that prometheus_client reads."""

    authentication_classes = [MetricsKey]

    def get(self, request: HttpRequest) -> HttpResponse:
        if scope := getattr(request, "scope", None):
            scope["tally"].flush()
        while ledger.settle():
            pass
        return HttpResponse(generate_latest(self), CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        names = dict(ServedModel.objects.values_list("pk", "name"))
        totals = {name: TrafficStats(details=Details()) for name in (NO_MODEL, *names.values())}
        for name, stats in UsageBucket.objects.filter(span=ALL_TIME).values_list("model_name", "stats"):
            totals.setdefault(name, TrafficStats(details=Details())).add(stats)
        yield from _outcomes(totals)
        yield from _traffic(totals)
        yield from _load(names)
        yield from _fleet(names)
        yield from budget_gauges()


def _outcomes(totals: dict[str, TrafficStats]) -> Iterator[Metric]:
    """Yields the counters of how requests ended, and of the errors that callers were sent."""
    requests = CounterMetricFamily("inference_requests", "Requests that have ended.", labels=["model", "status"])
    errors = CounterMetricFamily("inference_api_errors", "Errors sent to callers.", labels=["model", "status", "code"])
    for model, stats in totals.items():
        assert stats.details
        for outcome in OUTCOMES:
            requests.add_metric([model, outcome], stats.requests.get(outcome, 0))
        for error, count in (
            dict.fromkeys(MODEL_ERRORS if model else SERVICE_ERRORS, 0) | stats.details.api_errors
        ).items():
            errors.add_metric([model, *error.split(" ", 1)], count)
    yield from (requests, errors)


def _traffic(totals: dict[str, TrafficStats]) -> Iterator[Metric]:
    """Yields the counters of tokens and answers, and the histograms."""
    for name in COUNTERS:
        yield from _export(CounterMetricFamily, name, [([model], [_read(name, of)]) for model, of in totals.items()])
    totals = {model: stats for model, stats in totals.items() if model != NO_MODEL}
    choices = [
        ([model, reason], [_read(CHOICES, stats).get(reason, 0)])
        for model, stats in totals.items()
        for reason in FINISH_REASONS
    ]
    yield from _export(CounterMetricFamily, CHOICES, choices, "finished_reason")
    for name in HISTOGRAMS:
        series = [([model], _buckets_and_sum(_read(name, stats))) for model, stats in totals.items()]
        yield from _export(HistogramMetricFamily, name, series)


def _load(names: dict[int, str]) -> Iterator[Metric]:
    """Yields the gauges of what is waiting and running."""
    busy = read_gauges()
    for name in GAUGES:
        series = [([model], [_read(name, busy.get(model, Gauges()))]) for model in names.values()]
        yield from _export(GaugeMetricFamily, name, series)
    rows = GaugeMetricFamily("inference_batch_rows_waiting", "Rows of batches that are waiting.", labels=["model"])
    waiting = dict(Request.objects.queued().filter(batch__isnull=False).values_list("model").annotate(Count("status")))
    for pk, model in names.items():
        rows.add_metric([model], waiting.get(pk, 0))
    yield rows


def _fleet(names: dict[int, str]) -> Iterator[Metric]:
    """Yields the gauges of replicas and of the nodes' memory."""
    replicas = GaugeMetricFamily("inference_replicas", "Replicas in each state.", labels=["model", "state"])
    states = Counter(Replica.objects.live().values_list("model", "state"))
    states.update((pk, Replica.State.FAILED) for pk, _, _ in set(Replica.objects.failing().values_list(*SLOT)))
    for pk, model in names.items():
        for state in Replica.State.values:
            if state != Replica.State.STOPPED:
                replicas.add_metric([model, state], states[pk, state])
    yield replicas
    wanted = GaugeMetricFamily("inference_replicas_wanted", "Replicas that should always run.", labels=["model"])
    for served in ServedModel.objects.all():
        count = served.replica_count if served.is_on_every_node else served.least_replicas
        wanted.add_metric([served.name], count if served.enabled else 0)
    yield wanted
    memory = GaugeMetricFamily("inference_node_memory_bytes", "A node's memory.", labels=["node", "device", "kind"])
    for node in Node.objects.up():
        for device in node.memories:
            memory.add_metric([node.name, device.device, "total"], device.total_bytes)
            memory.add_metric([node.name, device.device, "used"], device.used_bytes)
    yield memory


def _export(family: type, name: Name, series: list[tuple[list[str], list]], *labels: str) -> Iterator[Metric]:
    """Yields a metric under our name and under vLLM's. Each series is its labels' values and its own."""
    ours = family(f"inference_{name.ours}", name.meaning, labels=["model", *labels])
    aliases = [family(f"vllm:{alias}", name.meaning, labels=["model_name", *labels]) for alias in name.vllm]
    for metric in (ours, *aliases):
        for label_values, values in series:
            if metric is ours or label_values[0] != NO_MODEL:
                metric.add_metric(label_values, *values)
        yield metric


def _read(name: Name, stats: TrafficStats | Gauges) -> Any:
    return attrgetter(name.source)(stats)


def _buckets_and_sum(histogram: Histogram) -> list:
    return [[(floatToGoString(bound), count) for bound, count in histogram.cumulative()], histogram.total]
