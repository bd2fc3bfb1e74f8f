"""Runs the GPU's kernels on CPU tensors, under Triton's interpreter."""

import numpy as np
import pytest
import torch

from engine.kernels.reference import ReferenceKernels
from engine.loader.cpu import Cpu

gpu = pytest.importorskip("engine.kernels.gpu.kernels", reason="Triton runs only on Linux")
interpreter = pytest.importorskip("triton.runtime.interpreter")

# The interpreter's NumPy warns about lanes that the kernels mask or throw away.
MARKS = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
CPU = torch.device("cpu")


def both(dtype=torch.float32, processors=1, generation=9, cache_dtype=None, tiles=None):
    card = gpu.GpuProperties(processors, generation, tiles or {})
    return gpu.GpuKernels(CPU, dtype, card, cache_dtype), ReferenceKernels(CPU, dtype, cache_dtype)


def interpreted(dtype):
    """Returns what stands for `open_device`, to give an engine the GPU's kernels."""

    class Interpreted(Cpu):
        def __init__(self, config, spec):
            super().__init__(config)
            self.kernels = both(dtype, processors=2)[0]

    return Interpreted


def usually(*values, always):
    return pytest.param(*values, marks=() if always else pytest.mark.long)


def mend_bfloat16_products(monkeypatch):
    """Mends the interpreter, which multiplies the bits of bfloat16 as integers."""
    original = interpreter.InterpreterBuilder.create_dot

    def widened(factor):
        if not factor.dtype.is_bf16():
            return factor
        return interpreter.TensorHandle((factor.data.astype(np.uint32) << 16).view(np.float32), interpreter.tl.float32)

    def create_dot(builder, a, b, *rest):
        return original(builder, widened(a), widened(b), *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", create_dot)


def run_backwards(monkeypatch):
    """Makes the interpreter run each grid's programs from the last to the first, as a GPU is free to."""
    place = interpreter.InterpreterBuilder.set_grid_idx

    def backwards(builder, *indices):
        place(builder, *(size - 1 - index for size, index in zip(builder.grid_dim, indices, strict=True)))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", backwards)
