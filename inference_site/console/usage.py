"""Usage by key, model and day, as a table and as CSV."""

import csv
from datetime import date
from typing import Any

from django import forms
from django.db.models import QuerySet, Sum
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.console.pages import attachment, page, paged
from inference_site.usage import ledger
from inference_site.usage.models import DailyUsage

COUNTS = ("requests", "failed", "prompt_tokens", "cached_tokens", "completion_tokens")
SUMS = {f"all_{name}": Sum(name, default=0) for name in COUNTS}
GROUPS = {"key": ("key", "key__name"), "model": ("model_name",), "day": ("day",)}
FORMULA_STARTS = ("=", "+", "-", "@")


class UsageFilter(forms.Form):
    """The filters of the usage page, which default to this month."""

    since = forms.DateField(label="From", required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(label="To", required=False, widget=forms.DateInput({"type": "date"}))
    key = forms.ModelChoiceField(
        ApiKey.objects.order_by("name"),
        required=False,
        empty_label="Any key",
        widget=forms.Select({"aria-label": "Key", "class": "c-brief"}),
    )
    model = forms.CharField(required=False, widget=forms.Select({"aria-label": "Model", "class": "c-brief"}))

    def __init__(self, request: HttpRequest) -> None:
        today: date = timezone.now().date()
        super().__init__({"since": today.replace(day=1).isoformat(), "until": today.isoformat(), **request.GET.dict()})

    def rows(self) -> QuerySet[DailyUsage]:
        """Returns the daily usage that matches, brought up to date. Nothing matches a filter that is invalid."""
        ledger.settle()
        if not self.is_valid():
            return DailyUsage.objects.none()
        lookups = {"since": "day__gte", "until": "day__lte", "key": "key", "model": "model_name"}
        return DailyUsage.objects.filter(**{lookups[name]: value for name, value in self.cleaned_data.items() if value})


def usage(request: HttpRequest) -> HttpResponse:
    """Renders the usage, summed by key, model or day."""
    form = UsageFilter(request)
    rows, by = form.rows(), request.GET["by"] if request.GET.get("by") in GROUPS else "key"
    names = DailyUsage.objects.exclude(model_name="").order_by("model_name").values_list("model_name", flat=True)
    form.fields["model"].widget.choices = [("", "Any model"), *((name, name) for name in names.distinct())]
    order = ["-day"] if by == "day" else ["-all_completion_tokens", *GROUPS[by]]
    groups = paged(request, rows.values(*GROUPS[by]).annotate(**SUMS).order_by(*order))
    most = max((group["all_completion_tokens"] for group in groups), default=0)
    return page(
        request,
        "usage",
        "Usage",
        form=form,
        by=by,
        ways=GROUPS,
        groups=groups,
        most=most,
        totals=rows.aggregate(**SUMS),
    )


def export(request: HttpRequest) -> HttpResponse:
    """Returns the usage as CSV, with a row for each day, key and model."""
    rows = UsageFilter(request).rows().order_by("day", "key", "model_name")
    columns = ("day", "key", "key__name", "model_name", *COUNTS)
    response = HttpResponse("\N{BYTE ORDER MARK}", "text/csv; charset=utf-8", headers=attachment("usage.csv"))
    writer = csv.writer(response, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["day", "key_id", "key", "model", *COUNTS])
    writer.writerows(map(_escape_formula, row) for row in rows.values_list(*columns))
    return response


def _escape_formula(cell: Any) -> Any:
    """Quotes text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS) else cell
