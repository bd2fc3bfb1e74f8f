"""Stores the pictures and clips of requests, once for each content, and removes those that no request uses."""

import hashlib
import io
import operator
from collections.abc import Callable
from typing import Any

from engine.validation import check_bytes, media_type, most_bytes
from inference_site.common.errors import NO_STORAGE, ApiError
from inference_site.media.models import Link, MediaFile
from inference_site.storage import blobs

SWEEP_FILES = 256  # at most, in one sweep


def keep(
    content: bytes, modality: str, key_id: int, url: str | None = None, run: Callable[..., Any] = operator.call
) -> Link:
    """Stores these bytes and returns a held link to them, for a body that names them by `url` or by reference.

    Only their size and signature are checked, since only workers load a decoder. They are written even if another key
    has them, so that neither the time taken nor a full disk gives that away. `run` makes each query, as in
    `Blob.write`. Raises `BadMedia` and `ApiError`.
    """
    check_bytes(len(content), most_bytes(modality))
    mime_type = media_type(content, modality)
    digest = hashlib.sha256(content).hexdigest()
    url = url or MediaFile(digest=digest).reference
    if (known := run(MediaFile.objects.filter(digest=digest).first)) and not _is_intact(known):
        run(known.unlist)
    if link := run(Link.to_own, key_id, digest, url):
        return link
    draft = run(Link.to_draft, key_id, digest, url, mime_type, len(content))
    draft.file.write(io.BytesIO(content), run)
    if link := run(draft.publish):
        return link
    draft.file.remove_bytes()  # its row may have been swept before they were written
    raise ApiError(NO_STORAGE)


def sweep() -> None:
    """Removes the files that no request uses any more."""
    due = set(Link.objects.loose().values_list("file", flat=True)[:SWEEP_FILES])
    blobs.sweep(MediaFile.objects.filter(pk__in=due))


def _is_intact(file: MediaFile) -> bool:
    """Tells whether the storage has the file's bytes. A failing disk, or a restored database, can leave a bare row."""
    try:
        file.open().close()
    except ApiError as error:
        if error.failure != file.lost:
            raise
        return False
    return True
