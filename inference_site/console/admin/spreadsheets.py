"""The console's pages for spreadsheets. A table is uploaded through `/v1/files`, by the page's script."""

from contextlib import ExitStack
from tempfile import TemporaryFile

from django.conf import settings
from django.contrib import admin
from django.contrib.admin.models import ADDITION
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from django.template.defaultfilters import pluralize
from django.urls import URLPattern

from inference_site.accounts.console_keys import own_key
from inference_site.batches.models import Batch
from inference_site.batches.retry import GONE, retry, tries
from inference_site.common.errors import ApiError
from inference_site.console import spreadsheets
from inference_site.console.admin.base import BatchJobAdmin
from inference_site.console.admin.batches import FAILED_ROWS, seconds_left
from inference_site.console.models import Spreadsheet
from inference_site.console.pages import attachment, get_readable, may_read, page, paged, record, require
from inference_site.console.spreadsheets import QuestionForm
from inference_site.files.models import File
from inference_site.jobs.models import Status
from inference_site.storage.blobs import read_chunks

NOT_YOURS = "Only the user who uploaded a table can run it."


@admin.register(Spreadsheet)
class SpreadsheetAdmin(BatchJobAdmin):
    """Lists, uploads, previews, runs, retries and downloads spreadsheets."""

    def routes(self) -> list[URLPattern]:
        return [
            self.route("upload/", self.upload, "add", "POST"),
            self.route("<int:pk>/run/", self.run, "add", "POST"),
            self.route("<int:pk>/again/", self.again, "add", "POST"),
            self.route("<int:pk>/retry/", self.retry, "add", "POST"),
            self.route("<int:pk>/cancel/", self.cancel, "change", "POST"),
            self.route("<int:pk>/download/", self.download, "view"),
        ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Spreadsheet]:
        kept = Spreadsheet.objects.filter(file__listed=True)
        return kept.select_related("file__key", "batch").order_by("-pk")

    def list_page(self, request: HttpRequest) -> HttpResponse:
        sheets = paged(request, self.get_queryset(request).defer("layout", "question"))
        rows = [(sheet, _progress(tries(sheet.batch)) if sheet.batch else None) for sheet in sheets]
        limits = {"most_bytes": settings.MAX_FILE_BYTES, "most_rows": settings.MAX_BATCH_ROWS}
        return page(request, "spreadsheets/list", "Spreadsheets", sheets=sheets, rows=rows, **limits)

    def detail_page(self, request: HttpRequest, sheet: Spreadsheet, form: QuestionForm | None = None) -> HttpResponse:
        chain = tries(sheet.batch) if sheet.batch else list(filter(None, [sheet.preview]))
        readable, own = may_read(request, sheet), self._is_own(request, sheet)
        context = {"sheet": sheet, "readable": readable, "own": own, "batch": chain[-1] if chain else None}
        context["sample"] = spreadsheets.sample(sheet, chain) if readable else None
        if sheet.batch is None:
            context["form"] = (form or QuestionForm(sheet)) if own else None
            return page(request, "spreadsheets/draft", "Spreadsheet", opts=self.opts, original=sheet, **context)
        last, progress = chain[-1], _progress(chain)
        failed = last.requests.filter(status=Status.FAILED).order_by("line").only("line", "error")
        context |= {
            "progress": progress,
            "left": seconds_left(last),
            "failed": failed[:FAILED_ROWS] if last.failed else [],
        }
        if last.finished:
            context["cut_off"] = sum(one.requests.filter(finish_reason="length").count() for one in chain)
        return page(request, "spreadsheets/run", "Spreadsheet", opts=self.opts, original=sheet, **context)

    def upload(self, request: HttpRequest) -> HttpResponse:
        """Reads an uploaded table through, and keeps it only if it can be used."""
        files = File.objects.owned_by(own_key(request.user).pk)
        if (file := files.named(request.POST.get("file_id", ""))) is None:
            raise ApiError(GONE)
        try:
            sheet = Spreadsheet.objects.create(file=file, layout=spreadsheets.read_layout(file))
        except ApiError:
            files.filter(pk=file.pk, spreadsheets=None).discard()
            raise
        record(request.user, sheet, "Uploaded.", ADDITION)
        return self.to_page(sheet)

    def run(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Previews the first rows, or runs them all."""
        sheet, preview = self._own(request, pk), "all" not in request.POST
        if sheet.batch:
            raise ApiError(spreadsheets.STARTED)
        if (form := QuestionForm(sheet, request.POST)).is_valid():
            try:
                spreadsheets.run(sheet, form.question, preview=preview)
            except ApiError as error:
                form.add_error(None, error.failure.message)
            else:
                record(request.user, sheet, f"{'Previewed' if preview else 'Ran all rows'} on {form.question.model}.")
                return self.to_page(sheet)
        return self.detail_page(request, sheet, form)

    def again(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Makes a new draft of the same file, with the same question or on another of its sheets."""
        old = self._own(request, pk)
        if name := request.POST.get("sheet"):
            sheet = Spreadsheet.objects.create(file=old.file, layout=spreadsheets.read_layout(old.file, name))
            Spreadsheet.objects.filter(pk=old.pk, batch=None).delete()
        else:
            sheet = Spreadsheet.objects.create(file=old.file, layout=old.layout, question=old.question)
        record(request.user, sheet, "Opened the table again.", ADDITION)
        return self.to_page(sheet)

    def retry(self, request: HttpRequest, pk: int) -> HttpResponse:
        sheet = get_object_or_404(self.get_queryset(request), pk=pk, batch__isnull=False)
        assert sheet.batch is not None
        if (last := tries(sheet.batch)[-1]).finished:
            again, count = retry(last)
            spreadsheets.keep_for(sheet, again)
            record(request.user, sheet, f"Retried {count:,} row{pluralize(count)}.")
        return self.to_page(sheet)

    def cancel(self, request: HttpRequest, pk: int) -> HttpResponse:
        sheet = get_object_or_404(self.get_queryset(request), pk=pk)
        if sheet.batch and (last := tries(sheet.batch)[-1]).cancellable:
            last.cancel()
            record(request.user, sheet, "Cancelled.")
        return self.to_page(sheet)

    def download(self, request: HttpRequest, pk: int) -> HttpResponseBase:
        sheet = get_readable(request, self.get_queryset(request).filter(batch__finished_at__isnull=False), str(pk))
        with ExitStack() as on_failure:
            name = spreadsheets.write_answered(sheet, content := on_failure.enter_context(TemporaryFile()))
            on_failure.pop_all()
        headers = attachment(name) | {"Content-Length": str(content.tell())}
        content.seek(0)
        return StreamingHttpResponse(read_chunks(content), content_type=File.mime_type, headers=headers)

    def _own(self, request: HttpRequest, pk: int) -> Spreadsheet:
        sheet = get_object_or_404(self.get_queryset(request), pk=pk)
        require(self._is_own(request, sheet), NOT_YOURS)
        return sheet

    def _is_own(self, request: HttpRequest, sheet: Spreadsheet) -> bool:
        return sheet.key.owner_id == request.user.pk and request.user.has_perm(self.permission("add"))


def _progress(chain: list[Batch]) -> Batch:
    """Returns an unsaved batch that counts each row once, by its last try."""
    Batch.tally(chain)
    last, answered = chain[-1], sum(one.completed for one in chain)
    counts = {"total": chain[0].total, "completed": answered, "failed": last.failed, "cancelled": last.cancelled}
    return Batch(status=last.status, model_name=chain[0].model_name, **counts)
