"""Reads a checkpoint's tensors one at a time. Every tensor is either used or known to be harmless."""

import math
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.checkpoint import Checkpoint
from engine.errors import LoadError, UnsupportedModel
from engine.models.tensors import Shapes, count_values

HARMLESS = re.compile(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)|lm_head\.weight")
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def bytes_as(self, dtype: torch.dtype | None) -> int:
        """The memory that the tensors take in that type, or as they are stored."""

    def read(self, name: str) -> Tensor:
        """The result may be backed by the file, so keep only a copy."""


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, shapes: Shapes) -> None:
        self._files: dict[str, Path] = {}
        self._shapes = shapes
        self._bytes = 0
        for file in checkpoint.weight_files:
            self._survey(checkpoint.folder / file, shapes)
        if missing := shapes.keys() - self._files.keys():
            raise UnsupportedModel(f"The checkpoint lacks tensors that its config calls for: {_some(missing)}.")
        if extra := [name for name in self._files.keys() - shapes.keys() if not HARMLESS.fullmatch(name)]:
            raise UnsupportedModel(f"The checkpoint has tensors that its config doesn't explain: {_some(extra)}.")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def bytes_as(self, dtype: torch.dtype | None) -> int:
        return count_values(self._shapes) * dtype.itemsize if dtype else self._bytes

    def read(self, name: str) -> Tensor:
        # Opened anew for each tensor, so the file's pages leave our memory as soon as they are copied.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)

    def _survey(self, path: Path, shapes: Shapes) -> None:
        if not path.is_file():
            raise UnsupportedModel(f"The checkpoint has no {path.name}. Only safetensors weights are read.")
        try:
            with safe_open(path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
                found = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path.name} is damaged or incomplete ({error}). Download it again.") from error
        self._files |= dict.fromkeys(found, path)
        for name in sorted(found.keys() & shapes.keys()):
            shape, dtype = found[name]
            if shape != shapes[name]:
                raise UnsupportedModel(f"{name} has the shape {shape}, and the config calls for {shapes[name]}.")
            if dtype not in ITEM_BYTES:
                raise UnsupportedModel(f"{name} is stored as {dtype}. These are read: {', '.join(ITEM_BYTES)}.")
            self._bytes += math.prod(shape) * ITEM_BYTES[dtype]


class RandomWeights:
    """For measuring a shape without its weights. The same name always gives the same values on one device."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        self._shapes = shapes
        self._dtype = dtype
        self._device = device

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def bytes_as(self, dtype: torch.dtype | None) -> int:
        return count_values(self._shapes) * (dtype or self._dtype).itemsize

    def read(self, name: str) -> Tensor:
        shape = self._shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        middle, spread = float("norm" in name), shape[-1] ** -0.5
        values = torch.empty(shape, dtype=self._dtype, device=self._device)
        return values.uniform_(middle - spread, middle + spread, generator=generator)


def _some(names: Collection[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")
