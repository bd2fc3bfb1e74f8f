"""Which requests a worker holds. All of it runs on the database thread, so the table stays in step with the rows.

Single requests are offered by Celery. One that finds no place, or whose message was lost, waits in the database until
a worker takes it from there. Rows of batches always come from there, into places of their own, so they never stand
before a single request. Keys share each kind of place equally.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache
from itertools import count

from django.db.models import Count, Q
from django.utils import timezone

from inference_site.batches.models import Batch
from inference_site.jobs.models import Request, RequestQuerySet, Status
from inference_site.jobs.shares import has_place
from inference_site.jobs.values import Stop
from inference_site.registry.models import Replica
from workers.replica.attempt import Attempt

RESERVE = 16  # single requests held beyond what the engine runs, so that one is always at hand when another ends
TEXT_PLACES = 8  # of those, the ones that no request with media takes
OVERFLOW = 4  # times its places that a worker may hold, while keys that came late get their shares on top
MAX_PASSES = 8
CLAIMS_AT_ONCE = 32  # of waiting requests, since the heartbeat needs the same thread
FRESH_ENGINE_SECONDS = 5  # before a busy engine is cleared for suspects, if no new one is on its way
PUT_OFF_SECONDS = 30  # for a request whose claim couldn't be written, as when its row doesn't fit the free disk
IN_TRANSIT = timedelta(seconds=1)  # how long a request may be queued before its message is missed

KeyQueue = tuple[int, bool]  # a key's id, and whether these are its requests with media


class Claims:
    def __init__(self, replica: Replica, sequences: int, fingerprint: str = "") -> None:
        self.accepting = True
        self.on_trial = False  # then only suspects are claimed
        self.window = sequences + RESERVE
        self.most_held = OVERFLOW * self.window
        self.spare_rows = max(2, sequences // 4)
        self.row_window = sequences + self.spare_rows
        self.held: dict[Stop, Attempt] = {}
        self.passed_over: set[KeyQueue] = set()  # those that have requests waiting for a place
        self._replica = replica
        self._fingerprint = fingerprint
        self._turns: dict[str, int] = {}  # when each batch last got a place
        self._clock = count(1)
        self._taken: list[Attempt] = []  # not yet returned. A call that fails halfway leaves them to the next
        self._failed_at: dict[str, float] = {}  # for the requests and batches whose claim lately raised
        self._suspects_since: float | None = None  # since when some have waited, with none on trial

    def close(self) -> None:
        self.accepting = False

    def should_pass_on(self, passes: int) -> bool:
        """Whether another replica has a free place, and would be less full with one more request than this one."""
        others = Replica.objects.ready().filter(model=self._replica.model_id).exclude(pk=self._replica.pk)
        places = {pk: info.max_num_seqs for pk, info in others.values_list("pk", "info")}
        if passes >= min(2 * len(places), MAX_PASSES):
            return False
        loads = dict(Request.objects.single().running().values_list("replica").annotate(count=Count("*")))
        least = min((loads.get(pk, 0) + 1) / size for pk, size in places.items())
        return least <= 1 and least < (loads.get(self._replica.pk, 0) + 1) / (self.window - RESERVE)

    def take(self, request_id: str) -> Attempt | None:
        """Claim a request that Celery has offered, unless its key has no place, or has older requests waiting."""
        if not self.accepting or self.on_trial:
            return None
        if self.passed_over or len(self.held) >= self.window - TEXT_PLACES:
            if (offer := self._waiting().filter(pk=request_id).values_list("key", "has_media").first()) is None:
                return None
            if offer in self.passed_over or not self._has_place(*offer):
                self.passed_over.add(offer)
                return None
        ours = Q(stream=False) | Q(fingerprint=None) | Q(fingerprint=self._fingerprint)
        return self._hold(row) if (row := Request.claim(request_id, self._replica, ours)) else None

    def take_waiting(self) -> list[Attempt]:
        """Claim single requests that no message will bring. A place goes to the key with the fewest, oldest first."""
        if self._taken or not self.accepting:
            return self._hand_over()
        queues = self._overdue()
        open_to = set(queues)
        while open_to and len(self._taken) < CLAIMS_AT_ONCE:
            held = self._count(low_priority=False)
            which = min(open_to, key=lambda one: (held[one[0]], queues[one][0]))
            if not self._has_place(*which):  # nor will it later, since places are only being taken
                open_to.remove(which)
                continue
            if len(queues[which]) == 1:
                open_to.remove(which)
            with self._claiming(request_id := queues[which].popleft()[1]):
                if row := Request.claim(request_id, self._replica):
                    self._taken.append(self._hold(row))
        self.passed_over = {which for which, queue in queues.items() if queue}
        return self._hand_over()

    def take_rows(self) -> list[Attempt]:
        """Claim rows of batches. A place goes to the key that has the fewest, and to its batch that has the fewest."""
        if self._taken or not self.accepting:
            return self._hand_over()
        waiting = Batch.objects.waiting_for(self._replica.model_id).order_by("created_at")
        batches = list(waiting.values_list("pk", "key", "key__monthly_tokens"))
        keys = {pk: key_id for pk, key_id, _ in batches}
        self._turns = {pk: self._turns.get(pk, 0) for pk in keys}
        by_key, by_batch = (
            self._count(low_priority=True),
            Counter(attempt.row.batch_id for attempt in self.held.values()),
        )
        wanted: Counter[str] = Counter()
        while keys and by_key.total() < OVERFLOW * self.row_window:
            chosen = min(keys, key=lambda pk: (by_key[keys[pk]], by_batch[pk] + wanted[pk], self._turns[pk]))
            if not has_place(by_key, keys[chosen], self.row_window):
                break
            wanted[chosen] += 1
            by_key[keys[chosen]] += 1
            self._turns[chosen] = next(self._clock)
        for batch_id, places in wanted.items():
            self._claim_rows(batch_id, places)
        budgeted = {key_id for _, key_id, budget in batches if budget}
        for attempt in self._taken:
            attempt.may_have_budget = attempt.row.key_id in budgeted
        return self._hand_over()

    def begin_trials(self) -> bool:
        """Whether suspects are waiting for this engine. They go to an idle or a new one, if there is any."""
        suspects = Request.objects.filter(model=self._replica.model_id, suspect=True)
        statuses = set(suspects.values_list("status", flat=True))
        if not self.accepting or statuses != {Status.QUEUED}:
            self._suspects_since = None
            return False
        self._suspects_since = self._suspects_since or time.monotonic()
        starting = Replica.objects.filter(model=self._replica.model_id, state__in=Replica.STARTING)
        if self.held and (time.monotonic() - self._suspects_since < FRESH_ENGINE_SECONDS or starting.exists()):
            return False
        self.on_trial = True
        return True

    def take_suspect(self) -> Attempt | None:
        """The least suspicious goes first, and a single request before a row. None ends the trials."""
        suspects = Request.objects.claimable(self._replica, suspect=True).order_by("crashes", "background", "queued_at")
        rows = suspects.claim(self._replica) if self.accepting else []
        self.on_trial = bool(rows)
        return self._hold(rows[0]) if rows else None

    def commit(self, attempt: Attempt) -> bool:
        """Store how an attempt ended, and let go of it. False if it had lost its claim."""
        row = attempt.row
        if attempt.died_with:
            committed = row.outlive_engine(alone=attempt.died_with == 1)
        elif attempt.status == Status.QUEUED:
            committed = row.hand_back(suspect=row.suspect and not attempt.acquitted)
        else:
            committed = row.finish(attempt.status, attempt.error)
        self.forget(attempt)
        return committed

    def forget(self, attempt: Attempt) -> None:
        """Let go of an attempt. If its row is still running, `reconcile` queues it again."""
        self.held.pop(Stop(attempt.row.id, attempt.row.attempt), None)

    def reconcile(self) -> list[Stop]:
        """Make the table and the rows agree, in case a message or a reply was lost. Returns the attempts to stop."""
        ours = Request.objects.running().filter(replica=self._replica)
        rows = ours.values_list("id", "attempt", "cancel_requested")
        cancelled = {Stop(request_id, attempt): asked for request_id, attempt, asked in rows}
        for which in cancelled.keys() - self.held.keys():
            ours.filter(pk=which.request_id).requeue()
        return [which for which in self.held if cancelled.get(which, True)]

    def _claim_rows(self, batch_id: str, places: int) -> None:
        """Claim a batch's next rows together, or one by one if that has failed, to get past the row at fault."""
        rows = Request.objects.claimable(self._replica).filter(batch=batch_id).order_by("queued_at")
        if batch_id not in (put_off := self._put_off()):
            with self._claiming(batch_id):
                self._taken += map(self._hold, rows.claim(self._replica, places))
            return
        for pk in list(rows.exclude(pk__in=put_off).values_list("pk", flat=True)[:places]):
            with self._claiming(pk):
                self._taken += map(self._hold, Request.objects.filter(pk=pk).claim(self._replica))

    @contextmanager
    def _claiming(self, request_or_batch_id: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._failed_at[request_or_batch_id] = time.monotonic()
            raise

    def _put_off(self) -> list[str]:
        since = time.monotonic() - PUT_OFF_SECONDS
        self._failed_at = {pk: at for pk, at in self._failed_at.items() if at > since}
        return list(self._failed_at)

    def _hand_over(self) -> list[Attempt]:
        taken, self._taken = self._taken, []
        return taken

    def _waiting(self) -> RequestQuerySet:
        return Request.objects.single().claimable(self._replica).filter(cancel_requested=False)

    def _overdue(self) -> dict[KeyQueue, deque[tuple[datetime, str]]]:
        """The waiting requests that were passed over, or whose message should have come by now, oldest first."""
        queues: defaultdict[KeyQueue, deque[tuple[datetime, str]]] = defaultdict(deque)
        late, awaited = timezone.now() - IN_TRANSIT, cache(self._is_awaited)
        fields = ("pk", "key", "has_media", "created_at", "queued_at", "stream", "fingerprint")
        waiting = self._waiting().exclude(pk__in=self._put_off())
        for row in waiting.order_by("created_at").values_list(*fields, named=True):
            which = row.key, row.has_media
            foreign = row.stream and row.fingerprint not in (None, self._fingerprint)
            if (which in self.passed_over or row.queued_at < late) and not (foreign and awaited(row.fingerprint)):
                queues[which].append((row.created_at, row.pk))
        return queues

    def _is_awaited(self, fingerprint: str) -> bool:
        """Whether another replica has this fingerprint or is still loading, and so may carry on a stream of it."""
        others = Replica.objects.live().filter(model=self._replica.model_id).exclude(pk=self._replica.pk)
        return any(
            state in Replica.STARTING or (state == Replica.State.READY and info.fingerprint == fingerprint)
            for state, info in others.values_list("state", "info")
        )

    def _has_place(self, key_id: int, has_media: bool) -> bool:
        held = self._count(low_priority=False)
        if held.total() >= self.most_held or not has_place(held, key_id, self.window):
            return False
        return not has_media or has_place(
            self._count(low_priority=False, media=True), key_id, self.window - TEXT_PLACES
        )

    def _count(self, *, low_priority: bool, media: bool = False) -> Counter[int]:
        """How many places each key holds: for rows or for single requests, and perhaps only for those with media."""
        rows = (attempt.row for attempt in self.held.values() if attempt.low_priority == low_priority)
        return Counter(row.key_id for row in rows if row.has_media or not media)

    def _hold(self, row: Request) -> Attempt:
        attempt = self.held[Stop(row.id, row.attempt)] = Attempt(row)
        return attempt
