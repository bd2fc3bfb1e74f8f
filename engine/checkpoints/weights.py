"""Reads a checkpoint's tensors one at a time. Every tensor is either used or known to be harmless.

Headers are read without torch, so a node can check and size a model's weights.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.experts import by_expert, halves
from engine.checkpoints.kv_scales import KV_SCALE, read_kv_scales
from engine.checkpoints.tensors import DTYPES, StoredTensor, list_tensors, read_tensor
from engine.types.errors import UnsupportedModel

if TYPE_CHECKING:
    from torch import Tensor

    from engine.kernels.weights import QuantizedWeight

Shapes = Mapping[str, tuple[int, ...]]

HARMLESS = re.compile(r".*\.rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)|(llm\.)?lm_head\.weight")


class Weights(Protocol):
    """Named tensors, wherever they come from."""

    shapes: Shapes

    def read(self, name: str) -> "Tensor | QuantizedWeight":
        """Returns one tensor, or a quantized matrix. It may be backed by the file, so keep only a copy."""


class StoredWeights:
    """A checkpoint's safetensors files. Making one reads only their headers, and raises `LoadError` if it can't.

    `other_prefixes` are pairs: how some checkpoints begin a name, and how we do.
    The tensors of `module_files` are named after their folders, as in 2_Dense/linear.weight.
    Experts are presented as `experts.py` says.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        other_prefixes: Collection[tuple[str, str]] = (),
        module_files: Collection[str] = (),
    ) -> None:
        self._other_prefixes = other_prefixes
        stored = {self._respell(one.name): one for file in checkpoint.weight_files for one in _list(checkpoint, file)}
        stored |= {f"{Path(file).parent}/{one.name}": one for file in module_files for one in _list(checkpoint, file)}
        self._stored = by_expert(stored)
        self._kept: dict[str, Tensor | QuantizedWeight] = {}  # a fused weight, of which one half has been read
        self._present(self._stored, {})

    def _present(self, entries: Mapping[str, StoredTensor], packed_bytes: Mapping[str, int]) -> None:
        """Makes these the tensors that it has. Those in `packed_bytes` are quantized matrices."""
        entries = {name: one for name, one in entries.items() if not KV_SCALE.fullmatch(name)}
        self._halves, self._entries, packed = halves(entries), dict(entries), dict(packed_bytes)
        for name, (whole, _) in self._halves.items():
            outputs, *inputs = entries[whole].shape
            self._entries[name] = entries[whole]._replace(shape=(outputs // 2, *inputs))
            self._entries.pop(whole, None)
            if whole in packed_bytes:
                packed[name] = packed_bytes[whole] // 2
        self.shapes: Shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.packed_bytes = {name: size for name, size in packed.items() if name in self.shapes}  # in memory
        self._counts: Counter[str] = Counter()  # of the values that aren't packed, by dtype
        for name, entry in self._entries.items():
            if name not in packed:
                self._counts[entry.dtype] += math.prod(entry.shape)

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
            _, stored_name, shape, dtype, *_ = self._entries[name]
            if shape != shapes[name]:
                raise UnsupportedModel(f"{stored_name} has the shape {shape}, and the config calls for {shapes[name]}.")
            if dtype not in DTYPES:
                raise UnsupportedModel(f"{stored_name} is stored as {dtype}. These are read: {', '.join(DTYPES)}.")
        if missing := shapes.keys() - self._entries.keys():
            raise UnsupportedModel(f"The checkpoint lacks tensors that its config calls for: {some_names(missing)}.")
        if extra := [name for name in self._entries.keys() - shapes.keys() if not harmless.fullmatch(name)]:
            raise UnsupportedModel(f"The checkpoint has tensors that its config doesn't explain: {some_names(extra)}.")

    def read(self, name: str) -> "Tensor | QuantizedWeight":
        from torch import Tensor  # a node sizes weights without torch

        if name not in self._halves:
            return self._read_stored(name)
        whole, rows = self._halves[name]
        if (fused := self._kept.pop(whole, None)) is None:
            self._kept = {whole: (fused := self._read_stored(whole))}
        return fused[rows] if isinstance(fused, Tensor) else fused.rows(rows)

    def kv_scales(self) -> dict[int, tuple[float, float]]:
        """Returns what `read_kv_scales` does."""
        return read_kv_scales(self._stored)

    def _read_stored(self, name: str) -> "Tensor | QuantizedWeight":
        return read_tensor(self._stored[name])

    def _respell(self, name: str) -> str:
        """Returns a stored name as we spell it."""
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        respelled = (ours + name.removeprefix(other) for other, ours in self._other_prefixes if name.startswith(other))
        return next(respelled, name)


def _list(checkpoint: Checkpoint, file: str) -> Iterator[StoredTensor]:
    if not (path := checkpoint.folder / file).is_file():
        raise UnsupportedModel(f"The checkpoint has no {file}. Only safetensors weights are read.")
    return list_tensors(path)


def count_values(shapes: Shapes) -> int:
    """Returns how many values these tensors hold in all."""
    return sum(map(math.prod, shapes.values()))


def some_names(names: Collection[str]) -> str:
    """Returns the first few of these names, for a message."""
    listed = sorted(names)
    return ", ".join(listed[:8]) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")
