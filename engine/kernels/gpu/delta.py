"""The gated delta rule: a convolution, then one launch for all sequences' states, and then the output's norm.

States are laid out as the reference's are. Whatever a program writes of a state no other program reads, so a span's
source may be its target.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.kernels.gpu.rowwise import activated
from engine.kernels.operands import DeltaRule, LayerStates, StateSpan

SPAN_FIELDS = tl.constexpr(len(StateSpan._fields))
CHUNK_ROWS = {torch.bfloat16: 16, torch.float16: 16}  # chunks are for the tensor cores
FEW_ROWS = tl.constexpr(2)  # that are quicker one at a time than as a chunk
CONVOLVED_ROWS = 16  # in a tile. No fewer than the taps, so that only a span's first tile reads its state
MOST_SHARES = 8  # of a span's convolution
NORMED_VALUES = 1024  # by one program


def gated_delta(projected: Tensor, rule: DeltaRule, spans: Tensor, states: LayerStates, out: Tensor) -> None:
    """Launches the three kernels. Their grids depend only on the numbers of rows and of spans."""
    heads, rows = states.heads, len(projected)
    sizes = (heads.keys, heads.values, heads.key_size, heads.value_size, heads.projected_width)
    key_tile, value_tile = (max(next_power_of_2(size), 16) for size in (heads.key_size, heads.value_size))
    decoding = rows <= len(spans)  # only a hint: either way, a span may have any number of rows
    convolved = projected.new_empty(rows, heads.channels)
    shares = 1 if decoding else min(cdiv(rows - len(spans), 4 * CONVOLVED_ROWS), MOST_SHARES)
    convolve[2 * heads.keys + heads.values, len(spans), shares](
        *(projected, rule.convolution, spans, states.recent, convolved, *sizes, heads.taps),
        *(1 if decoding else CONVOLVED_ROWS, next_power_of_2(heads.taps - 1), max(key_tile, value_tile)),
        num_warps=1 if decoding else 4 if max(key_tile, value_tile) <= 128 else 8,
        num_stages=1,
    )
    # Several warps would each repeat a chunk's small products, so a program that takes chunks has only one.
    chunk = None if decoding else CHUNK_ROWS.get(projected.dtype)
    columns, warps = (16, 1 if key_tile <= 128 else 4) if chunk else (min(value_tile, 32), 4 if key_tile <= 128 else 8)
    advance_states[heads.values * cdiv(heads.value_size, columns), len(spans)](
        *(projected, convolved, rule.decay, rule.time_bias, spans, states.matrices, out, *sizes),
        *(chunk, key_tile, columns),
        num_warps=warps,
        num_stages=1,
    )
    tile_heads = NORMED_VALUES // value_tile
    gated_norm[rows, cdiv(heads.values, tile_heads)](
        *(out, projected, rule.norm_weight, float(rule.norm_eps), heads.values, heads.value_size),
        *(heads.channels, heads.projected_width, tile_heads, value_tile),
    )


@triton.jit
def convolve(
    projected: tl.tensor,
    weights: tl.tensor,
    spans: tl.tensor,
    recent: tl.tensor,
    out: tl.tensor,  # [rows, channels]
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RECENT: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Convolves one query, key or value head over a share of a span's rows, and scales queries and keys to length 1."""
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_SIZE + VALUES * VALUE_SIZE
    head, share, span = tl.program_id(0), tl.program_id(2), spans + SPAN_FIELDS * tl.program_id(1)
    first_row, rows, source = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2).to(tl.int64)
    if share * TILE_ROWS >= rows:
        return
    is_value, lanes = head >= 2 * KEYS, tl.arange(0, TILE_CHANNELS)[None, :]
    channels = head * KEY_SIZE + tl.maximum(head - 2 * KEYS, 0) * (VALUE_SIZE - KEY_SIZE) + lanes
    real = lanes < KEY_SIZE + is_value.to(tl.int32) * (VALUE_SIZE - KEY_SIZE)
    given, before = projected + first_row * WIDTH + channels, recent + (source + 1) * (TAPS - 1) * CHANNELS + channels

    for start in range(share * TILE_ROWS, rows, tl.num_programs(2) * TILE_ROWS):
        places = start + tl.arange(0, TILE_ROWS)[:, None]
        wanted, sums = real & (places < rows), tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(given, before, places + (tap + 1 - TAPS), wanted, source >= 0, WIDTH, CHANNELS)
            sums += inputs * tl.load(weights + tap * CHANNELS + channels, real, 0.0)
        sums = activated(sums, "silu")
        sums *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(sums * sums, 1, keep_dims=True) + 1e-6))
        tl.store(out + (first_row + places) * CHANNELS + channels, sums, wanted)

    if share == 0:
        target, checkpoint = tl.load(span + 3).to(tl.int64), tl.load(span + 4).to(tl.int64)
        back = tl.arange(0, TILE_RECENT)[:, None] + (1 - TAPS)
        last, kept = real & (back < 0), real & (back < 0) & (checkpoint >= 0)
        for_target = _inputs(given, before, rows + back, last, source >= 0, WIDTH, CHANNELS)
        for_checkpoint = _inputs(given, before, tl.load(span + 5) + back, kept, source >= 0, WIDTH, CHANNELS)
        tl.debug_barrier()  # the target may be the source, which every thread must have read
        tl.store(recent + ((target + 1) * (TAPS - 1) + back) * CHANNELS + channels, for_target, last)
        tl.store(recent + ((checkpoint + 1) * (TAPS - 1) + back) * CHANNELS + channels, for_checkpoint, kept)


