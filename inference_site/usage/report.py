"""Filters and sums the daily usage, for the console's page, for `/api/usage` and for the CSV that both give."""

import csv
from collections.abc import Mapping, Sequence
from typing import Any

from django import forms
from django.db.models import QuerySet, Sum
from django.utils import timezone

from inference_site.accounts.models import ApiKey, Team
from inference_site.usage import ledger
from inference_site.usage.models import DailyUsage

COUNTS = ("requests", "failed", "prompt_tokens", "cached_tokens", "completion_tokens")
SUMS = {f"all_{name}": Sum(name, default=0) for name in (*COUNTS, "cost")}
# Each way to group, with its columns: their names in a report, and in a query.
GROUPS = {
    "key": {"key_id": "key", "key": "key__name"},
    "team": {"team_id": "team", "team": "team__name"},
    "model": {"model": "model_name"},
    "day": {"day": "day"},
}
FINEST = ("day", "key", "model", "team")
COLUMNS = ("day", "key_id", "key", "model", *COUNTS, "team_id", "team", "cost")
COST_DIGITS = 10  # after the point. What a sum of floats has beyond them is noise
FORMULA_STARTS = ("=", "+", "-", "@")


class UsageFilter(forms.Form):
    """The filters of a report, which default to this month."""

    since = forms.DateField(label="From", required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(label="To", required=False, widget=forms.DateInput({"type": "date"}))
    key = forms.ModelChoiceField(
        ApiKey.objects.order_by("name"),
        required=False,
        empty_label="Any key",
        widget=forms.Select({"aria-label": "Key", "class": "c-brief"}),
    )
    team = forms.ModelChoiceField(
        Team.objects.all(),
        required=False,
        empty_label="Any team",
        widget=forms.Select({"aria-label": "Team", "class": "c-brief"}),
    )
    model = forms.CharField(required=False, widget=forms.Select({"aria-label": "Model", "class": "c-brief"}))

    def __init__(self, query: Mapping[str, Any]) -> None:
        today = timezone.now().date()
        super().__init__({"since": today.replace(day=1).isoformat(), "until": today.isoformat(), **query})

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and since > until:
            self.add_error("since", f"{since} is after the last day, {until}.")

    def rows(self) -> QuerySet[DailyUsage]:
        """Returns the daily usage that matches, brought up to date. Nothing matches a filter that is invalid."""
        while ledger.settle():
            pass
        if not self.is_valid():
            return DailyUsage.objects.none()
        lookups = {"since": "day__gte", "until": "day__lte", "key": "key", "team": "team", "model": "model_name"}
        given = self.cleaned_data
        return DailyUsage.objects.filter(**{lookup: given[name] for name, lookup in lookups.items() if given[name]})


def summed(rows: QuerySet[DailyUsage], by: Sequence[str]) -> QuerySet[DailyUsage, dict[str, Any]]:
    """Selects the `SUMS` of each group, in the order of the groups' columns."""
    columns = [column for way in by for column in GROUPS[way].values()]
    return rows.values(*columns).annotate(**SUMS).order_by(*columns)


def line(group: Mapping[str, Any], by: Sequence[str] = ()) -> dict[str, Any]:
    """Returns a group's columns and sums under a report's names."""
    names = {name: group[column] for way in by for name, column in GROUPS[way].items()}
    return names | {name: group[f"all_{name}"] for name in COUNTS} | {"cost": round(group["all_cost"], COST_DIGITS)}


def write_csv(file: Any, rows: QuerySet[DailyUsage], by: Sequence[str] = FINEST) -> None:
    """Writes a line for each group, in a form that a spreadsheet opens as UTF-8 and never runs."""
    unused = {name for way, columns in GROUPS.items() if way not in by for name in columns}
    writer = csv.DictWriter(file, [name for name in COLUMNS if name not in unused], quoting=csv.QUOTE_NONNUMERIC)
    file.write("\N{BYTE ORDER MARK}")
    writer.writeheader()
    for group in summed(rows, by).iterator():
        writer.writerow({name: _escape_formula(cell) for name, cell in line(group, by).items()})


def _escape_formula(cell: Any) -> Any:
    """Quotes text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS) else cell
