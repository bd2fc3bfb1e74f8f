"""Finds requests, newest first, a page at a time. Nothing is counted, and a page never reads more than so many rows.

Filters are answered from one index. Text has none, since keeping one would slow every request: a page searches the
next `SEARCHED` requests, and says where the next should carry on.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from django import forms
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.console.phrases import Phrase
from inference_site.console.transcript import texts
from inference_site.jobs.models import Request
from inference_site.jobs.queries import RequestQuerySet, Status, Unindexed
from inference_site.protocols.table import PROTOCOLS
from inference_site.registry.models import ServedModel

SEARCHED = 20_000
CHECKED = 500  # of those, how many that have the phrase's words are read
CHECKED_AT_ONCE = 25
CHECKED_CHARACTERS = 10**7
RECENT_BATCHES = 30
NO_BATCH = "none"
LATEST = datetime(9000, 1, 1, tzinfo=UTC)
REQUEST_ID = re.compile("|".join(rf"{protocol.id_prefix}\w+" for protocol in PROTOCOLS.values()))
FINISH_REASONS = ("stop", "length", "tool_calls", "abort", "error")
AGES = {"1h": ("Last hour", 1), "24h": ("Last day", 24), "7d": ("Last week", 7 * 24), "30d": ("Last month", 30 * 24)}


@dataclass(frozen=True)
class RequestCursor:
    """A position in the list of requests. With no id, it is after every request of that moment."""

    at: datetime
    id: str

    def __str__(self) -> str:
        return f"{self.at.isoformat()}_{self.id}"


def _choice(anything: str, options: Any) -> forms.ChoiceField:
    return forms.ChoiceField(required=False, choices=[("", anything), *options])


def _moment(label: str) -> forms.DateTimeField:
    return forms.DateTimeField(label=label, required=False, widget=forms.DateTimeInput({"type": "datetime-local"}))


def _unit(typed: str) -> timedelta:
    """Returns the last unit that a typed moment gives."""
    clock = re.search(r"\d:\d\d(:\d\d)?", typed)
    return timedelta(days=1) if not clock else timedelta(seconds=1 if clock[1] else 60)


def _matching(phrase: Phrase, found: list[RequestCursor], count: int) -> tuple[list[str], int]:
    """Returns up to `count` of these ids whose own text has the phrase, and how many it went through."""
    ids: list[str] = []
    used = characters = 0
    for start in range(0, len(found), CHECKED_AT_ONCE):
        some, matches = [cursor.id for cursor in found[start : start + CHECKED_AT_ONCE]], set()
        for row in Request.objects.filter(pk__in=some).only("spec", "output", "custom_id").iterator(10):
            characters += sum(map(len, said := list(texts(row))))
            matches |= {row.pk} if any(map(phrase.search, said)) else set()
        for pk in some:
            ids, used = ids + [pk] * (pk in matches), used + 1
            if len(ids) == count:
                return ids, used
        if characters > CHECKED_CHARACTERS:
            break
    return ids, used


class RequestFilter(forms.Form):
    """The search box and filters of the list of requests. Searching text needs `may_read`."""

    q = forms.CharField(label="Search", required=False, max_length=200)
    model = forms.ModelChoiceField(ServedModel.objects.all(), required=False, empty_label="Any model")
    key = forms.ModelChoiceField(ApiKey.objects.order_by("name"), required=False, empty_label="Any key")
    status = _choice("Any status", Status.choices)
    finish_reason = _choice("Any finish", ((reason, reason) for reason in FINISH_REASONS))
    batch = forms.CharField(required=False, max_length=48, widget=forms.Select)
    age = _choice("Any time", ((name, label) for name, (label, _) in AGES.items()))
    since = _moment("From (UTC)")
    until = _moment("To (UTC)")
    after = forms.CharField(required=False, max_length=100)

    def __init__(self, data: Any, *, may_read: bool) -> None:
        super().__init__(data)
        self.may_read = may_read
        recent = Batch.objects.order_by("-created_at").values_list("pk", flat=True)[:RECENT_BATCHES]
        batches = [(pk, pk[:14]) for pk in dict.fromkeys([data.get("batch", ""), *recent]) if pk not in ("", NO_BATCH)]
        self.fields["batch"].widget.choices = [("", "Any batch"), (NO_BATCH, "In no batch"), *batches]

    @property
    def menus(self) -> Iterator[str]:
        """The HTML of each drop-down filter."""
        for name in ("model", "key", "status", "finish_reason", "batch", "age"):
            yield self[name].as_widget(attrs={"aria-label": str(self[name].label)})

    @cached_property
    def phrase(self) -> Phrase | None:
        """The text to search for. None if the box is empty, or holds a request's id."""
        return Phrase(q) if (q := self.cleaned_data.get("q")) and not REQUEST_ID.fullmatch(q) else None

    def clean_q(self) -> str:
        if (q := self.cleaned_data["q"]) and not self.may_read and not REQUEST_ID.fullmatch(q):
            raise forms.ValidationError("Searching text needs the permission to read prompts. Give a request's id.")
        return q

    def clean_until(self) -> datetime | None:
        """Returns the last instant of the day, the minute or the second that was typed."""
        if (until := self.cleaned_data["until"]) is None or until.microsecond:
            return until
        if (since := self.cleaned_data.get("since")) and since - until >= _unit(self.data["until"]):
            raise forms.ValidationError("It must not be before the start.")
        return min(until, LATEST) + _unit(self.data["until"]) - timedelta.resolution

    def clean_after(self) -> RequestCursor | None:
        at, _, request_id = self.cleaned_data["after"].partition("_")
        moment = forms.DateTimeField(required=False).clean(at)
        return moment and RequestCursor(moment, request_id)

    def find(self, after: RequestCursor | None, count: int) -> tuple[RequestQuerySet, RequestCursor | None]:
        """Returns up to `count` matching requests, and the cursor of the next page if there may be one."""
        rows, edge = self.filtered(after), None
        if self.phrase:
            # Not ordered by id too, since SQLite would then sort them all.
            times = rows.order_by("-created_at").values_list("created_at", flat=True)
            edge = next((RequestCursor(at, "") for at in times[SEARCHED - 1 : SEARCHED]), None)
            rows = rows.filter(created_at__gte=edge.at) if edge else rows
            rows = rows.filter(self.phrase.may_be_in("body", "output", "custom_id"), store=True)
        most = CHECKED if self.phrase else count
        found = [RequestCursor(*row) for row in rows.values_list("created_at", "pk")[: most + 1]]
        ids, used = _matching(self.phrase, found[:most], count) if self.phrase else ([c.id for c in found[:most]], most)
        if len(found) > used:
            edge = found[used - 1]
        return Request.objects.filter(pk__in=ids).select_related("key").order_by("-created_at", "-pk"), edge

    def filtered(self, after: RequestCursor | None) -> RequestQuerySet:
        """Selects the requests after the cursor that pass every filter but the text, newest first."""
        given, rows = self.cleaned_data, Request.objects.order_by("-created_at", "-pk")
        for name in ("model", "key", "status", "finish_reason", "batch"):
            if value := given[name]:
                wanted = None if (name, value) == ("batch", NO_BATCH) else getattr(value, "pk", value)
                rows = rows.alias(**{f"its_{name}": Unindexed(name)}).filter(**{f"its_{name}": wanted})
        if given["q"] and not self.phrase:
            rows = rows.filter(pk=given["q"])
        earliest = [given["since"], given["age"] and timezone.now() - timedelta(hours=AGES[given["age"]][1])]
        latest = [given["until"], after.at if after else None]
        if any(earliest):
            rows = rows.filter(created_at__gte=max(filter(None, earliest)))
        if any(latest):
            rows = rows.filter(created_at__lte=min(filter(None, latest)))
        return rows.exclude(created_at=after.at, pk__gte=after.id) if after else rows
