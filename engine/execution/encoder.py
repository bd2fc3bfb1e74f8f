"""Turns requests' pixels into features, a little in each step, before their sequences reach the scheduler.

A step gives the tower about as much arithmetic as the decoder may have, so streams keep flowing beside a large picture.
"""

from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor

from engine.cache import Cache
from engine.execution.inlays import Inlay
from engine.messages import Media, Prompt, Request
from engine.models.vision.tower import Tower, Work
from engine.scheduling.sequence import Sequence

CACHE_BYTES = 2**28


@dataclass
class Job:
    sequences: list[Sequence]
    work: Work[Inlay]  # it holds the pixels, which therefore go when it ends


class Encoder:
    def __init__(self, tower: Tower | None, step_flops: int) -> None:
        self.jobs: OrderedDict[str, Job] = OrderedDict()
        self.encoded_tiles = 0
        self._tower = tower
        self._step_flops = step_flops
        self._cache: Cache[Tensor] = Cache(CACHE_BYTES)

    def add(self, request: Request, sequences: list[Sequence]) -> None:
        """Requests are encoded in order of arrival, except that one with nothing new to encode goes first."""
        self.jobs[request.id] = Job(list(sequences), self.encode(request.prompt, request.cache_salt))
        if all(self._cache.get((request.cache_salt, item.digest)) is not None for item in request.prompt.media):
            self.jobs.move_to_end(request.id, last=False)

    def withdraw(self, sequence: Sequence) -> bool:
        """False unless the sequence was still here."""
        if (job := self.jobs.get(sequence.request_id)) is None:
            return False
        job.sequences.remove(sequence)
        if not job.sequences:
            del self.jobs[sequence.request_id]
        return True

    def advance(self) -> list[Sequence]:
        """One step's work. Returns the sequences that now have all their features."""
        ready, budget = [], self._step_flops
        while self.jobs and budget > 0:
            try:
                budget -= next(next(iter(self.jobs.values())).work)
            except StopIteration as done:
                for sequence in self.jobs.popitem(last=False)[1].sequences:
                    sequence.inlay = done.value
                    ready.append(sequence)
        return ready

    def encode(self, prompt: Prompt, salt: str) -> Work[Inlay]:
        assert self._tower is not None
        features = []
        for item in prompt.media:
            if (rows := self._cache.get((salt, item.digest))) is None:
                rows = yield from self._encode_item(self._tower, item)
                self._cache.put((salt, item.digest), rows, rows.nbytes)
            features.append(rows)
        return Inlay(prompt, features, adds=self._tower.adds)

    def _encode_item(self, tower: Tower, item: Media) -> Work[Tensor]:
        features, done = tower.new_features(len(item.slots)), 0
        for tile in item.tiles:
            rows = yield from tower.encode(tile)
            features[done : done + len(rows)].copy_(rows.unflatten(1, features.shape[1:]), non_blocking=True)
            done += len(rows)
            self.encoded_tiles += 1
        assert done == len(features)
        return features
