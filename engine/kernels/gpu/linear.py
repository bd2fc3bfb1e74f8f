"""Linear layers on packed weights: a product that unpacks them on their way to the tensor cores, and a plain copy."""

import triton
import triton.language as tl

from engine.kernels.gpu.rowwise import activated
from engine.kernels.gpu.unpacking import STRIP, strip_weights

LANES = tl.constexpr(4)  # threads among which the tensor cores deal out one output's weights


@triton.jit(do_not_specialize=["row_count"])
def fused_product(
    x: tl.tensor,
    weight: tl.tuple,  # a PackedWeight
    bias: tl.tensor,  # or None
    out: tl.tensor,
    parts: tl.tensor,  # float32 [shares, rows, padded outputs], unused if there is one share
    arrivals: tl.tensor,  # a count for each tile, which is 0 between launches
    row_count: int,
    input_count: int,
    output_count: int,
    out_stride: int,
    GELU: tl.constexpr,  # or None
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Computes one share of the inputs for one tile of a product. The grid is tiles of rows, of outputs, and shares."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    share, shares, strips = tl.program_id(2), tl.num_programs(2), tl.cdiv(input_count, STRIP)
    begin, end = share * strips // shares, (share + 1) * strips // shares
    sums = packed_sums(x, rows * input_count, rows < row_count, weight, outputs, begin, end, input_count, RUN)

    columns, is_last = outputs[:, None], shares == 1
    if shares > 1:
        # Whichever share ends last adds them all up, in one order. That saves a second launch.
        part, stride = parts + (rows * weight.padded_outputs + columns), row_count * weight.padded_outputs
        tl.store(part + share * stride, sums, rows < row_count)
        tl.debug_barrier()  # one thread counts for all, so all must have stored
        count = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        is_last = tl.atomic_add(count, 1, sem="acq_rel") == shares - 1
        if is_last:
            tl.store(count, 0)
            sums = total_of_shares(part, stride, shares, rows < row_count)
    if is_last:
        sums *= 1 / tl.load(weight.per_unit)
        if bias is not None:
            sums += tl.load(bias + columns, columns < output_count, 0.0).to(tl.float32)
        if GELU is not None:
            sums = activated(sums, GELU)
        tl.store(out + rows.to(tl.int64) * out_stride + columns, sums, (rows < row_count) & (columns < output_count))


@triton.jit
def packed_sums(
    x: tl.tensor,
    starts: tl.tensor,  # [1, rows]: where each row begins in `x`
    real: tl.tensor,  # like those
    weight: tl.tuple,  # a PackedWeight
    outputs: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    input_count: int,
    RUN: tl.constexpr,  # inputs that a lane is dealt at a time; another number is as right, but slow
) -> tl.tensor:
    """Returns the [outputs, rows] products over a range of strips, divided by the weight's unit.

    The tensor cores deal a strip out to their lanes in turn. Both factors are reordered to match, so that a
    lane has 32 consecutive inputs: whole words with one scale, for which it needs nothing from another thread.
    """
    OUTPUTS: tl.constexpr = outputs.shape[0]
    places = tl.arange(0, STRIP)
    dealt = places // RUN % LANES * (STRIP // LANES) + places // (RUN * LANES) * RUN + places % RUN
    dealt = tl.max_contiguous(tl.multiple_of(dealt, RUN), RUN)[:, None]
    sums = tl.zeros((OUTPUTS, starts.shape[1]), tl.float32)
    for strip in range(begin, end):
        factors = tl.load(x + strip * STRIP + (starts + dealt), real & (dealt < input_count - strip * STRIP), 0.0)
        weights = strip_weights(weight, outputs, strip, factors.dtype)
        weights = tl.reshape(weights, (OUTPUTS, LANES, STRIP // LANES // RUN, RUN))
        weights = tl.reshape(tl.permute(weights, (0, 2, 1, 3)), (OUTPUTS, STRIP))
        sums = tl.dot(weights, factors, sums, input_precision="ieee")
    return sums


@triton.jit
def total_of_shares(part: tl.tensor, stride: tl.tensor, shares: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Returns the sum of a tile's shares, which are read from the cache that all multiprocessors have in common."""
    TOGETHER: tl.constexpr = 8 if part.numel <= 512 else 1  # loads that wait at once, where the registers allow
    total = tl.zeros(part.shape, tl.float32)
    for first in range(0, shares, TOGETHER):
        for i in tl.static_range(TOGETHER):
            total += tl.load(part + (first + i) * stride, real & (first + i < shares), 0.0, cache_modifier=".cg")
    return total


@triton.jit(do_not_specialize=["first", "row_count"])
def dequantize(
    weight: tl.tuple,  # a PackedWeight
    chosen: tl.tensor,  # the output for each row of `out`, or None for those from `first` on
    out: tl.tensor,
    first: int,
    row_count: int,
    input_count: int,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Writes one strip of some outputs' weights, computed in float32. The grid is tiles of rows, and strips."""
    rows, strip = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(1)
    outputs = (
        tl.where(rows < row_count, first + rows, 0) if chosen is None else tl.load(chosen + rows, rows < row_count, 0)
    )
    weights = strip_weights(weight, outputs, strip, tl.float32) * (1 / tl.load(weight.per_unit))
    inputs = strip * STRIP + tl.arange(0, STRIP)[None, :]
    real = (rows < row_count)[:, None] & (inputs < input_count)
    tl.store(out + rows[:, None].to(tl.int64) * input_count + inputs, weights, real)
