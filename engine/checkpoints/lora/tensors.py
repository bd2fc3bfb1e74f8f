"""Reads adapter_model.safetensors, one module at a time. Any tensor that isn't half of a LoRA pair is refused."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from engine.checkpoints.lora.config import MERGE, LoraConfig
from engine.checkpoints.weights import DTYPES, some_names
from engine.types.errors import LoadError, UnsupportedModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_ADAPTER_BYTES = 2**34
EXPONENT_BITS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}  # which are all set in infinities and NaNs

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_HALF = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.default)?\.weight")


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix's bits, since numpy has no bfloat16."""

    bits: np.ndarray
    dtype: str  # as torch names it

    @property
    def is_zero(self) -> bool:
        return not (self.bits << 1).any()  # without the sign


@dataclass(frozen=True)
class StoredUpdate:
    """What an adapter adds to one module's output: scale * b (a x)."""

    module: str
    a: StoredMatrix
    b: StoredMatrix
    scale: float

    @property
    def rank(self) -> int:
        return len(self.a.bits)

    @property
    def shape(self) -> tuple[int, int]:
        """That of the weight which it changes."""
        return len(self.b.bits), self.a.bits.shape[1]


def read_updates(folder: Path, config: LoraConfig) -> Iterator[StoredUpdate]:
    """Yields an adapter's updates, in the order of their modules' names. Raises `LoadError`."""
    path = folder / ADAPTER_WEIGHTS
    try:
        if path.stat().st_size > MAX_ADAPTER_BYTES:
            raise UnsupportedModel(f"{ADAPTER_WEIGHTS} is over {MAX_ADAPTER_BYTES // 2**30} GiB.")
        with safe_open(path, "numpy"), path.open("rb") as file:  # the first checks the header
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            start = file.tell()
            for module, names in sorted(_pairs(header).items()):
                a, b = (_read(file, start, names[half], header[names[half]]) for half in "AB")
                rank, scale = config.rank_and_scale(module)
                if not len(a.bits) == b.bits.shape[1] == rank:
                    shapes = f"{a.bits.shape} and {b.bits.shape}"
                    raise UnsupportedModel(f"The config gives {module} the rank {rank}, and its tensors are {shapes}.")
                yield StoredUpdate(module, a, b, scale)
    except (SafetensorError, OSError, ValueError) as error:
        reason = "it is missing" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None) or error
        raise LoadError(f"{ADAPTER_WEIGHTS} is damaged or incomplete ({reason}).") from error


def _pairs(header: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Returns the names of each module's A and B."""
    pairs: dict[str, dict[str, str]] = {}
    others = []
    for name in header:
        match = _HALF.fullmatch(_WRAPPERS.sub("", name))
        if not match or pairs.setdefault(match["module"], {}).setdefault(match["half"], name) != name:
            others.append(name[:200])
    if others:
        raise UnsupportedModel(
            f"The adapter has {_kind(others)}, which are not supported: {some_names(others)}. {MERGE}"
        )
    if halves := [module[:200] for module, names in pairs.items() if len(names) < 2]:
        raise UnsupportedModel(f"The adapter has only one of lora_A and lora_B for {some_names(halves)}.")
    if not pairs:
        raise UnsupportedModel(f"{ADAPTER_WEIGHTS} holds no tensors. Training on several GPUs sometimes saves it so.")
    return pairs


def _kind(names: list[str]) -> str:
    if all(name.endswith(".bias") for name in names):
        return "trained biases"
    if any("embed" in name or "lm_head" in name for name in names):
        return "tensors for the embeddings or the head"
    return "tensors other than LoRA's A and B"


def _read(file: BinaryIO, start: int, name: str, entry: dict[str, Any]) -> StoredMatrix:
    dtype, shape = entry["dtype"], tuple(entry["shape"])
    if dtype not in DTYPES:
        raise UnsupportedModel(f"{name} is stored as {dtype}. These are read: {', '.join(DTYPES)}.")
    if len(shape) != 2:
        raise UnsupportedModel(f"{name} has the shape {shape}, and only linear layers take LoRA here. {MERGE}")
    bits = np.empty(shape, "<u4" if dtype == "F32" else "<u2")
    file.seek(start + entry["data_offsets"][0])
    if file.readinto(bits.data) != bits.nbytes:  # type: ignore[attr-defined]
        raise ValueError("it is cut short")
    if (bits & EXPONENT_BITS[dtype] == EXPONENT_BITS[dtype]).any():
        raise LoadError(f"The adapter is damaged: {name} holds values that are infinite or NaN.")
    return StoredMatrix(bits, DTYPES[dtype])
