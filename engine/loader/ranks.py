"""Starts the other ranks of a split model. `Leader` and `follow` are the two sides of one conversation.

Each rank opens its device and says how much is free there. Then they meet, load their shards at the same time, and
make their runners with the limits that rank 0 has chosen.
"""

import gc
from collections.abc import Collection
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.weights import Weights
from engine.loader.cpu import Cpu
from engine.loader.decoder_weights import load_decoder, open_decoder_weights
from engine.loader.device import open_device
from engine.loader.estimate import ResolvedModel
from engine.loader.gpu import Gpu
from engine.models.model_config import ModelConfig
from engine.parallel.collectives import RankGroup, find_store, host_store
from engine.parallel.processes import Followers
from engine.parallel.runners import FollowerRunner, LeaderRunner
from engine.runner.limits import StepLimits
from engine.types.errors import InvalidConfig, LoadError


class Leader:
    """Rank 0's side. Call its methods within `followers.together()`."""

    def __init__(self, model: ResolvedModel, device: Cpu | Gpu) -> None:
        self._model, self._device, self._ranks = model, device, model.config.tensor_parallel_size
        self.followers = Followers(self._ranks - 1, follow)

    def meet(self) -> None:
        """Waits for the others to start. On GPUs, it lowers the device's free memory to the least that any has."""
        device, own = self._device, self._device.kernels.device
        config = replace(self._model.config, device=own.type, speculative_config=None)
        if isinstance(checkpoint := replace(self._model.checkpoint), GgufCheckpoint):  # a copy has nothing cached
            checkpoint = replace(checkpoint, remote=None)
        store = host_store(self._ranks)
        self.followers.send(config, checkpoint, own.index, store.port)
        free = min(device.memory.free_bytes, *self.followers.replies())
        if device.memory.is_gpu:
            device.memory = replace(device.memory, free_bytes=free)
        self.followers.send()
        self._group = RankGroup(store, 0, self._ranks, own)
        self._group.abort_after(self.followers.lost)

    def load(self, weights: Weights, model: ModelConfig, limits: StepLimits, eos_ids: Collection[int]) -> LeaderRunner:
        """Loads its shard, and waits for the others to have loaded theirs."""
        self.followers.send(limits)
        decoder = load_decoder(weights, model, self._model.config.rounding, self._device, self._group)
        runner = LeaderRunner(self.followers, self._group, decoder, model, limits, eos_ids)
        self.followers.replies()
        return runner


def follow(leader: Connection, rank: int) -> None:
    """Is the life of another rank. If it can't load, it says why, and waits to be ended."""
    try:
        runner = _load(leader, rank)
    except (LoadError, InvalidConfig, torch.OutOfMemoryError) as error:
        leader.send(LoadError(str(error)))
        while True:
            leader.recv()
    gc.freeze()  # or every full collection would walk all of torch, while the other ranks wait
    leader.send(None)
    runner.follow()


def _load(leader: Connection, rank: int) -> FollowerRunner:
    config, checkpoint, first_gpu, port = leader.recv()
    if first_gpu is not None:
        torch.cuda.set_device((first_gpu + rank) % torch.cuda.device_count())
    resolved, ranks = ResolvedModel.of(config, checkpoint, rank), config.tensor_parallel_size
    device = open_device(config, resolved.model_config.dtype)
    weights, model = open_decoder_weights(resolved, device)
    leader.send(device.memory.free_bytes)
    leader.recv()
    group = RankGroup(find_store(port, ranks), rank, ranks, device.kernels.device)
    (limits,) = leader.recv()
    runner = FollowerRunner(leader, group, load_decoder(weights, model, config.rounding, device, group), model, limits)
    if device.memory.is_gpu:
        torch.cuda.empty_cache()  # of what loading left behind
    return runner
