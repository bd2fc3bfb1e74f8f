"""A linear layer on 8-bit weights, which widen in registers on their way to the tensor cores."""

import triton
import triton.language as tl

from engine.kernels.gpu.rowwise import activated


@triton.jit(do_not_specialize=["row_count"])
def linear_int8(
    x: tl.tensor,
    integers: tl.tensor,  # [OUTPUTS, GROUPS, GROUP]
    scales: tl.tensor,  # [OUTPUTS, GROUPS]
    bias: tl.tensor,  # or None
    out: tl.tensor,
    row_count: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GELU: tl.constexpr,  # or None
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> None:
    """Computes one tile of a product. Programs that share weights are neighbours, so those come from memory once."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    DEPTH: tl.constexpr = TILE_GROUPS * GROUP
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    outputs = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    real_rows, real_outputs = (rows < row_count)[:, None], (outputs < OUTPUTS)[:, None]
    sums = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for first in range(0, GROUPS, TILE_GROUPS):
        groups, inputs = (first + tl.arange(0, TILE_GROUPS))[None, :], (first * GROUP + tl.arange(0, DEPTH))[None, :]
        factors = tl.load(x + rows[:, None] * INPUTS + inputs, real_rows & (inputs < INPUTS), 0.0)
        places = integers + outputs[:, None] * (GROUPS * GROUP) + inputs
        stored = tl.load(places, real_outputs & (inputs < GROUPS * GROUP), 0).to(tl.float32)
        scale = tl.load(scales + outputs[:, None] * GROUPS + groups, real_outputs & (groups < GROUPS), 0.0)
        weights = tl.reshape(stored, (TILE_OUTPUTS, TILE_GROUPS, GROUP)) * scale.to(tl.float32)[:, :, None]
        weights = tl.reshape(weights, (TILE_OUTPUTS, DEPTH)).to(factors.dtype)
        sums = tl.dot(weights, tl.trans(factors), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs[:, None], real_outputs, 0.0).to(tl.float32)
    if GELU is not None:
        sums = activated(sums, GELU)
    tl.store(out + rows[:, None] * OUTPUTS + outputs[None, :], tl.trans(sums), real_rows & (outputs < OUTPUTS)[None, :])
