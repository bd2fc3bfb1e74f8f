"""The console's pages for requests: find one, see why it answered as it did, and run it again."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.models import ADDITION
from django.db.models import Case, F, QuerySet, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThan
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern

from inference_site.accounts.console_keys import own_key
from inference_site.batches.retry import written_lines
from inference_site.common.errors import ApiError
from inference_site.console import export, facts, pooled
from inference_site.console.admin.base import ReadOnlyAdmin
from inference_site.console.pages import (
    READ_CONTENT,
    ROWS,
    api_url,
    attachment,
    get_readable,
    may_read,
    page,
    record,
)
from inference_site.console.search import RequestFilter
from inference_site.console.transcript import SECTION_CHARACTERS, Transcript, excerpt, visible
from inference_site.files.models import File
from inference_site.jobs import dispatch
from inference_site.jobs.differences import Place, compare
from inference_site.jobs.models import Request, Status
from inference_site.jobs.queries import CONTENT
from inference_site.jobs.replay import obstacle, replay
from inference_site.protocols.table import PROTOCOLS
from inference_site.registry.names import served_names

EXCERPTED = 200_000  # the longest body whose spec the list reads for an excerpt
SHORT_SPEC = Case(When(LessThan(Length("body"), EXCERPTED), then=F("spec")))


@admin.register(Request)
class RequestAdmin(ReadOnlyAdmin):
    """Lists, shows, exports, cancels, replays and deletes requests."""

    delete_confirmation_template = "console/delete_request.html"

    def routes(self) -> list[URLPattern]:
        return [
            self.route("export/", self.export, "view"),
            self.route("<slug:pk>/media/<slug:digest>", self.picture, "view"),
            self.route("<slug:pk>/curl/", self.curl, "view"),
            self.route("<slug:pk>/cancel/", self.cancel, "change", "POST"),
            self.route("<slug:pk>/replay/", self.replay, "add", "POST"),
            self.route("<slug:pk>/beside/<slug:other>/", self.compare, "view"),
        ]

    def has_delete_permission(self, request: HttpRequest, obj: Request | None = None) -> bool:
        return super().has_delete_permission(request, obj) and not (obj and obj.is_awaited_by_batch)

    def render_delete_form(self, request: HttpRequest, context: dict[str, Any]) -> HttpResponse:
        return super().render_delete_form(request, context | {"files": _files_with_its_text(context["object"])})

    def delete_model(self, request: HttpRequest, obj: Request) -> None:
        dispatch.delete(obj)

    def list_page(self, request: HttpRequest) -> HttpResponse:
        readable = request.user.has_perm(READ_CONTENT)
        form = RequestFilter(request.GET, may_read=readable)
        nothing = Request.objects.none(), None
        found, cursor = form.find(form.cleaned_data["after"], ROWS) if form.is_valid() else nothing
        rows = []
        for row in _listed(found, whole=bool(form.phrase)):
            if not form.phrase:
                row.spec = row.short_spec
            rows.append((row, excerpt(row, form.phrase) if may_read(request, row) else None))
        filtered = any(value for name, value in request.GET.items() if name != "after")
        return page(
            request, "requests", "Requests", form=form, rows=rows, next=cursor, filtered=filtered, readable=readable
        )

    def detail_page(self, request: HttpRequest, row: Request) -> HttpResponse:
        context = self._describe(request, row, {})
        if context["readable"]:
            transcript = context["transcript"]
            context |= {"conversation": transcript.conversation(), "prompts": transcript.prompts()}
            context |= {"tools": transcript.tools(), "line": _written_line(row), "obstacle": obstacle(row)}
        names = sorted({served.name for served in served_names().values() if not served.alias})
        deletable = self.has_delete_permission(request, row)
        return page(
            request, "request", "Request", opts=self.opts, original=row, names=names, deletable=deletable, **context
        )

    def compare(self, request: HttpRequest, pk: str, other: str) -> HttpResponse:
        """Renders two requests side by side, and marks where their answers begin to differ."""
        first, second = get_readable(request, Request, pk), get_readable(request, Request, other)
        comparison = compare(first, second)
        sides = [self._describe(request, row, comparison.differences) for row in (first, second)]
        context = {
            "sides": sides,
            "comparison": comparison,
            "parting": next(iter(comparison.differences.items()), None),
        }
        conversation = sides[0]["transcript"].conversation()
        return page(request, "compare", "Replay", opts=self.opts, original=first, conversation=conversation, **context)

    def export(self, request: HttpRequest) -> HttpResponseBase:
        """Downloads the requests that the list's filters match, as JSON Lines."""
        if not (form := RequestFilter(request.GET, may_read=request.user.has_perm(READ_CONTENT))).is_valid():
            return self.list_page(request)
        lines = export.lines(form)
        return StreamingHttpResponse(lines, content_type="application/jsonl", headers=attachment("requests.jsonl"))

    def picture(self, request: HttpRequest, pk: str, digest: str) -> HttpResponseBase:
        """Downloads one of a request's pictures or clips."""
        row = get_readable(request, Request.objects.only("key"), pk)
        try:
            return get_object_or_404(row.links.filter(file__digest=digest)[:1]).file.download()
        except ApiError as error:
            raise Http404 from error

    def curl(self, request: HttpRequest, pk: str) -> HttpResponse:
        row = get_readable(request, Request, pk)
        return HttpResponse(facts.curl(row, api_url(request)), "text/plain; charset=utf-8")

    def cancel(self, request: HttpRequest, pk: str) -> HttpResponse:
        if not (row := get_object_or_404(Request, pk=pk)).finished:
            dispatch.cancel(row)
            record(request.user, row, "Cancelled.")
        return self.to_page(row)

    def replay(self, request: HttpRequest, pk: str) -> HttpResponse:
        """Runs a request again under the user's own key, and redirects to the comparison of the two."""
        row, key = get_readable(request, Request, pk), own_key(request.user)
        again = replay(row, PROTOCOLS[row.kind].new_id(), request.POST.get("model", row.model_name), key)
        record(request.user, again, f"A replay of {row.pk}.", ADDITION)
        return redirect("admin:jobs_request_compare", row.pk, again.pk)

    def _describe(self, request: HttpRequest, row: Request, differences: dict[Place, int]) -> dict[str, Any]:
        """Returns the context that a request's own page and each side of a comparison share."""
        readable, transcript = may_read(request, row), Transcript(row)
        return {
            "row": row,
            "readable": readable,
            "transcript": transcript,
            "answers": transcript.answers(differences) if readable else [],
            "inputs": pooled.input_table(row) if readable else None,
            "cut_off": facts.cut_off(row),
            "timeline": facts.timeline(row),
            "in_force": facts.settings_in_force(row, readable=readable),
        }


def _listed(rows: Any, *, whole: bool) -> QuerySet[Any]:
    """Leaves out the columns that the list doesn't read. Unless it reads `whole` specs, it adds `short_spec`."""
    return rows.defer("body", "inputs", "pooled") if whole else rows.defer(*CONTENT).annotate(short_spec=SHORT_SPEC)


def _files_with_its_text(row: Request) -> list[tuple[str, File]]:
    """Returns the files of a row's batch that are still kept and have a line for it, each with its role."""
    if (batch := row.batch) is None:
        return []
    result = ("output", batch.output_file_id) if row.status == Status.COMPLETED else ("error", batch.error_file_id)
    return [(role, file) for role, pk in (("input", batch.input_file_id), result) if (file := batch.kept_file(pk))]


def _written_line(row: Request) -> str:
    """Returns a batch row's line from the input file, if the row was refused and so has no body. Otherwise ""."""
    batch = row.batch if row.body is None and not row.erased else None
    if batch is None or (file := batch.kept_file(batch.input_file_id)) is None:
        return ""
    try:
        return next(visible(text[:SECTION_CHARACTERS]) for number, text in written_lines(file) if number == row.line)
    except ApiError:
        return ""