@triton.jit
def _inputs(
    given: tl.tensor,
    before: tl.tensor,  # the end of the state's recent inputs
    places: tl.tensor,
    real: tl.tensor,
    has_state: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Returns the convolution's inputs at these rows of a span. Those at negative places are in its state."""
    new = tl.load(given + places.to(tl.int64) * WIDTH, real & (places >= 0), 0.0).to(tl.float32)
    return new + tl.load(before + tl.minimum(places, 0) * CHANNELS, real & (places < 0) & has_state, 0.0)


@triton.jit
def advance_states(
    projected: tl.tensor,
    convolved: tl.tensor,
    decays: tl.tensor,
    time_biases: tl.tensor,
    spans: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,  # or None, to take every row alone
    TILE_KEYS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Takes some columns of one value head's state through a span, up to its checkpoint and then to its end."""
    CHANNELS: tl.constexpr = 2 * KEYS * KEY_SIZE + VALUES * VALUE_SIZE
    OUTPUTS: tl.constexpr = VALUES * VALUE_SIZE
    STATE: tl.constexpr = KEY_SIZE * OUTPUTS
    TILES: tl.constexpr = (VALUE_SIZE + TILE_COLUMNS - 1) // TILE_COLUMNS
    span = spans + SPAN_FIELDS * (tl.num_programs(1) - 1 - tl.program_id(1))  # prompts come last, and start first
    first_row, rows, source = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2).to(tl.int64)
    if rows == 0:
        return
    target, checkpoint = tl.load(span + 3), tl.load(span + 4)
    middle = tl.where(checkpoint >= 0, tl.load(span + 5), 0)
    head, lanes = tl.program_id(0) // TILES, tl.arange(0, TILE_KEYS)
    columns = tl.program_id(0) % TILES * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    real_lanes, real_columns = lanes < KEY_SIZE, columns < VALUE_SIZE
    # The state is held transposed, so that each warp has whole columns, and feeds them to the tensor cores as they are.
    own = matrices + (head * KEY_SIZE * VALUE_SIZE + columns[:, None])
    real = real_lanes[None, :] & real_columns[:, None]
    decay, time_bias = tl.load(decays + head), tl.load(time_biases + head)

    # These point into the span's first row.
    queries = convolved + first_row * CHANNELS + head // (VALUES // KEYS) * KEY_SIZE
    keys, values = queries + KEYS * KEY_SIZE, convolved + first_row * CHANNELS + 2 * KEYS * KEY_SIZE + head * VALUE_SIZE
    b, results = projected + (first_row + 1) * WIDTH - 2 * VALUES + head, out + (first_row * VALUES + head) * VALUE_SIZE

    state = tl.load(own + source * STATE + lanes[None, :] * VALUE_SIZE, real & (source >= 0), 0.0)
    for part in range(tl.where(checkpoint >= 0, 0, 1), 2):
        done, end = tl.where(part == 0, 0, middle).to(tl.int64), tl.where(part == 0, middle, rows)
        if CHUNK is not None:
            while end - done > FEW_ROWS:
                places = tl.arange(0, CHUNK)
                inside, at = places < (end - done).to(tl.int32), places * CHANNELS
                by_key, by_value = inside[:, None] & real_lanes[None, :], inside[None, :] & real_columns[:, None]
                rates, logs = _rates(b + done * WIDTH + places * WIDTH, inside, decay, time_bias, VALUES)
                state, outputs = _take_chunk(
                    state,
                    tl.load(queries + done * CHANNELS + (at[:, None] + lanes[None, :]), by_key, 0.0),
                    tl.load(keys + done * CHANNELS + (at[:, None] + lanes[None, :]), by_key, 0.0),
                    tl.load(values + done * CHANNELS + (at[None, :] + columns[:, None]), by_value, 0.0),
                    rates,
                    logs,
                )
                written = results + done * OUTPUTS + (places[None, :] * OUTPUTS + columns[:, None])
                tl.store(written, outputs * KEY_SIZE**-0.5, by_value)
                done += CHUNK
        while done < end:
            query = tl.load(queries + done * CHANNELS + lanes, real_lanes, 0.0).to(tl.float32)[None, :]
            key = tl.load(keys + done * CHANNELS + lanes, real_lanes, 0.0).to(tl.float32)[None, :]
            value = tl.load(values + done * CHANNELS + columns, real_columns, 0.0).to(tl.float32)
            rate, log = _rates(b + done * WIDTH, done < end, decay, time_bias, VALUES)
            state *= tl.exp(log)
            state += key * (rate * (value - tl.sum(key * state, 1)))[:, None]
            output = tl.sum(query * state, 1) * KEY_SIZE**-0.5
            tl.store(results + done * OUTPUTS + columns, output, real_columns)
            done += 1
        slot = tl.where(part == 0, checkpoint, target).to(tl.int64)
        tl.store(own + slot * STATE + lanes[None, :] * VALUE_SIZE, state, real)


@triton.jit
def _rates(
    b: tl.tensor, real: tl.tensor, decay: tl.tensor, time_bias: tl.tensor, VALUES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns how strongly tokens write to the state, and the logarithms of their decays. Padding has 0 for both."""
    time = tl.load(b + VALUES, real, 0.0).to(tl.float32) + time_bias
    softplus = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
    rates = tl.sigmoid(tl.load(b, real, 0.0).to(tl.float32))
    return tl.where(real, rates, 0.0), tl.where(real, decay * softplus, 0.0)


@triton.jit
def _take_chunk(
    state: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, rates: tl.tensor, logs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the state after a chunk of tokens, and their outputs, from a few matrix products.

    A token adds its key times a change u to the state. That change depends on the earlier ones through the overlaps of
    their keys, so u (1 + overlaps) = rates * (values - what the old state holds for the keys). Values, changes and
    outputs have a column for each token.
    """
    HALF: tl.constexpr = keys.dtype
    places = tl.arange(0, keys.shape[0])
    earlier, later = places[:, None], places[None, :]
    so_far, total = tl.cumsum(logs, 0), tl.sum(logs, 0)
    old, left = state.to(HALF), tl.exp(so_far)[None, :]
    missing = rates[None, :] * (values.to(tl.float32) - left * tl.dot(old, tl.trans(keys)))
    outputs = left * tl.dot(old, tl.trans(queries))

    fading = tl.exp(tl.where(earlier <= later, so_far[None, :] - so_far[:, None], float("-inf")))
    scores = (tl.dot(keys, tl.trans(queries)) * fading).to(HALF)
    overlaps = tl.where(earlier < later, tl.dot(keys, tl.trans(keys)) * fading * rates[None, :], 0.0)
    changes = tl.dot(missing, _inverse(overlaps))
    outputs = tl.dot(changes.to(HALF), scores, outputs)
    lasting = changes * tl.exp(total - so_far)[None, :]
    return tl.dot(lasting.to(HALF), keys, state * tl.exp(total)), outputs


@triton.jit
def _inverse(upper: tl.tensor) -> tl.tensor:
    """Returns the inverse of 1 + a strictly upper triangle, by joining the inverses of ever larger diagonal blocks.

    A power series would take as many products, but its terms grow huge and cancel when a token is repeated.
    """
    places = tl.arange(0, upper.shape[0])
    apart = places[:, None] ^ places[None, :]  # its highest bit is the size of the blocks that an entry joins
    inverse, size = tl.where(apart == 0, 1.0, tl.where(apart == 1, -upper, 0.0)), 2
    while size < upper.shape[0]:
        inverse -= tl.dot(tl.dot(inverse, tl.where((apart >= size) & (apart < 2 * size), upper, 0.0)), inverse)
        size *= 2
    return inverse


@triton.jit
def gated_norm(
    x: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    FIRST_GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Replaces some heads of a row by their RMS norms, times the SiLU of their gates."""
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_CHANNELS)[None, :]
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    columns, real = heads * SIZE + channels, (heads < HEADS) & (channels < SIZE)
    own = tl.load(x + row * (HEADS * SIZE) + columns, real, 0.0).to(tl.float32)
    own *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + EPS) * tl.load(
        weight + channels, channels < SIZE, 0.0
    )
    gates = tl.load(projected + row * WIDTH + FIRST_GATE + columns, real, 0.0).to(tl.float32)
    tl.store(x + row * (HEADS * SIZE) + columns, own * activated(gates, "silu"), real)
