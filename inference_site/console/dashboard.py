"""The console's first page: what to do next, how the service is doing, and on which machines."""

from django.http import HttpRequest, HttpResponse

from inference_site.accounts.models import ApiKey
from inference_site.console.charts import PERIODS, Traffic
from inference_site.console.pages import page
from inference_site.monitoring.gauges import Gauges, read_gauges
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Node
from inference_site.usage import ledger
from inference_site.usage.models import DailyUsage


def dashboard(request: HttpRequest) -> HttpResponse:
    if not request.user.has_perm("usage.view_dailyusage"):
        return page(request, "no_role", "Dashboard")
    ledger.settle()
    models = list(ServedModel.objects.prefetch_related("replicas"))
    chosen = next((model.name for model in models if str(model.pk) == request.GET.get("model")), "")
    period = request.GET["period"] if request.GET.get("period") in PERIODS else "1h"
    traffic, gauges = Traffic(PERIODS[period], chosen), read_gauges()
    live = [replica for model in models for replica in model.replicas.all() if replica.state not in Replica.ENDED]
    steps = {
        "model": bool(models),
        "request": DailyUsage.objects.exists(),
        "key": ApiKey.objects.filter(first=False, owner=None).exists(),
    }
    nodes = list(Node.objects.all())
    return page(
        request,
        "dashboard",
        "Dashboard",
        steps=None if all(steps.values()) else steps,
        periods=PERIODS,
        period=period,
        chosen=chosen,
        data={"labels": traffic.labels, "charts": traffic.charts()},
        models=[(model, gauges.get(model.name, Gauges())) for model in models],
        nodes=[(node, sum(replica.node == node.name for replica in live)) for node in nodes],
        no_node=not any(node.is_up for node in nodes),
    )
