"""Reads a checkpoint's tensors one at a time. Every tensor is either used or known to be harmless.

Headers are read without torch, so a node can check and size a model's weights.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from safetensors import SafetensorError, safe_open

from engine.checkpoints.checkpoint import Checkpoint
from engine.types.errors import LoadError, UnsupportedModel

if TYPE_CHECKING:
    from torch import Tensor

    from engine.kernels.weights import QuantizedWeight

Shapes = Mapping[str, tuple[int, ...]]

HARMLESS = re.compile(r".*\.rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)|(llm\.)?lm_head\.weight")
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class StoredTensor(NamedTuple):
    """A tensor as its file's header lists it."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Weights(Protocol):
    """Named tensors, wherever they come from."""

    shapes: Shapes

    def read(self, name: str) -> "Tensor | QuantizedWeight":
        """Returns one tensor, or a quantized matrix. It may be backed by the file, so keep only a copy."""


class StoredWeights:
    """A checkpoint's safetensors files. Making one reads only their headers, and raises `LoadError` if it can't.

    `other_prefixes` are pairs: how some checkpoints begin a name, and how we do.
    The tensors of `module_files` are named after their folders, as in 2_Dense/linear.weight.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        other_prefixes: Collection[tuple[str, str]] = (),
        module_files: Collection[str] = (),
    ) -> None:
        self._other_prefixes = other_prefixes
        self._entries: dict[str, StoredTensor] = {}
        self._counts: Counter[str] = Counter()  # of values, by dtype
        for file in checkpoint.weight_files:
            self._read_header(checkpoint.folder / file)
        for file in module_files:
            self._read_header(checkpoint.folder / file, f"{Path(file).parent}/")
        self.shapes: Shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.packed_bytes: Mapping[str, int] = {}  # of each quantized matrix, in memory

    @property
    def main_dtype(self) -> str:
        """The dtype that most of the values have, by torch's name."""
        if (commonest := max(self._counts, key=self._counts.__getitem__, default="nothing")) not in DTYPES:
            raise UnsupportedModel(f"The weights are stored as {commonest}. These are read: {', '.join(DTYPES)}.")
        return DTYPES[commonest]

    @property
    def bytes_per_value(self) -> float:
        """The mean size of a value, among the dtypes that are read."""
        return 2 + 2 * self._counts["F32"] / max(self._counts.total(), 1)

    def expect(self, shapes: Shapes, harmless: re.Pattern[str] = HARMLESS) -> None:
        """Raises `UnsupportedModel` unless the files hold just these tensors, in dtypes that we read."""
        for name in sorted(self._entries.keys() & shapes.keys()):
            _, stored_name, shape, dtype = self._entries[name]
            if shape != shapes[name]:
                raise UnsupportedModel(f"{stored_name} has the shape {shape}, and the config calls for {shapes[name]}.")
            if dtype not in DTYPES:
                raise UnsupportedModel(f"{stored_name} is stored as {dtype}. These are read: {', '.join(DTYPES)}.")
        if missing := shapes.keys() - self._entries.keys():
            raise UnsupportedModel(f"The checkpoint lacks tensors that its config calls for: {some_names(missing)}.")
        if extra := [name for name in self._entries.keys() - shapes.keys() if not harmless.fullmatch(name)]:
            raise UnsupportedModel(f"The checkpoint has tensors that its config doesn't explain: {some_names(extra)}.")

    def read(self, name: str) -> "Tensor | QuantizedWeight":
        return read_tensor(self._entries[name])

    def _read_header(self, path: Path, folder: str = "") -> None:
        if not path.is_file():
            raise UnsupportedModel(f"The checkpoint has no {folder}{path.name}. Only safetensors weights are read.")
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a mapping)
                    part = file.get_slice(name)
                    entry = StoredTensor(path, name, tuple(part.get_shape()), part.get_dtype())
                    self._entries[folder + name if folder else self._respell(name)] = entry
                    self._counts[entry.dtype] += math.prod(entry.shape)
        except (SafetensorError, OSError) as error:
            raise LoadError(f"{path.name} is damaged or incomplete ({error}). Download it again.") from error

    def _respell(self, name: str) -> str:
        """Returns a stored name as we spell it."""
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        respelled = (ours + name.removeprefix(other) for other, ours in self._other_prefixes if name.startswith(other))
        return next(respelled, name)


def read_tensor(stored: StoredTensor) -> "Tensor":
    """Returns a tensor. Its file is opened anew, so that the pages leave our memory as soon as they are copied."""
    with safe_open(stored.path, "pt") as file:
        return file.get_tensor(stored.name)


def count_values(shapes: Shapes) -> int:
    """Returns how many values these tensors hold in all."""
    return sum(map(math.prod, shapes.values()))


def some_names(names: Collection[str]) -> str:
    """Returns the first few of these names, for a message."""
    listed = sorted(names)
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")
