"""Which requests a worker holds. All of it runs on the database thread, so the table stays in step with the rows.

Single requests are offered by Celery. Rows of batches are taken straight from the database, into places of their own,
so they never stand before a single request, and each worker takes only as many as it has room for.
"""

import time
from collections import Counter
from itertools import count

from django.db.models import Count

from inference_site.batches.models import Batch
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import Stop
from inference_site.registry.models import Replica
from workers.attempt import Attempt

RESERVE = 16  # single requests held beyond what the engine runs, so that one is always at hand when another ends
TEXT_PLACES = 8  # of those, the ones that no request with media takes
OVERFLOW = 4  # times its places that a worker may hold, while keys that came late get their shares on top
MAX_PASSES = 8
FRESH_ENGINE_SECONDS = 5  # before a busy engine is cleared for suspects, if no new one is on its way


class Claims:
    def __init__(self, replica: Replica, sequences: int) -> None:
        self.accepting = True
        self.on_trial = False  # then only suspects are claimed
        self.window = sequences + RESERVE
        self.most_held = OVERFLOW * self.window
        self.spare_rows = max(2, sequences // 4)
        self.row_window = sequences + self.spare_rows
        self.held: dict[Stop, Attempt] = {}
        self._replica = replica
        self._passed_over = False  # whether requests with media may be waiting for a place
        self._turns: dict[str, int] = {}  # when each batch last got a place
        self._clock = count(1)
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
        if not self.accepting or self.on_trial:
            return None
        with_media = sum(attempt.row.has_media and not attempt.patient for attempt in self.held.values())
        full = with_media >= self.window - TEXT_PLACES
        if (row := Request.claim(request_id, self._replica, text_only=full)) is None:
            if full and Request.objects.filter(pk=request_id, has_media=True).pass_over():
                self._passed_over = True
            return None
        return self._hold(row)

    def take_passed_over(self) -> Attempt | None:
        """The place that a request with media leaves goes to the oldest that found none."""
        if not self._passed_over:
            return None
        waiting = Request.objects.single().claimable(self._replica).filter(has_media=True, cancel_requested=False)
        oldest = min(waiting.values_list("created_at", "pk"), default=None)
        self._passed_over = oldest is not None
        return self.take(oldest[1]) if oldest else None

    def take_rows(self) -> list[Attempt]:
        """Each free place goes to the batch that has the fewest here, so a small one isn't stuck behind a huge one."""
        shares = Counter(attempt.row.batch_id for attempt in self.held.values() if attempt.patient)
        if not self.accepting or (free := self.row_window - shares.total()) <= 0:
            return []
        waiting = Batch.objects.waiting_for(self._replica.model_id).order_by("created_at").values_list("pk", flat=True)
        self._turns = {pk: self._turns.get(pk, 0) for pk in waiting}
        wanted: Counter[str] = Counter()
        for _ in range(free if self._turns else 0):
            chosen = min(self._turns, key=lambda pk: (shares[pk] + wanted[pk], self._turns[pk]))
            wanted[chosen] += 1
            self._turns[chosen] = next(self._clock)
        claimable = Request.objects.claimable(self._replica).order_by("queued_at")
        rows = [row for pk, n in wanted.items() for row in claimable.filter(batch=pk).claim(self._replica, n)]
        return [self._hold(row) for row in rows]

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
        """False if the attempt had lost its claim."""
        row = attempt.row
        if attempt.died_with:
            committed = row.outlive_engine(alone=attempt.died_with == 1)
        elif attempt.status == Status.QUEUED:
            committed = row.hand_back(suspect=row.suspect and not attempt.acquitted)
        else:
            committed = row.finish(attempt.status, attempt.error)
        del self.held[Stop(row.id, row.attempt)]
        return committed

    def reconcile(self) -> list[Stop]:
        """Make the table and the rows agree, in case a message or a reply was lost. Returns the attempts to stop."""
        ours = Request.objects.running().filter(replica=self._replica)
        rows = ours.values_list("id", "attempt", "cancel_requested")
        cancelled = {Stop(request_id, attempt): asked for request_id, attempt, asked in rows}
        for which in cancelled.keys() - self.held.keys():
            ours.filter(pk=which.request_id).requeue()
        return [which for which in self.held if cancelled.get(which, True)]

    def _hold(self, row: Request) -> Attempt:
        attempt = self.held[Stop(row.id, row.attempt)] = Attempt(row)
        return attempt
