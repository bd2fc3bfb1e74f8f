"""Removes what has been kept for long enough, a bounded amount at a time. Any number of processes may do so at once."""

from django.conf import settings
from django.utils import timezone

from inference_site.batches.models import Batch
from inference_site.files import store as files
from inference_site.jobs.models import Request, RequestQuerySet
from inference_site.media import store as media

ROUND_SECONDS = 2
ROWS = 900  # in one go


def sweep() -> None:
    cutoff = timezone.now() - settings.RETENTION
    _delete(Request.objects.single().filter(created_at__lt=cutoff, finished_at__lt=cutoff))
    for batch in Batch.objects.filter(finished_at__lt=cutoff)[:ROWS]:
        if _delete(Request.objects.filter(batch=batch)) == ROWS:
            break
        batch.delete()
    media.sweep()
    files.sweep()


def _delete(rows: RequestQuerySet) -> int:
    if ids := list(rows.values_list("pk", flat=True)[:ROWS]):
        Request.objects.filter(pk__in=ids).only("pk").delete()
    return len(ids)
