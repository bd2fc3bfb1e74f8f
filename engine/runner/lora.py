"""The slots that hold LoRA adapters on a device. Files are read on another thread, so that steps carry on."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.checkpoints.lora.tensors import StoredMatrix, StoredUpdate
from engine.host import machine
from engine.kernels.operands import NO_ADAPTER, LoraUpdate
from engine.kernels.transfer import stage
from engine.models.decoder import Decoder
from engine.models.lora import AdapterReader
from engine.runner.limits import LoraLimits
from engine.scheduling.sequence import Chunk
from engine.types.errors import LoadError
from engine.types.lora import USUAL_LORA_RANK, LoraAdapter

SHARE_OF_FREE = 1 / 2  # that slots may take, when no memory was set aside for them

AdapterWeights = dict[str, StoredUpdate]  # by module


class LoraSlots:
    """A `LoraStore` for our own decoder. It takes no memory until it is grown."""

    def __init__(self, decoder: Decoder, limits: LoraLimits, rows: int, captures: list[dict[Any, Any]]) -> None:
        """Takes the caches of captured steps that point into the slots, which it empties before it frees those."""
        self._captures = captures
        self.count = self.rank = 0
        self.limits = limits
        self.rows = torch.full((rows,), NO_ADAPTER, dtype=torch.int32, device=decoder.kernels.device)
        self._decoder, self._kernels, self._layers = decoder, decoder.kernels, decoder.lora.layers
        self._digests: dict[int, str] = {}  # by slot
        self._reader = ThreadPoolExecutor(1, "lora")
        self._kept: OrderedDict[str, AdapterWeights] = OrderedDict()  # only the reader's thread touches it
        if limits.reserved_rank:
            self.resize(limits.slots, limits.reserved_rank)

    def fill(self, chunks: list[Chunk], rows: int) -> bool:
        """Copies each row's slot to the device, padded to so many rows. Returns False if none has an adapter."""
        if not self.count or not any(chunk.sequence.lora for chunk in chunks):
            return False
        slot_of, slots = {digest: slot for slot, digest in self._digests.items()}, array("i")
        for chunk in chunks:
            slots.extend([slot_of[lora.digest] if (lora := chunk.sequence.lora) else NO_ADAPTER] * chunk.rows)
        slots.extend([NO_ADAPTER] * (rows - len(slots)))
        self.rows[:rows].copy_(stage(slots, torch.int32, self.rows.device), non_blocking=True)
        return True

    def read(self, adapter: LoraAdapter) -> Future[AdapterWeights]:
        return self._reader.submit(self._read, adapter)

    def grow(self, rank: int) -> None:
        """Makes as many slots as the free memory allows, for the next power of two."""
        if self.limits.most_rank and rank > self.limits.most_rank:
            raise LoadError(f"Its rank is {rank}, and the model's max_lora_rank is {self.limits.most_rank}.")
        rank = self.limits.most_rank or max(1 << (rank - 1).bit_length(), USUAL_LORA_RANK)
        rank_bytes = self._decoder.lora.rank_values * self._kernels.dtype.itemsize
        room = int(self._free_bytes() * SHARE_OF_FREE) + self.count * self.rank * rank_bytes
        lacking = LoadError(
            f"It needs {rank * rank_bytes / 2**20:.0f} MiB of memory, which is not free. "
            f"Set the model's enable_lora, with a max_lora_rank of {rank}, so that memory is set aside."
        )
        if not (count := min(self.limits.slots, room // (rank * rank_bytes))):
            raise lacking
        try:
            self.resize(count, rank)
        except (torch.OutOfMemoryError, MemoryError) as error:
            self._release()
            raise lacking from error

    def resize(self, count: int, rank: int) -> None:
        """Replaces the slots with so many empty ones."""
        self._release()
        for layer in self._layers if count else ():
            layer.slots = self._kernels.new_lora(count, layer.inputs, [one.width for one in layer.sections], rank)
        self.count, self.rank = count, rank

    def install(self, slot: int, adapter: LoraAdapter, weights: AdapterWeights) -> Iterator[None]:
        self._digests = {other: one for other, one in self._digests.items() if other != slot and one != adapter.digest}
        for index in range(len(self._layers)):
            self.set(index, slot, weights)
            yield
        self._digests[slot] = adapter.digest

    def set(self, index: int, slot: int, weights: AdapterWeights) -> None:
        """Copies what one linear layer has of an adapter into a slot."""
        layer = self._layers[index]
        updates = [
            LoraUpdate(_tensor(one.a, columns=layer.columns), _tensor(one.b, section.rows), one.scale)
            if (one := weights.get(section.module))
            else None
            for section in layer.sections
        ]
        self._kernels.set_lora(layer.slots, slot, updates)

    def _release(self) -> None:
        if self.count and self.rows.is_cuda:
            torch.cuda.synchronize()  # a step in flight may be reading them
        for captured in self._captures:
            captured.clear()
        self.count, self.rank, self._digests = 0, 0, {}
        for layer in self._layers:
            layer.slots = None

    def _free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.rows.is_cuda else machine.available_memory()

    def _read(self, adapter: LoraAdapter) -> AdapterWeights:
        weights = self._kept.pop(adapter.digest, None) or self._read_files(adapter)
        self._kept[adapter.digest] = weights
        if len(self._kept) > self.limits.kept:
            self._kept.popitem(last=False)
        return weights

    def _read_files(self, adapter: LoraAdapter) -> AdapterWeights:
        reader = AdapterReader(Path(adapter.folder), self._decoder.lora.shapes, self._decoder.spec.family)
        try:
            updates = {one.module: one for one in reader.updates()}
        except MemoryError as error:
            raise LoadError("There is not enough RAM to read it.") from error
        if reader.digest != adapter.digest:
            raise LoadError("Its files have changed since they were checked.")
        return updates


def _tensor(matrix: StoredMatrix, rows: np.ndarray | None = None, columns: slice = slice(None)) -> Tensor:
    """Returns a part of a matrix, by default all of it, in its stored dtype."""
    bits = np.ascontiguousarray((matrix.bits if rows is None else matrix.bits[rows])[:, columns])
    return torch.from_numpy(bits).view(getattr(torch, matrix.dtype))
