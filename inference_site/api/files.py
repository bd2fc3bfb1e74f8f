"""OpenAI's Files API. Every query starts from the caller's key, so another's id is simply not found."""

import asyncio
from typing import Annotated, Any, Literal, cast

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.files.uploadhandler import TemporaryFileUploadHandler
from django.db import close_old_connections
from django.http import HttpResponse, HttpResponseBase
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from msgspec import Meta
from rest_framework.request import Request
from rest_framework.views import APIView

from engine.types import InvalidRequest, Validator
from inference_site.api.http.auth import caller
from inference_site.api.http.clients import is_anthropics
from inference_site.api.http.json_responses import json_response
from inference_site.api.http.pages import Deleted, after_cursor, page_limit, page_response
from inference_site.api.http.uploads import Upload
from inference_site.api.http.views import AsyncView
from inference_site.common.errors import ApiError, Failure
from inference_site.files import store
from inference_site.files.models import File, FileQuerySet, Purpose
from inference_site.protocols.fields import Body, read_fields
from inference_site.protocols.reading.body import too_large_a_file
from inference_site.protocols.rendering import ApiObject, Count, UnixTime
from inference_site.storage.blobs import storage_errors

PAGE = 10_000
NO_SUCH_FILE = Failure(404, "file_not_found", "This key has no file with that id.")
FORM = "Send multipart/form-data with the fields file and purpose."

_check = Validator(InvalidRequest)


class ExpiresAfter(Body):
    """How long a file is kept."""

    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=30 * 86400)]


class FileUpload(Body):
    """The fields of an upload's form."""

    file: Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]
    purpose: Literal["batch", "vision", "user_data"]
    expires_after: ExpiresAfter | None = None


class FileObject(ApiObject, tag="file"):
    """An uploaded file, or a batch's results."""

    id: str
    bytes: Count
    created_at: UnixTime
    expires_at: UnixTime
    filename: str
    purpose: Purpose
    status: Literal["processed"]
    status_details: None


class FileList(AsyncView):
    """Lists the caller's files, and receives an upload."""

    async def get(self, request: Request) -> HttpResponse:
        return await sync_to_async(_list)(request)

    async def post(self, request: Request) -> HttpResponse:
        upload, content_type = self.request.scope["upload"], request.META.get("CONTENT_TYPE", "")
        purpose = "user_data" if is_anthropics(request) else None  # its form has only the file
        async with upload.slow_work_permit:
            work = upload.threads.submit(_receive, upload, content_type, caller(request).pk, purpose)
            return json_response(file_object(await asyncio.wrap_future(work)))


class FileDetail(APIView):
    """Returns a file's details, and deletes it."""

    def get(self, request: Request, file_id: str) -> HttpResponse:
        return json_response(file_object(_find(request, file_id)))

    def delete(self, request: Request, file_id: str) -> HttpResponse:
        if not _own(request).filter(pk=file_id).discard():
            raise ApiError(NO_SUCH_FILE)
        return json_response(Deleted(file_id, "file", deleted=True))


class FileContent(AsyncView):
    """Downloads a file."""

    async def get(self, request: Request, file_id: str) -> HttpResponseBase:
        return await asyncio.to_thread((await sync_to_async(_find)(request, file_id)).download)


def file_object(file: File) -> FileObject:
    return FileObject.from_row(
        file, bytes=file.size, expires_at=file.kept_until, status="processed", status_details=None
    )


def _own(request: Request) -> FileQuerySet:
    return File.objects.owned_by(caller(request).pk)


def _find(request: Request, file_id: str) -> File:
    if file := _own(request).named(file_id):
        return file
    raise ApiError(NO_SUCH_FILE)


def _list(request: Request) -> HttpResponse:
    """Returns a page of files. The cursor may be a deleted file, as when a client deletes what it lists."""
    _check.choice("order", order := request.query_params.get("order", "desc"), ("asc", "desc"))
    limit, key_id = page_limit(request, PAGE, PAGE), caller(request).pk
    files = after_cursor(request, File.objects.filter(key=key_id), "files", ascending=order == "asc").owned_by(key_id)
    if purpose := request.query_params.get("purpose"):
        files = files.filter(purpose=purpose) if purpose in Purpose.values else files.none()
    page = list(files[: limit + 1])
    return page_response([file_object(file) for file in page[:limit]], has_more=len(page) > limit)


def _receive(upload: Upload, content_type: str, key_id: int, purpose: str | None) -> File:
    """Parses an upload's form and stores its file, on one of the upload threads. `purpose` is the default one."""
    close_old_connections()
    headers = {"CONTENT_TYPE": content_type, "CONTENT_LENGTH": upload.size}  # a chunked body declares none
    try:
        with storage_errors():
            form, files = MultiPartParser(headers, cast(Any, upload.file), [TemporaryFileUploadHandler()]).parse()
    except (MultiPartParserError, ValueError) as error:
        raise InvalidRequest(f"The body isn't a form. {FORM}", "file") from error
    upload.file.close()
    if len(given := files.getlist("file")) != 1:
        raise InvalidRequest(f"The form must have one file, with a name. {FORM}", "file")
    with given[0] as content:
        fields = {name: value for name in ("anchor", "seconds") if (value := form.get(f"expires_after[{name}]"))}
        policy = {name: int(text) if text.isdecimal() and len(text) < 10 else text for name, text in fields.items()}
        purpose = form.get("purpose", purpose)
        body = read_fields(FileUpload, {"file": content, "purpose": purpose, "expires_after": policy})
        if (content.size or 0) > settings.MAX_FILE_BYTES:
            raise too_large_a_file()
        file = store.draft(content, key_id, body.purpose, content.name or "")
    file.publish(body.expires_after.seconds if body.expires_after else None)
    return file
