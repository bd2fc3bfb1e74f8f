"""Presents a quantized checkpoint's tensors as an ordinary one's, in which each quantized matrix is one `weight`."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.quantized.config import QuantizationConfig
from engine.checkpoints.quantized.matrices import find_matrices
from engine.checkpoints.tensors import read_tensor
from engine.checkpoints.weights import HARMLESS, Shapes, StoredWeights

if TYPE_CHECKING:
    from torch import Tensor

    from engine.kernels.weights import QuantizedWeight

# The scales of activations, which we keep wider, and of the KV cache, which are read apart.
UNUSED_SCALES = re.compile(r".*\.((input|output|act|activation|[qkv]|kv|prob)_(scale|zero_point)|input_scale_ub)")


class QuantizedWeights(StoredWeights):
    """A quantized checkpoint's safetensors files. Making one checks each matrix's tensors against the config."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: QuantizationConfig,
        other_prefixes: Collection[tuple[str, str]] = (),
        module_files: Collection[str] = (),
    ) -> None:
        super().__init__(checkpoint, other_prefixes, module_files)
        stored = self._stored
        self._matrices = {f"{matrix.module}.weight": matrix for matrix in find_matrices(config, stored)}
        parts = {name for matrix in self._matrices.values() for name in matrix.parts.values()}
        entries = {name: one for name, one in stored.items() if not (name in parts or UNUSED_SCALES.fullmatch(name))}
        for name, matrix in self._matrices.items():  # which pass for floats, once they have passed their own checks
            entries[name] = stored[matrix.parts["values"]]._replace(shape=matrix.shape, dtype="F32")
        self._present(entries, {name: one.layout.packed_bytes(*one.shape) for name, one in self._matrices.items()})

    def expect(self, shapes: Shapes, harmless: re.Pattern[str] = HARMLESS) -> None:
        for name in filter(self.is_empty_bias, self._entries.keys() - shapes.keys()):
            del self._entries[name]
        super().expect(shapes, harmless)

    def is_empty_bias(self, name: str) -> bool:
        """Tells whether a tensor is a quantized matrix's bias of zeros, which AutoGPTQ gave to layers that had none."""
        module, _, suffix = name.rpartition(".")
        return suffix == "bias" and f"{module}.weight" in self._matrices and not read_tensor(self._stored[name]).any()

    def _read_stored(self, name: str) -> "Tensor | QuantizedWeight":
        from engine.checkpoints.quantized.unpacking import unpack  # a node sizes weights without torch

        if (matrix := self._matrices.get(name)) is None:
            return super()._read_stored(name)
        return unpack(matrix, {role: read_tensor(self._stored[part]) for role, part in matrix.parts.items()})
