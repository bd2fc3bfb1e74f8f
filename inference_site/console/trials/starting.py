"""Chooses the requests of a trial, and submits it as a batch whose file names them."""

import json
from datetime import timedelta
from functools import cached_property
from io import BytesIO
from typing import Any

from django import forms
from django.conf import settings
from django.db import transaction

from inference_site.accounts.console_keys import own_key, sealed_key
from inference_site.batches.models import Batch
from inference_site.batches.trial import Trial
from inference_site.common.errors import ApiError, Failure
from inference_site.console.pages import READ_CONTENT
from inference_site.console.search import RequestCursor, RequestFilter
from inference_site.files import store
from inference_site.files.models import Purpose
from inference_site.jobs.dispatch import BROKEN, choose_target, find_name
from inference_site.jobs.models import Request, RequestQuerySet, Status
from inference_site.jobs.queries import Unindexed
from inference_site.protocols.table import PROTOCOLS
from inference_site.registry.aliases import Alias
from inference_site.registry.names import find_target, served_names

MOST = min(10_000, settings.MAX_BATCH_ROWS)
PAGE = 500
PAGES = 25  # a search for text reads on for no more than this many
WINDOW = timedelta(days=7)
NOTHING = Failure(409, "nothing_to_replay", "No stored request matches. Only those that have ended can be replayed.")
NO_CONTENT = Failure(409, "not_stored", "Your key stores no content, and a trial needs its answers to be kept.")


class TrialForm(RequestFilter):
    """The request list's filters or an alias, with how many requests to replay and on what."""

    alias = forms.ModelChoiceField(Alias.objects.all(), required=False)
    candidate = forms.ChoiceField()
    count = forms.IntegerField(label="Requests, at most", min_value=1, max_value=MOST)

    def __init__(self, data: Any, user: Any) -> None:
        super().__init__({"count": min(100, MOST), **data}, may_read=user.has_perm(READ_CONTENT))
        self._user = user
        names = sorted({served.name for served in served_names().values() if not served.alias})
        self.fields["candidate"].choices = [("", "Choose a model"), *((name, name) for name in names)]  # type: ignore[attr-defined]
        self.fields["candidate"].required = "candidate" in data

    @cached_property
    def came_by_alias(self) -> bool:
        """Whether the alias has answered anything. If not, the requests of its model stand in."""
        alias = self.cleaned_data.get("alias")
        answered = Request.objects.alias(ended=Unindexed("status")).filter(ended=Status.COMPLETED)
        return alias is not None and answered.filter(alias=alias.name).exists()

    @property
    def chosen(self) -> str:
        """Says which requests are replayed, without the text that is searched for."""
        given = self.cleaned_data
        parts = [f"{self[name].label}: {given[name]}" for name in self._filters() if given.get(name)]
        if alias := given.get("alias"):
            parts.append(f"Alias: {alias}" if self.came_by_alias else f"Model: {alias.model}, since {alias} has none")
        return " · ".join([*parts, *(["A search"] if given.get("q") else [])]) or "All requests"

    def filtered(self, after: RequestCursor | None) -> RequestQuerySet:
        """Selects only those that can be replayed, and no trial's own rows."""
        ended = Status.FAILED if self.cleaned_data["status"] == Status.FAILED else Status.COMPLETED
        columns = {"ended": Unindexed("status"), "its_batch": Unindexed("batch"), "answerer": Unindexed("model")}
        rows = super().filtered(after).alias(**columns).filter(ended=ended, store=True, spec__isnull=False)
        if self.came_by_alias:
            rows = rows.filter(alias=self.cleaned_data["alias"].name)
        elif alias := self.cleaned_data["alias"]:
            target = find_target(alias.model)
            rows = rows.filter(answerer=target.model.pk) if target else rows
            rows = rows.filter(model_name=alias.model)
        return rows.exclude(batch__in=Batch.objects.filter(trial__isnull=False))

    def start(self) -> Batch:
        """Submits the trial. Raises `ApiError`."""
        key = own_key(self._user) if self.may_read else sealed_key(self._user)
        if not key.stores_content:
            raise ApiError(NO_CONTENT)
        if choose_target(find_name(candidate := self.cleaned_data["candidate"], key)).is_broken:
            raise ApiError(BROKEN)
        if not (found := self._newest()):
            raise ApiError(NOTHING)
        endpoint, alias = PROTOCOLS[found[0][1]].path, self.cleaned_data["alias"]
        shared = {"method": "POST", "url": endpoint, "body": {"model": candidate}}
        content = "".join(json.dumps({"custom_id": pk, **shared}) + "\n" for pk, _ in reversed(found))
        file = store.draft(BytesIO(content.encode()), key.pk, Purpose.BATCH, f"A trial of {candidate}"[:255])
        trial = Trial(candidate=candidate, requests=len(found), chosen=self.chosen, alias_id=alias and alias.pk)
        batch = Batch(
            key=key, input_file_id=file.pk, endpoint=endpoint, completion_window=f"{WINDOW.days}d", trial=trial
        )
        with transaction.atomic():
            file.publish(None)
            batch.submit(WINDOW)
        return batch

    def _newest(self) -> list[tuple[str, str]]:
        """Returns the id and the kind of each request to replay, newest first."""
        found: list[tuple[str, str]] = []
        cursor, count = None, self.cleaned_data["count"]
        for _ in range(PAGES):
            rows, cursor = self.find(cursor, min(PAGE, count - len(found)))
            found += rows.values_list("pk", "kind")
            if cursor is None or len(found) == count:
                break
        return found

    def _filters(self) -> list[str]:
        return [name for name in RequestFilter.base_fields if name not in ("q", "after")]
