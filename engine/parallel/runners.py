"""The runners of a split model. Whatever rank 0's does that has a collective in it, it first tells the others to do.

A message is the name of a method of `FollowerRunner`, and plain values. Tensors go from device to device, so rank 0
never waits for a token in flight. Only rank 0 schedules, samples, reads adapters, and has a tower or a draft model.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from engine.models.cache_spec import CacheSize
from engine.models.decoder import Decoder
from engine.models.layers.parts import Activations
from engine.models.model_config import ModelConfig
from engine.parallel.collectives import RankGroup
from engine.parallel.processes import Followers
from engine.runner.decoder_runner import DecoderRunner, Launch, PlacedMedia
from engine.runner.limits import StepLimits
from engine.runner.lora import AdapterWeights, LoraSlots
from engine.runner.multimodal import MediaChunk
from engine.runner.padding import CaptureSizes
from engine.types.errors import LoadError
from engine.types.lora import LoraAdapter


class LeaderLoraSlots(LoraSlots):
    """Rank 0's slots for adapters, with which the other ranks' are made, filled and freed."""

    def __init__(self, followers: Followers, *arguments: Any) -> None:
        super().__init__(*arguments)  # each rank makes those that are set aside for itself
        self._followers = followers

    def grow(self, rank: int) -> None:
        before = self.count, self.rank
        try:
            super().grow(rank)
        finally:
            if (self.count, self.rank) != before:
                self._resize_others()

    def install(self, slot: int, adapter: LoraAdapter, weights: AdapterWeights) -> Iterator[None]:
        for index, _ in enumerate(super().install(slot, adapter, weights)):
            updates = {name: weights[name] for name in self._layers[index].shapes if name in weights}
            self._followers.send("set_lora", index, slot, updates)
            yield

    def _resize_others(self) -> None:
        self._followers.send("resize_lora", self.count, self.rank)
        try:
            self._followers.replies()
        except LoadError:
            self.resize(0, 0)
            self._resize_others()
            raise

    def _free_bytes(self) -> int:
        return super()._free_bytes() // (1 if self.rows.is_cuda else 1 + len(self._followers.pids))


class LeaderRunner(DecoderRunner):
    """Rank 0's runner."""

    def __init__(self, followers: Followers, group: RankGroup, *arguments: Any) -> None:
        super().__init__(*arguments, new_lora=partial(LeaderLoraSlots, followers))
        self._followers, self._group = followers, group

    def allocate_cache(self, size: CacheSize) -> None:
        self._followers.send("start_over", size, self.limits)
        super().allocate_cache(size)
        self._followers.replies()

    def capture(self, sizes: CaptureSizes) -> None:
        self._followers.send("capture", sizes)
        super().capture(sizes)

    def _prepare(self, launch: Launch, media: list[MediaChunk]) -> Callable[[], None]:
        self._followers.send("prepare", launch)
        work = super()._prepare(launch, media)

        def share_and_work() -> None:
            self._followers.send("work", len(self._buffer.filled))
            self._group.broadcast(self._buffer.filled)
            if launch.has_lora:
                self._group.broadcast(self.lora.rows[: launch.shape.rows])
            work()

        return share_and_work

    def _place_media(self, media: list[MediaChunk], x: Activations) -> PlacedMedia:
        placed = super()._place_media(media, x)
        self._followers.send(len(placed.extras), placed.group_ends is not None)
        _share_media(self._group, x, self._rotations, placed)
        return placed

    def _project(self, rows: slice, logits: Tensor) -> None:
        self._followers.send("project", rows)
        super()._project(rows, logits)


class FollowerRunner(DecoderRunner):
    """The runner of another rank."""

    def __init__(
        self, leader: Connection, group: RankGroup, decoder: Decoder, model: ModelConfig, limits: StepLimits
    ) -> None:
        super().__init__(decoder, model, limits, ())
        self._leader, self._group = leader, group

    def follow(self) -> None:
        """Does as rank 0 says, until that has gone."""
        while True:
            method, *arguments = self._leader.recv()
            getattr(self, method)(*arguments)

    def start_over(self, size: CacheSize, limits: StepLimits) -> None:
        self.limits = limits
        self._try("its KV cache", self.allocate_cache, size)

    def prepare(self, launch: Launch) -> None:
        self._launch, self._work = launch, self._prepare(launch, [])

    def work(self, values: int) -> None:
        self._group.broadcast(self._buffer.first(values))
        self._buffer.update_tables(self._launch.shape, values)
        if self._launch.has_lora:
            self._group.broadcast(self.lora.rows[: self._launch.shape.rows])
        self._work()

    def project(self, rows: slice) -> None:
        self._project(rows, self.logits[: rows.stop - rows.start])

    def resize_lora(self, count: int, rank: int) -> None:
        self._try("adapters", self.lora.resize, count, rank)

    def set_lora(self, layer: int, slot: int, updates: AdapterWeights) -> None:
        self.lora.set(layer, slot, updates)

    def _place_media(self, media: list[MediaChunk], x: Activations) -> PlacedMedia:
        extras, has_groups = self._leader.recv()
        ends = x.residual.new_empty(len(x.residual), dtype=torch.int32) if has_groups else None
        placed = PlacedMedia([torch.empty_like(x.residual) for _ in range(extras)], ends)
        _share_media(self._group, x, self._rotations, placed)
        return placed

    def _try(self, purpose: str, allocate: Callable[..., None], *arguments: Any) -> None:
        """Allocates memory, and tells rank 0 whether it could."""
        try:
            allocate(*arguments)
        except (torch.OutOfMemoryError, MemoryError):
            self._leader.send(LoadError(f"There is not enough free memory for {purpose}."))
        else:
            self._leader.send(None)


def _share_media(group: RankGroup, x: Activations, rotations: Collection[str], placed: PlacedMedia) -> None:
    """Copies all that media have put into a step from rank 0 to the others."""
    for tensor in (x.residual, *(x[name] for name in rotations), *placed.extras, placed.group_ends):
        if tensor is not None:
            group.broadcast(tensor)
