"""Deletes requests, batches, media and files whose retention has run out.

Each sweep does a bounded amount, and any number of processes may sweep at once.
"""

from django.conf import settings
from django.db import OperationalError
from django.utils import timezone

from inference_site.batches.models import Batch
from inference_site.db.maintenance import shrink
from inference_site.files import store as files
from inference_site.jobs.models import Request, RequestQuerySet
from inference_site.media import store as media

INTERVAL_SECONDS = 2
ROWS = 900  # at most, in one delete


def sweep() -> None:
    """Deletes some of what has expired, and gives the freed space back to the disk."""
    try:
        _remove_expired()
    finally:  # shrinking matters most when the disk was too full for the deletes
        shrink()


def _remove_expired() -> None:
    cutoff = timezone.now() - settings.RETENTION
    _delete(Request.objects.single().filter(created_at__lt=cutoff, finished_at__lt=cutoff))
    for batch in Batch.objects.filter(finished_at__lt=cutoff)[:ROWS]:
        if _delete(Request.objects.filter(batch=batch)) == ROWS:
            break
        batch.delete()
    media.sweep()
    files.sweep()


def _delete(rows: RequestQuerySet) -> int:
    """Deletes up to `ROWS` of these requests, and returns how many."""
    if ids := list(rows.values_list("pk", flat=True)[:ROWS]):
        _delete_in_parts(ids)
    return len(ids)


def _delete_in_parts(ids: list[str]) -> None:
    """Deletes these requests, in ever smaller halves for as long as the database refuses.

    SQLite overwrites what it deletes, by way of the WAL, so a disk that is nearly full takes only a few at once.
    """
    try:
        Request.objects.filter(pk__in=ids).only("pk").delete()
    except OperationalError:
        if len(ids) == 1:
            raise
        _delete_in_parts(ids[: len(ids) // 2])
        _delete_in_parts(ids[len(ids) // 2 :])
