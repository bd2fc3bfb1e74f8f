"""Where a tensor lies in a safetensors file, and how it is read from there."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from engine.types.errors import LoadError, UnsupportedModel

if TYPE_CHECKING:
    from torch import Tensor

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # torch's names
LONG_HEADER_BYTES = 2**17
PACKED_DTYPES = {
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}


class StoredTensor(NamedTuple):
    """A tensor as its file's header lists it, or one expert's part of such a tensor."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    start: int  # in the file
    size: int  # in bytes
    header_bytes: int  # of its file
    is_expert: bool = False
    transposed: bool = False  # whether the file has its axes the other way round

    def part(self, index: int, *, transposed: bool) -> "StoredTensor":
        """Returns what lies at one index of its first axis."""
        size, shape = self.size // self.shape[0], self.shape[1:]
        return self._replace(
            name=f"{self.name}[{index}]",
            shape=shape[::-1] if transposed else shape,
            start=self.start + index * size,
            size=size,
            is_expert=True,
            transposed=transposed,
        )


def list_tensors(path: Path) -> Iterator[StoredTensor]:
    """Yields a file's tensors. Raises `LoadError` if it is damaged."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the first checks the header, and hides its offsets
            header, data = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    except (SafetensorError, OSError, ValueError) as error:
        raise _damaged(path, error) from error
    header.pop("__metadata__", None)
    for name, entry in sorted(header.items()):
        start, end = entry["data_offsets"]
        yield StoredTensor(path, name, tuple(entry["shape"]), entry["dtype"], data + start, end - start, data)


def read_bytes(stored: StoredTensor) -> np.ndarray:
    """Returns a copy of a tensor's bytes."""
    if len(data := np.fromfile(stored.path, np.uint8, stored.size, offset=stored.start)) < stored.size:
        raise _damaged(stored.path, f"it ends within {stored.name}")
    return data


def read_tensor(stored: StoredTensor) -> "Tensor":
    """Returns a tensor. Its file is mapped anew, so that the pages leave our memory as soon as they are copied.

    It is found by its offset, since opening the file as safetensors would parse the whole header for each tensor.
    """
    import torch  # a node sizes weights without it

    dtype = (DTYPES | PACKED_DTYPES).get(stored.dtype) if stored.size else None
    if not stored.is_expert and not dtype:
        with safe_open(stored.path, "pt") as file:
            return file.get_tensor(stored.name)
    if not dtype:
        raise UnsupportedModel(f"{stored.name} is {stored.dtype} of the shape {stored.shape}, which isn't read.")
    kind = getattr(torch, dtype)
    if stored.is_expert or stored.header_bytes >= LONG_HEADER_BYTES or stored.start % kind.itemsize:
        values = torch.from_numpy(read_bytes(stored)).view(kind)  # there are too many to map, or it isn't aligned
    else:
        try:
            mapped = torch.UntypedStorage.from_file(str(stored.path), False, stored.start + stored.size)
        except RuntimeError as error:
            raise _damaged(stored.path, error) from error
        values = torch.asarray(mapped[stored.start :], dtype=torch.uint8).view(kind)
    return values.view(stored.shape[::-1]).T.contiguous() if stored.transposed else values.view(stored.shape)


def _damaged(path: Path, fault: object) -> LoadError:
    return LoadError(f"{path.name} is damaged or incomplete ({fault}). Download it again.")
