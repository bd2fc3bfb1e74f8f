"""Moves bytes into and out of the file storage, in step with their rows. No transaction waits for the storage."""

import hashlib
from collections.abc import Callable
from pathlib import PurePath
from typing import IO, ParamSpec, Protocol, TypeVar

from django.core.files.base import ContentFile
from django.core.files.storage import default_storage as storage
from django.http import StreamingHttpResponse

from engine.validation import check_bytes, media_type, most_bytes
from inference_site.common.errors import NO_STORAGE, ApiError, Failure
from inference_site.media.models import Link, MediaFile
from inference_site.storage.blobs import download, open_verified, remove_stored, storing

SWEEP_FILES = 256  # in one go
LOST = Failure(500, "media_lost", "A stored picture or clip is missing or damaged. Send its bytes again.")

P = ParamSpec("P")
T = TypeVar("T")


class Run(Protocol):
    """Calls a function where its process may query the database."""

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


def here(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


def keep(content: bytes, modality: str, key_id: int, url: str | None = None, run: Run = here) -> Link:
    """Store these bytes and return a held link to them, for a body that names them by `url` or by reference.

    Only their size and signature are checked: decoding is for a worker.
    They are written even if another key has them, so that neither the time taken nor a full disk gives that away.
    Raises `BadMedia` and `ApiError`.
    """
    check_bytes(len(content), most_bytes(modality))
    mime_type = media_type(content, modality)
    digest = hashlib.sha256(content).hexdigest()
    url = url or MediaFile(digest=digest).reference
    if (known := run(MediaFile.objects.filter(digest=digest).first)) and not _is_whole(known):
        run(MediaFile.objects.filter(pk=known.pk).unlist)
    if link := run(Link.to_own, key_id, digest, url):
        return link
    draft = run(Link.to_draft, key_id, digest, url, mime_type, len(content))
    try:
        with storing():
            storage.save(draft.file.name, ContentFile(content))
            if link := run(draft.publish, digest):
                return link
            storage.delete(draft.file.name)  # its row may have been swept before it was written
            raise ApiError(NO_STORAGE)
    except ApiError:
        run(Link.objects.among([draft]).release)
        raise


def file_response(file: MediaFile) -> StreamingHttpResponse:
    return download(_open(file), file.size, file.mime_type)


def read(file: MediaFile) -> bytes:
    with storing(), _open(file) as stream:
        return stream.read()


def sweep() -> None:
    """Remove the files that no request uses any more. Any number of processes may do so at once."""
    for pk in set(Link.objects.loose().values_list("file", flat=True)[:SWEEP_FILES]):
        if file := MediaFile.discard_if_unused(pk):
            if not remove_stored(file.name):
                Link.objects.filter(file=file).postpone()
                return  # each further failure might take a timeout
            file.delete()


def _open(file: MediaFile) -> IO[bytes]:
    digest = PurePath(file.name).stem  # which an unlisted file's row no longer has
    return open_verified(file.name, file.size, digest, LOST)


def _is_whole(file: MediaFile) -> bool:
    """A failing disk, or a restored database, can leave a row without its bytes."""
    try:
        _open(file).close()
    except ApiError as error:
        if error.failure != LOST:
            raise
        return False
    return True
