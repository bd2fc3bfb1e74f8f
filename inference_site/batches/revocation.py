"""Cancels the unfinished work of keys that may no longer run any: revoked, expired, or of a deactivated user.

It goes by the keys' rows and not by events, so it also catches an expiry, and a request that was admitted just as its
key was revoked. Whoever changes a key calls it at once, and periodic tasks do the rest. An idle call only reads.
"""

from datetime import datetime

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.template.defaultfilters import pluralize
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.batches.models import CANCELLABLE, Batch
from inference_site.db.compiled import compiled
from inference_site.jobs.models import Request, RequestQuerySet, Status
from inference_site.jobs.queries import Unindexed


def cancel_revoked_work() -> None:
    """Cancels the batches and single requests of such keys. Workers stop running ones at their next heartbeat."""
    if revoked := _revoked_and_busy(timezone.now()).all():
        for batch in _batches().filter(key__in=revoked):
            batch.cancel()
        requests = _requests().of_keys(*revoked)
        requests.update(cancel_requested=True)
        requests.queued().end(Status.CANCELLED)


def describe_unfinished(key: ApiKey) -> str:
    """Says what revoking the key would cancel, as in "1 batch with 40 rows left, and 2 requests", or returns ""."""
    parts = []
    if batches := list(_batches().filter(key=key)):
        Batch.tally(batches)
        rows = sum(batch.left for batch in batches)
        parts.append(f"{len(batches):,} batch{pluralize(batches, 'es')} with {rows:,} row{pluralize(rows)} left")
    if requests := _requests().of_keys(key.pk).count():
        parts.append(f"{requests:,} request{pluralize(requests)}")
    return ", and ".join(parts)


@compiled
def _revoked_and_busy(now: datetime) -> QuerySet[ApiKey, int]:
    busy = Q(pk__in=_batches().values("key")) | Q(pk__in=_requests().values_list(Unindexed("key")))
    allowed = ApiKey.objects.usable(now).filter(pk=OuterRef("pk"), metrics_only=False)
    return ApiKey.objects.filter(busy, ~Exists(allowed)).values_list("pk", flat=True)


def _batches() -> QuerySet[Batch]:
    return Batch.objects.filter(status__in=CANCELLABLE)


def _requests() -> RequestQuerySet:
    return Request.objects.single().unfinished()
