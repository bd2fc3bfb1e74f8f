"""The console's pages for trials: replay stored requests on a candidate, read the report, and move an alias."""

from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern

from inference_site.batches.models import Batch
from inference_site.common.errors import ApiError
from inference_site.console import pages
from inference_site.console.admin.base import BatchJobAdmin
from inference_site.console.models import TrialBatch
from inference_site.console.pages import READ_CONTENT, attachment, page, paged, record, require
from inference_site.console.trials import report
from inference_site.console.trials.starting import TrialForm
from inference_site.registry.aliases import Alias
from inference_site.registry.moves import change_alias

PAIRS = 10  # on a page


@admin.register(TrialBatch)
class TrialAdmin(BatchJobAdmin):
    """Lists, starts, cancels, shows and exports trials."""

    def routes(self) -> list[URLPattern]:
        move = "<slug:pk>/move/<int:alias_id>"
        return [
            self.route("new/", self.new, "add"),
            self.route("start/", self.start, "add", "POST"),
            self.route("<slug:pk>/cancel/", self.cancel, "change", "POST"),
            self.route("<slug:pk>/report.jsonl", self.export, "view"),
            pages.route(move, self.move, "console_trialbatch_move", "registry.change_servedmodel", "POST"),
        ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Batch]:
        return TrialBatch.objects.filter(trial__isnull=False).select_related("key").order_by("-created_at")

    def list_page(self, request: HttpRequest) -> HttpResponse:
        Batch.tally(trials := paged(request, self.get_queryset(request)))
        return page(request, "trials/list", "Trials", trials=trials)

    def new(self, request: HttpRequest, form: TrialForm | None = None) -> HttpResponse:
        """Renders the form, for the requests that the query string's filters or its alias choose."""
        require(request.user.has_perm("jobs.view_request"))
        form = form or TrialForm(request.GET.dict(), request.user)
        form.is_valid()
        kept = [field for field in form if field.name not in ("candidate", "count", "after") and field.value()]
        return page(request, "trials/new", "Try a model", opts=self.opts, form=form, kept=kept)

    def start(self, request: HttpRequest) -> HttpResponse:
        require(request.user.has_perm("jobs.view_request"))
        if (form := TrialForm({"candidate": "", **request.POST.dict()}, request.user)).is_valid():
            try:
                batch = self.get_queryset(request).get(pk=form.start().pk)
            except ApiError as error:
                form.add_error(None, error.failure.message)
            else:
                record(request.user, batch, f"Started on {batch.trial.requests:,} stored requests.", ADDITION)
                return self.to_page(batch)
        return self.new(request, form)

    def detail_page(self, request: HttpRequest, batch: Batch) -> HttpResponse:
        Batch.tally([batch])
        context = {"batch": batch, "trial": batch.trial, "readable": (readable := request.user.has_perm(READ_CONTENT))}
        if found := batch.finished and batch.report:
            ids = Paginator(found.furthest, PAIRS).get_page(request.GET.get("page"))
            context |= {
                "report": found,
                "sides": [report.figures(side, found) for side in (found.original, found.candidate)],
                "models": sorted(found.models.items()),
                "errors": sorted(found.errors.items()),
                "differing": found.answered - found.identical,
                "ids": ids,
                "pairs": report.furthest(list(ids), readable=readable),
                "aliases": report.movable_aliases(batch),
            }
        return page(request, "trials/report", "Trial", opts=self.opts, original=batch, **context)

    def cancel(self, request: HttpRequest, pk: str) -> HttpResponse:
        if (batch := get_object_or_404(self.get_queryset(request), pk=pk)).cancellable:
            batch.cancel()
            record(request.user, batch, "Cancelled.")
        return self.to_page(batch)

    def export(self, request: HttpRequest, pk: str) -> HttpResponseBase:
        batch = get_object_or_404(self.get_queryset(request), pk=pk, report__isnull=False)
        lines = report.exported(batch, readable=request.user.has_perm(READ_CONTENT))
        return StreamingHttpResponse(lines, content_type="application/jsonl", headers=attachment(f"{pk}_trial.jsonl"))

    @transaction.atomic
    def move(self, request: HttpRequest, pk: str, alias_id: int) -> HttpResponse:
        """Points an alias at the candidate, unless it has changed since the page showed it."""
        batch = get_object_or_404(self.get_queryset(request), pk=pk, report__isnull=False)
        alias = get_object_or_404(Alias.objects.select_for_update(), pk=alias_id)
        if request.POST.get("seen") != alias.updated_at.isoformat():
            messages.warning(request, f"{alias} has changed since that page was loaded, so it wasn't moved.")
            return self.to_page(batch)
        before = alias.routing
        try:
            change_alias(alias, model=batch.trial.candidate)
        except ValidationError as error:
            messages.error(request, f"{alias} wasn't moved: {error.messages[0]}")
            return self.to_page(batch)
        record(request.user, alias, f"Moved from {before} to {alias.routing}, after a trial.")
        messages.success(request, f"{alias} now leads to {alias.model}.")
        return redirect("admin:registry_alias_change", alias.pk)
