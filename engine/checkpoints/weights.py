"""Reads a checkpoint's tensors one at a time. Every tensor is either used or known to be harmless."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.tensors import Shapes, count_values
from engine.types.errors import LoadError, UnsupportedModel

HARMLESS = re.compile(r".*\.rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)|(llm\.)?lm_head\.weight")
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Entry(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Weights(Protocol):
    shapes: Shapes

    def bytes_as(self, dtype: torch.dtype | None) -> int:
        """The memory that the tensors take in that type, or as they are stored."""

    def read(self, name: str) -> Tensor:
        """The result may be backed by the file, so keep only a copy."""


class StoredWeights:
    """Only headers are read at first. `expect` accounts for every tensor, and must come before `bytes_as`."""

    def __init__(self, checkpoint: Checkpoint, other_prefixes: Collection[tuple[str, str]] = ()) -> None:
        self._other_prefixes = other_prefixes
        self._entries: dict[str, Entry] = {}
        for file in checkpoint.weight_files:
            self._read_header(checkpoint.folder / file)
        self.shapes: Shapes = {name: entry.shape for name, entry in self._entries.items()}
        self._used: list[Entry] = []

    @property
    def main_dtype(self) -> torch.dtype:
        """That most of the values have."""
        counts: Counter[str] = Counter()
        for entry in self._entries.values():
            counts[entry.dtype] += math.prod(entry.shape)
        if (commonest := max(counts, key=counts.__getitem__, default="nothing")) not in DTYPES:
            raise UnsupportedModel(f"The weights are stored as {commonest}. These are read: {', '.join(DTYPES)}.")
        return DTYPES[commonest]

    def expect(self, shapes: Shapes) -> None:
        for name in sorted(self._entries.keys() & shapes.keys()):
            _, stored_name, shape, dtype = self._entries[name]
            if shape != shapes[name]:
                raise UnsupportedModel(f"{stored_name} has the shape {shape}, and the config calls for {shapes[name]}.")
            if dtype not in DTYPES:
                raise UnsupportedModel(f"{stored_name} is stored as {dtype}. These are read: {', '.join(DTYPES)}.")
        if missing := shapes.keys() - self._entries.keys():
            raise UnsupportedModel(f"The checkpoint lacks tensors that its config calls for: {some_names(missing)}.")
        if extra := [name for name in self._entries.keys() - shapes.keys() if not HARMLESS.fullmatch(name)]:
            raise UnsupportedModel(f"The checkpoint has tensors that its config doesn't explain: {some_names(extra)}.")
        self._used = [self._entries[name] for name in shapes]

    def bytes_as(self, dtype: torch.dtype | None) -> int:
        return sum(math.prod(e.shape) * (dtype or DTYPES[e.dtype]).itemsize for e in self._used)

    def read(self, name: str) -> Tensor:
        # Opened anew for each tensor, so the file's pages leave our memory as soon as they are copied.
        with safe_open(self._entries[name].path, "pt") as file:
            return file.get_tensor(self._entries[name].name)

    def _read_header(self, path: Path) -> None:
        if not path.is_file():
            raise UnsupportedModel(f"The checkpoint has no {path.name}. Only safetensors weights are read.")
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    part = file.get_slice(name)
                    self._entries[self._respell(name)] = Entry(path, name, tuple(part.get_shape()), part.get_dtype())
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path.name} is damaged or incomplete ({error}). Download it again.") from error

    def _respell(self, name: str) -> str:
        respelled = (ours + name.removeprefix(other) for other, ours in self._other_prefixes if name.startswith(other))
        return next(respelled, name)


class RandomWeights:
    """For measuring a shape without its weights. The same name always gives the same values on one device."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        self.shapes = shapes
        self._dtype = dtype
        self._device = device

    def bytes_as(self, dtype: torch.dtype | None) -> int:
        return count_values(self.shapes) * (dtype or self._dtype).itemsize

    def read(self, name: str) -> Tensor:
        shape = self.shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        middle, spread = float("norm" in name), shape[-1] ** -0.5
        values = torch.empty(shape, dtype=self._dtype, device=self._device)
        return values.uniform_(middle - spread, middle + spread, generator=generator)


def some_names(names: Collection[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")
