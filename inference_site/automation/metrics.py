"""`/metrics`, for Prometheus.

Every figure is read from the database, so each web process gives the same, and a restart resets none.
"""

from collections import Counter
from collections.abc import Iterator

from django.db.models import Count
from django.http import HttpResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request as HttpRequest
from rest_framework.views import APIView

from inference_site.accounts.models import ApiKey
from inference_site.api.http.auth import find_any_key
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs.models import Request, Status
from inference_site.monitoring.gauges import Gauges, read_gauges
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Node
from inference_site.usage import ledger
from inference_site.usage.models import ALL_TIME, UsageBucket
from inference_site.usage.stats import BOUNDS, TrafficStats

ENDINGS = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)
TOKENS = {"prompt": "Tokens of prompts.", "cached": "Prompt tokens from the cache.", "completion": "Tokens generated."}
LATENCIES = {"first_token": "From arrival to the first token.", "per_token": "A request's mean time for later tokens."}
GAUGES = {
    "queued": ("queue_depth", "Requests and sequences that are waiting, without rows of batches."),
    "running": ("running_sequences", "Sequences in the engines."),
    "cache_use": ("kv_cache_use_ratio", "The share of the fullest replica's KV cache that is held."),
}
SHOWN_BUCKETS = [index for index in range(len(BOUNDS)) if index % 10 in (0, 4, 7)]  # 1, 2.5 and 5 of each decade
NO_METRICS = Failure(
    403, "not_an_operator", "This needs an operator key, or one for metrics, as from `key create NAME --metrics-only`."
)


class MetricsKey(BaseAuthentication):
    """Admits operator keys, and keys for metrics alone."""

    def authenticate(self, request: HttpRequest) -> tuple[None, ApiKey]:
        key = find_any_key(request.META.get("HTTP_AUTHORIZATION", ""))
        if not (key.metrics_only or key.operator):
            raise ApiError(NO_METRICS)
        return None, key


class Metrics(APIView):
    """The view, which is also the collector that prometheus_client reads."""

    authentication_classes = [MetricsKey]

    def get(self, request: HttpRequest) -> HttpResponse:
        while ledger.settle():
            pass
        return HttpResponse(generate_latest(self), CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        names = dict(ServedModel.objects.values_list("pk", "name"))
        totals = dict(UsageBucket.objects.filter(span=ALL_TIME).values_list("model_name", "stats"))
        yield from _traffic({name: TrafficStats() for name in names.values()} | totals)
        yield from _load(names)
        yield from _fleet(names)


def _traffic(totals: dict[str, TrafficStats]) -> Iterator[Metric]:
    """Yields the counters and histograms of the requests that have ended."""
    requests = CounterMetricFamily("inference_requests", "Requests that have ended.", labels=["model", "status"])
    for model, stats in totals.items():
        for status in ENDINGS:
            requests.add_metric([model, status.value], stats.requests.get(status.value, 0))
    yield requests
    for kind, meaning in TOKENS.items():
        tokens = CounterMetricFamily(f"inference_{kind}_tokens", meaning, labels=["model"])
        for model, stats in totals.items():
            tokens.add_metric([model], getattr(stats, f"{kind}_tokens"))
        yield tokens
    for kind, meaning in LATENCIES.items():
        latency = HistogramMetricFamily(f"inference_{kind}_seconds", meaning, labels=["model"])
        for model, stats in totals.items():
            counts = (histogram := getattr(stats, kind)).cumulative()
            buckets = [*((str(BOUNDS[index]), counts[index]) for index in SHOWN_BUCKETS), ("+Inf", counts[-1])]
            latency.add_metric([model], buckets, histogram.seconds)
        yield latency


def _load(names: dict[int, str]) -> Iterator[Metric]:
    """Yields the gauges of what is waiting and running."""
    busy = read_gauges()
    for field, (name, meaning) in GAUGES.items():
        gauge = GaugeMetricFamily(f"inference_{name}", meaning, labels=["model"])
        for model in names.values():
            gauge.add_metric([model], getattr(busy.get(model, Gauges()), field))
        yield gauge
    rows = GaugeMetricFamily("inference_batch_rows_waiting", "Rows of batches that are waiting.", labels=["model"])
    waiting = dict(Request.objects.queued().filter(batch__isnull=False).values_list("model").annotate(Count("status")))
    for pk, model in names.items():
        rows.add_metric([model], waiting.get(pk, 0))
    yield rows


def _fleet(names: dict[int, str]) -> Iterator[Metric]:
    """Yields the gauges of replicas and of the nodes' memory."""
    replicas = GaugeMetricFamily("inference_replicas", "Replicas in each state.", labels=["model", "state"])
    states = Counter(Replica.objects.values_list("model", "state"))
    for pk, model in names.items():
        for state in Replica.State.values:
            if state != Replica.State.STOPPED:
                replicas.add_metric([model, state], states[pk, state])
    yield replicas
    memory = GaugeMetricFamily("inference_node_memory_bytes", "A node's memory.", labels=["node", "device", "kind"])
    for node in Node.objects.up():
        for device in node.memories:
            memory.add_metric([node.name, device.device, "total"], device.total_bytes)
            memory.add_metric([node.name, device.device, "used"], device.used_bytes)
    yield memory
