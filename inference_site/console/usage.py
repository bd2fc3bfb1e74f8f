"""Usage and its cost by key, team, model and day, as a table and as CSV."""

from django.http import HttpRequest, HttpResponse

from inference_site.accounts.models import ApiKey, Team
from inference_site.console.pages import attachment, page, paged
from inference_site.usage.models import DailyUsage
from inference_site.usage.report import GROUPS, SUMS, UsageFilter, summed, write_csv


def usage(request: HttpRequest) -> HttpResponse:
    """Renders the usage, summed by key, team, model or day."""
    form = UsageFilter(request.GET.dict())
    rows, by = form.rows(), request.GET["by"] if request.GET.get("by") in GROUPS else "key"
    names = DailyUsage.objects.exclude(model_name="").order_by("model_name").values_list("model_name", flat=True)
    form.fields["model"].widget.choices = [("", "Any model"), *((name, name) for name in names.distinct())]
    order = ["-day"] if by == "day" else ["-all_cost", "-all_completion_tokens", *GROUPS[by].values()]
    groups = paged(request, summed(rows, [by]).order_by(*order))
    totals = rows.aggregate(**SUMS)
    keys = ApiKey.objects.in_bulk([group["key"] for group in groups if by == "key"])
    for group in groups:
        group["mark"] = keys[group["key"]].mark if keys else ""
        group["bar"] = group["all_cost" if totals["all_cost"] else "all_completion_tokens"]
    return page(
        request,
        "usage",
        "Usage",
        form=form,
        by=by,
        ways=GROUPS,
        groups=groups,
        most=max((group["bar"] for group in groups), default=0),
        totals=totals,
        has_teams=Team.objects.exists(),
    )


def export(request: HttpRequest) -> HttpResponse:
    """Returns the usage as CSV, with a row for each day, key, model and team."""
    if not (form := UsageFilter(request.GET.dict())).is_valid():
        return usage(request)
    response = HttpResponse(content_type="text/csv; charset=utf-8", headers=attachment("usage.csv"))
    write_csv(response, form.rows())
    return response
