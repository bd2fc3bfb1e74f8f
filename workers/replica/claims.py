"""Decides which requests a worker takes, claims them, and keeps the table of those that it holds.

All of it runs through `Database`, so the table stays in step with the rows. Celery offers each single request as it
arrives. One that finds no free slot, or whose message was lost, waits in the database, as every row of a batch does,
and `take_waiting` claims both kinds from there. Batch rows have slots of their own, so they never stand before a single
request. Owners, which are teams and keys of no team, share each kind of slot equally, and a team's keys share its part.
`priority` only says which of a key's requests gets its next slot.
"""

import time
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from django.db import transaction
from django.utils import timezone

from inference_site.jobs.models import Request, RequestQuerySet, Status
from inference_site.jobs.queries import UNDECODABLE
from inference_site.jobs.shares import has_slot, owner_of
from inference_site.jobs.values import AttemptId
from inference_site.registry.models import Replica
from inference_site.registry.replicas import HEARTBEAT_TIMEOUT
from workers.replica import queries
from workers.replica.adapters import FailedAdapters
from workers.replica.attempt import Attempt
from workers.replica.queries import Summary
from workers.replica.sampling_defaults import SamplingDefaults

RESERVE = 16  # single requests held beyond what the engine runs, so that one is always at hand when another ends
TEXT_SLOTS = 8  # of those, the ones that no request with media takes
OVERFLOW = 4  # times its slots that a worker may hold, while keys that came late get their shares on top
MAX_PASSES = 8
CLAIMS_AT_ONCE = 32  # of single requests, since the heartbeat needs the same thread
FRESH_ENGINE_SECONDS = 5  # before a busy engine is cleared for quarantined requests, if no new one is on its way
BACKOFF_SECONDS = 30  # for a request whose claim couldn't be written, as when its row doesn't fit the free disk
IN_TRANSIT = timedelta(seconds=1)  # after this long in the queue, its Celery message is presumed lost

# The kinds of slot that a request takes up.
TEXT, MEDIA, BATCH = ("single",), ("single", "media"), ("batch",)

SlotUsage = defaultdict[str, Counter[int]]  # for each kind of slot, how many each owner holds


class RequestQueue(NamedTuple):
    """Requests that wait in one line: a key's with or without media, or a batch's rows."""

    key_id: int
    team_id: int | None
    slots: tuple[str, ...]
    batch_id: str | None = None

    @classmethod
    def of(cls, row: Any) -> "RequestQueue":
        return cls(row.key_id, row.team_id, BATCH if row.batch_id else MEDIA if row.has_media else TEXT, row.batch_id)

    @property
    def owner(self) -> int:
        return owner_of(self.key_id, self.team_id)


