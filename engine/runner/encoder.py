"""Turns requests' pixels into features, a little in each step, before their sequences reach the scheduler.

A step gives the tower about as much arithmetic as the decoder may have, so streams keep flowing beside a large picture.
Only one tile is ever in progress, since start-up measures the memory of one.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass

from torch import Tensor

from engine.host.lru import Cache
from engine.models.vision.tower import Tower, Work
from engine.runner.multimodal import MultimodalEmbeddings
from engine.scheduling.sequence import Sequence
from engine.types.messages import EngineRequest, Tile

CACHE_BYTES = 2**28
MAX_PASSED_OVER = 7  # normal-priority tiles that may pass a low-priority one

Turns = Generator[int | None, None, MultimodalEmbeddings]  # a tower's work, with None between tiles
Encoded = dict[Sequence, MultimodalEmbeddings]


@dataclass(eq=False)
class EncoderJob:
    """The encoding of one request's media."""

    request_id: str
    sequences: list[Sequence]
    work: Turns  # it holds the pixels, which therefore go when it ends
    low_priority: bool
    owner: str
    cached: bool  # wholly, when it came, and no step has run since


class Encoder:
    """Schedules the vision tower's work among requests, and caches the features that it makes."""

    def __init__(self, tower: Tower | None, step_flops: int) -> None:
        # Each owner's jobs are in order of arrival, and the owner that was served last is at the end.
        self.jobs: dict[str, EncoderJob] = {}
        self.encoded_tiles = 0
        self._tower = tower
        self._step_flops = step_flops
        self._cache: Cache[Tensor] = Cache(CACHE_BYTES)
        self._in_progress: EncoderJob | None = None
        self._passed = 0

    def add(self, request: EngineRequest, sequences: list[Sequence]) -> None:
        """Queues a request's media. `advance` returns its sequences once they are encoded."""
        cached = all(self._cache.get((request.cache_salt, item.digest)) is not None for item in request.prompt.media)
        job = EncoderJob(request.id, [*sequences], self._encode(request), request.low_priority, request.owner, cached)
        self.jobs[request.id] = job

    def withdraw(self, sequence: Sequence) -> bool:
        """Removes a sequence that has ended. Returns False if it wasn't here."""
        if (job := self.jobs.get(sequence.request_id)) is None:
            return False
        job.sequences.remove(sequence)
        if not job.sequences:
            self._drop(job)
        return True

    def advance(self, waiting: Iterable[Sequence]) -> Encoded:
        """Does one step's work, and returns the sequences that now have all their features, with those.

        The features of sequences that are `waiting` for a slot take memory, so meanwhile only their owner's more urgent
        media are encoded.
        """
        blocked = {(one.owner, one.low_priority) for one in waiting if one.media}
        due = {job for job in self.jobs.values() if not blocked & {(job.owner, False), (job.owner, job.low_priority)}}
        ready: Encoded = {}
        for job in [job for job in self.jobs.values() if job.cached]:  # first, so nothing can have been evicted
            job.cached = False
            if job in due:
                self._resume(job, ready)
        budget = self._step_flops
        while (jobs := [job for job in self.jobs.values() if job in due]) and budget > 0:
            self._in_progress = self._in_progress or self._next_turn(jobs)
            if (flops := self._resume(self._in_progress, ready)) is None:
                self._in_progress = None
            budget -= flops or 0
        return ready

    def _next_turn(self, jobs: list[EncoderJob]) -> EncoderJob:
        """Picks the job whose tile is next. Owners take turns, and a low-priority request gets one now and then."""
        normal = next((job for job in jobs if not job.low_priority), None)
        low_priority = next((job for job in jobs if job.low_priority), None)
        passes = normal is not None and low_priority is not None and self._passed < MAX_PASSED_OVER
        self._passed = self._passed + 1 if passes else 0
        job = normal if passes else low_priority or normal
        assert job is not None
        own = (one for one in jobs if (one.owner, one.low_priority) == (job.owner, job.low_priority))
        urgent = min(own, key=lambda one: one.sequences[0].priority)
        self.jobs = dict(sorted(self.jobs.items(), key=lambda item: item[1].owner == job.owner))
        return urgent

    def _resume(self, job: EncoderJob, ready: Encoded) -> int | None:
        """Runs a job to its next pause. Returns the arithmetic done, or None between tiles and at its end."""
        try:
            return next(job.work)
        except StopIteration as done:
            ready |= dict.fromkeys(job.sequences, done.value)
            self._drop(job)
            return None

    def _drop(self, job: EncoderJob) -> None:
        del self.jobs[job.request_id]
        if job is self._in_progress:
            self._in_progress = None

    def _encode(self, request: EngineRequest) -> Turns:
        """Encodes each item of a request that isn't cached, pausing as the tower does and between tiles."""
        assert self._tower is not None
        features, first = [], True
        for item in request.prompt.media:
            if (rows := self._cache.get(key := (request.cache_salt, item.digest))) is None:
                rows, done = self._tower.new_features(len(item.slots)), 0
                for tile in item.tiles:
                    if not first:
                        yield None
                    first = False
                    done += yield from self._encode_tile(self._tower, tile, rows[done:])
                assert done == len(rows)
                self._cache.put(key, rows, rows.nbytes)
            features.append(rows)
        return MultimodalEmbeddings(request.prompt, features, adds=self._tower.adds)

    def _encode_tile(self, tower: Tower, tile: Tile, out: Tensor) -> Work[int]:
        """Encodes a tile into `out`, and returns how many features it wrote.

        Their copy on the device is gone before the next tile begins.
        """
        rows = yield from tower.encode(tile)
        out[: len(rows)].copy_(rows.unflatten(1, out.shape[1:]), non_blocking=True)
        self.encoded_tiles += 1
        return len(rows)