class Claims:
    """One worker's claims on requests."""

    def __init__(self, replica: Replica, sequences: int, fingerprint: str = "") -> None:
        self.accepting = True
        self.in_quarantine = False  # then only quarantined requests are claimed
        self.single_slots = sequences + RESERVE
        self.most_held = OVERFLOW * self.single_slots
        self.spare_batch_slots = max(2, sequences // 4)
        self.batch_slots = sequences + self.spare_batch_slots
        self.sampling_defaults = SamplingDefaults(replica.model_id)
        self.failed_adapters = FailedAdapters(replica)
        self.held: dict[AttemptId, Attempt] = {}
        self.passed_over: set[RequestQueue] = set()  # those that have single requests waiting for a slot
        self._slots = {"single": self.single_slots, "media": self.single_slots - TEXT_SLOTS, "batch": self.batch_slots}
        self._used_at: datetime | None = None
        self._replica, self._sequences = replica, sequences
        self._others = Replica.objects.filter(model=replica.model_id).exclude(pk=replica.pk)
        self._fingerprint = fingerprint
        self._turns: dict[RequestQueue, int] = {}  # when each batch last got a slot
        self._clock = count(1)
        self._taken: list[Attempt] = []  # not yet returned. A call that fails halfway leaves them to the next
        self._failed_at: dict[str, float] = {}  # for the requests and queues whose claim lately raised
        self._quarantined_since: float | None = None  # since when some have been queued, with none running

    @property
    def used_at(self) -> datetime | None:
        """When the worker last had work."""
        return timezone.now() if self.held else self._used_at

    def note_use(self) -> None:
        self._used_at = timezone.now()

    def set_batch_slots(self, slots: int) -> None:
        self.batch_slots = self._slots["batch"] = slots

    def close(self) -> None:
        self.accepting = False

    def should_pass_on(self, passes: int) -> bool:
        """Returns whether another replica has a free slot, and would be less full with one more request than this."""
        others = queries.other_replicas(self._replica.model_id, self._replica.pk, timezone.now() - HEARTBEAT_TIMEOUT)
        sizes = {pk: info.max_num_seqs for pk, info in others.all()}
        if passes >= min(2 * len(sizes), MAX_PASSES):
            return False
        loads = dict(queries.running_by_replica().all())
        least = min((loads.get(pk, 0) + 1) / size for pk, size in sizes.items())
        return least <= 1 and least < (loads.get(self._replica.pk, 0) + 1) / self._sequences

    def leaves_to_others(self, request_id: str) -> bool:
        """Returns whether a request is for an adapter that this node lacks, and another may have."""
        left = self.failed_adapters.left_to_others()
        return bool(left) and Request.objects.filter(pk=request_id, adapter__in=left).exists()

    def take_offered(self, request_id: str) -> Attempt | None:
        """Claims a request that Celery has offered, unless its key has no slot, or has other requests waiting."""
        if not self.accepting or self.in_quarantine:
            return None
        if self.passed_over or len(self.held) >= self._slots["media"]:
            if (summary := queries.summary(request_id, self._replica.model_id).first()) is None:
                return None
            queue = RequestQueue.of(Summary(*summary))
            if queue in self.passed_over or not self._has_slot(queue, self._usage()):
                self.passed_over.add(queue)
                return None
        try:
            with transaction.atomic():
                if (row := queries.offered(request_id, self._replica.model_id, self._fingerprint).first()) is None:
                    return None
                row.start_attempt(self._replica)
                self.sampling_defaults.refresh()
                has_budget = bool(queries.budgeted_key(row.key_id).first())
        except UNDECODABLE:  # `take_waiting` will fail it
            return None
        (attempt := self._add(row)).may_have_budget = has_budget
        return attempt

    def take_waiting(self) -> list[Attempt]:
        """Fills the free slots from the database: with single requests that no message will bring, and batch rows."""
        if self.accepting and not self._taken:
            singles, rows_to_take = self._overdue(), self._claimable()
            batches = queries.waiting_batches(self._replica.model_id).all()
            queues = (RequestQueue(key_id, team_id, BATCH, pk) for key_id, team_id, pk, _ in batches)
            if self.failed_adapters.left_to_others():  # or a batch that has only their rows would keep slots empty
                queues = (queue for queue in queues if rows_to_take.filter(batch=queue.batch_id).exists())
            self._turns = {queue: self._turns.get(queue, 0) for queue in queues}
            shares = self._share_out(singles)
            self.passed_over = {queue for queue, rows in singles.items() if len(rows) > shares[queue]}
            for queue, share in shares.items():
                if queue.batch_id:
                    rows = rows_to_take.filter(batch=queue.batch_id).order_by("priority", "queued_at")
                else:  # more than its share are candidates, since other workers may be claiming the same
                    ids = [row.pk for row in singles[queue][: share + self.most_held]]
                    rows = queries.waiting_singles(self._replica.model_id).filter(pk__in=ids)
                self._claim(queue, rows, share)
            unbudgeted = {key_id for key_id, *_, budget in batches if budget is None}
            for attempt in self._taken:
                attempt.may_have_budget = attempt.row.key_id not in unbudgeted
        taken, self._taken = self._taken, []
        return taken

    def begin_quarantine(self) -> bool:
        """Returns whether this engine is to run the quarantined requests. An idle or a new engine is preferred."""
        quarantined = Request.objects.filter(model=self._replica.model_id, quarantined=True)
        statuses = set(quarantined.values_list("status", flat=True))
        if not self.accepting or statuses != {Status.QUEUED} or not self._claimable(quarantined=True).exists():
            self._quarantined_since = None
            return False
        self._quarantined_since = self._quarantined_since or time.monotonic()
        starting = self._others.filter(state__in=Replica.STARTING)
        if self.held and (time.monotonic() - self._quarantined_since < FRESH_ENGINE_SECONDS or starting.exists()):
            return False
        self.in_quarantine = True
        return True

    def take_quarantined(self) -> Attempt | None:
        """Claims the one with the fewest crashes, and a single request before a batch row. None ends the quarantine."""
        waiting = self._claimable(quarantined=True)
        attempts = self._hold(waiting.order_by("crashes", "background", "queued_at")) if self.accepting else []
        self.in_quarantine = bool(attempts)
        return attempts[0] if attempts else None

    def commit(self, attempt: Attempt) -> bool:
        """Stores how an attempt ended, and lets go of it. Returns False if it had lost its claim."""
        row = attempt.row
        if attempt.held_at_engine_death:
            committed = row.record_engine_death(alone=attempt.held_at_engine_death == 1)
        elif attempt.status == Status.QUEUED:
            committed = row.requeue(quarantined=row.quarantined and not attempt.released)
        else:
            committed = row.finish(attempt.status, attempt.error)
        self.forget(attempt)
        return committed

    def forget(self, attempt: Attempt) -> None:
        """Lets go of an attempt. If its row is still running, `reconcile` queues it again."""
        self.note_use()
        self.held.pop(AttemptId(attempt.row.id, attempt.row.attempt), None)

    def reconcile(self) -> list[AttemptId]:
        """Makes the table and the rows agree, in case a message or a reply was lost. Returns the attempts to stop."""
        ours = Request.objects.running().filter(replica=self._replica)
        rows = ours.values_list("id", "attempt", "cancel_requested")
        cancelled = {AttemptId(request_id, attempt): asked for request_id, attempt, asked in rows}
        for which in cancelled.keys() - self.held.keys():
            ours.filter(pk=which.request_id).requeue()
        return [which for which in self.held if cancelled.get(which, True)]

    def _claimable(self, *, quarantined: bool = False) -> RequestQuerySet:
        """Selects the model's queued requests, but for those that it leaves to other nodes."""
        waiting = Request.objects.claimable(self._replica.model_id, quarantined=quarantined)
        return waiting.exclude(adapter__in=left) if (left := self.failed_adapters.left_to_others()) else waiting

    def _share_out(self, singles: dict[RequestQueue, list[Any]]) -> Counter[RequestQueue]:
        """Returns how many of the free slots each queue gets.

        Each slot goes to the owner that holds the fewest, and in a team to the key that does. Among single requests
        each key puts forward its most urgent, and the oldest of those is next. Among batches it is the one that has
        the fewest rows here, and then the one whose turn is longest ago.
        """
        usage, held = self._usage(), Counter(RequestQueue.of(attempt.row) for attempt in self.held.values())
        shares: Counter[RequestQueue] = Counter()
        by_key = Counter((queue.slots[0], queue.key_id) for queue in held.elements())

        def rank(queue: RequestQueue) -> tuple[int, int, int, float]:
            holds = usage[queue.slots[0]][queue.owner], by_key[queue.slots[0], queue.key_id]
            if queue.batch_id:
                return *holds, held[queue] + shares[queue], self._turns[queue]
            return *holds, 0, singles[queue][shares[queue]].created_at.timestamp()

        def urgency(queue: RequestQueue) -> tuple[int, datetime]:
            row = singles[queue][shares[queue]]
            return row.priority, row.created_at

        queues = [*singles, *self._turns]
        while queues:
            most_urgent = {one.key_id: one for one in sorted(singles.keys() & queues, key=urgency, reverse=True)}
            queue = min((one for one in queues if one.batch_id or one == most_urgent[one.key_id]), key=rank)
            if not self._has_slot(queue, usage):  # nor will it later, since slots are only being taken
                queues = [other for other in queues if (other.owner, other.slots) != (queue.owner, queue.slots)]
                continue
            shares[queue] += 1
            by_key[queue.slots[0], queue.key_id] += 1
            for kind in queue.slots:
                usage[kind][queue.owner] += 1
            if queue.batch_id:
                self._turns[queue] = next(self._clock)
            elif sum(shares[one] for one in singles) == CLAIMS_AT_ONCE:
                queues = [other for other in queues if other.batch_id]
            elif shares[queue] == len(singles[queue]):
                queues.remove(queue)
        return shares

    def _claim(self, queue: RequestQueue, requests: RequestQuerySet, share: int) -> None:
        """Claims a queue's next requests together, or one by one if that has failed, to get past the row at fault."""
        groups = {str(queue): requests}
        if str(queue) in (backed_off := self._backed_off()):
            ids = requests.exclude(pk__in=backed_off).values_list("pk", flat=True)[:share]
            groups = {pk: requests.filter(pk=pk) for pk in ids}
        for name, group in groups.items():
            try:
                self._taken += self._hold(group, share)
            except Exception:
                self._failed_at[name] = time.monotonic()
                raise

    def _hold(self, requests: RequestQuerySet, count: int = 1) -> list[Attempt]:
        """Claims the first `count` of these requests, and adds their attempts to the table."""
        self.sampling_defaults.refresh()
        return [self._add(row) for row in requests.claim(self._replica, count)]

    def _add(self, row: Request) -> Attempt:
        attempt = self.held[AttemptId(row.id, row.attempt)] = Attempt(row)
        return attempt

    def _backed_off(self) -> list[str]:
        """Returns the requests and queues whose claim has lately failed."""
        since = time.monotonic() - BACKOFF_SECONDS
        self._failed_at = {name: at for name, at in self._failed_at.items() if at > since}
        return list(self._failed_at)

    def _overdue(self) -> dict[RequestQueue, list[Any]]:
        """Returns the single requests that were passed over, or whose message should have come by now, in order."""
        queues = defaultdict(list)
        late, awaited = timezone.now() - IN_TRANSIT, cache(self._is_awaited)
        skipped = set(self._backed_off())
        if left := self.failed_adapters.left_to_others():
            theirs = queries.waiting_singles(self._replica.model_id).filter(adapter__in=left)
            skipped.update(theirs.values_list("pk", flat=True))
        for row in map(Summary._make, queries.summaries(self._replica.model_id).all()):
            if row.pk in skipped:
                continue
            queue = RequestQueue.of(row)
            of_model: Any = row.fingerprint and row.fingerprint.partition("+")[0]  # without its adapter's
            foreign = row.stream and of_model not in (None, self._fingerprint)
            if (queue in self.passed_over or row.queued_at < late) and not (foreign and awaited(of_model)):
                queues[queue].append(row)
        return queues

    def _is_awaited(self, fingerprint: str) -> bool:
        """Returns whether another replica has this fingerprint or is still loading, and so may carry on its streams."""
        return any(
            state in Replica.STARTING or (state == Replica.State.READY and info.fingerprint == fingerprint)
            for state, info in self._others.values_list("state", "info")
        )

    def _has_slot(self, queue: RequestQueue, usage: SlotUsage) -> bool:
        if usage[queue.slots[0]].total() >= OVERFLOW * self._slots[queue.slots[0]]:
            return False
        return all(has_slot(usage[kind], queue.owner, self._slots[kind]) for kind in queue.slots)

    def _usage(self) -> SlotUsage:
        usage: SlotUsage = defaultdict(Counter)
        for attempt in self.held.values():
            for kind in RequestQueue.of(attempt.row).slots:
                usage[kind][attempt.row.owner] += 1
        return usage
