"""The operations between the matrix products. The grid's first axis is the row, and arithmetic is in float32."""

import triton
import triton.language as tl

from engine.kernels.gpu.attention.fp8 import encoded


@triton.jit
def add_norm(
    addend: tl.tensor,  # or None
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None, for an RMS norm
    out: tl.tensor,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    places, real = tl.program_id(0).to(tl.int64) * STRIDE + columns, columns < WIDTH
    x = tl.load(residual + places, real, 0.0)
    if addend is not None:
        x = (x.to(tl.float32) + tl.load(addend + places, real, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + places, x, real)
    wide = x.to(tl.float32)
    if bias is not None:
        wide = tl.where(real, wide - tl.sum(wide, 0) / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + EPS)
    normal = wide * factor * tl.load(weight + columns, real, 0.0).to(tl.float32)
    if bias is not None:
        normal += tl.load(bias + columns, real, 0.0).to(tl.float32)
    tl.store(out + places, normal, real)


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Returns SiLU or a kind of GELU, of float32 values."""
    if KIND == "silu":
        share = tl.sigmoid(x)
    elif KIND == "exact":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "tanh":
        share = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    else:
        share = tl.sigmoid(1.702 * x)
    return x * share


@triton.jit
def activate(x: tl.tensor, stride: int, KIND: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, real = x + tl.program_id(0).to(tl.int64) * stride + columns, columns < WIDTH
    tl.store(places, activated(tl.load(places, real, 0.0).to(tl.float32), KIND), real)


@triton.jit
def gated(gate_up: tl.tensor, out: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates, real = gate_up + row * (2 * WIDTH) + columns, columns < WIDTH
    gate, up = tl.load(gates, real, 0.0).to(tl.float32), tl.load(gates + WIDTH, real, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activated(gate, KIND) * up, real)


@triton.jit
def scale(x: tl.tensor, FACTOR: tl.constexpr, CAP: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    """Multiplies by a factor. With a cap, the result is that times the product's tanh."""
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, real = x + tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    scaled = tl.load(places, real, 0.0).to(tl.float32) * FACTOR
    if CAP is not None:  # tanh(x) is 2 sigmoid(2x) - 1
        scaled = (2 * tl.sigmoid(2 * scaled) - 1) * CAP
    tl.store(places, scaled, real)


@triton.jit
def multiply(
    x: tl.tensor,
    factors: tl.tensor,
    stride: int,  # of the factors' rows
    ONE_COLUMN: tl.constexpr,
    SIGMOID: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, real, own = x + row * WIDTH + columns, columns < WIDTH, factors + row * stride
    factor = (tl.load(own) if ONE_COLUMN else tl.load(own + columns, real, 0.0)).to(tl.float32)
    if SIGMOID:
        factor = tl.sigmoid(factor)
    tl.store(places, tl.load(places, real, 0.0).to(tl.float32) * factor, real)


@triton.jit
def rope_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,  # both or neither is None
    key_norm: tl.tensor,
    value_norm: tl.tensor,  # or None, as it is without those
    slots: tl.tensor,  # or None, to store nothing
    keys: tl.tensor,
    values: tl.tensor,
    key_factor: float,  # the inverse of an FP8 cache's scale
    value_factor: float,
    FP8: tl.constexpr,  # its format, or None
    EPS: tl.constexpr,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
) -> None:
    """Normalises and rotates queries and keys, and writes keys and values to the cache.

    A program takes some of a row's heads, be they queries, keys or values, each as its two halves.
    """
    HALF: tl.constexpr = SIZE // 2
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pairs = tl.arange(0, TILE_PAIRS)[None, :]
    real_pairs = pairs < HALF
    real = (heads < QUERIES + 2 * KV) & real_pairs
    is_query, is_value = heads < QUERIES, heads >= QUERIES + KV
    own = qkv + (row * (QUERIES + 2 * KV) + heads) * SIZE + pairs
    given_low, given_high = tl.load(own, real, 0.0), tl.load(own + HALF, real, 0.0)

    low, high = given_low.to(tl.float32), given_high.to(tl.float32)
    if query_norm is not None:
        factors = tl.rsqrt(tl.sum(low * low + high * high, 1) / SIZE + EPS)[:, None]
        if value_norm is not None:
            given_low = low * factors * _weights(value_norm + pairs, real_pairs)
            given_high = high * factors * _weights(value_norm + HALF + pairs, real_pairs)
        low *= factors * _norm_weights(query_norm + pairs, key_norm + pairs, is_query, real_pairs)
        high *= factors * _norm_weights(query_norm + HALF + pairs, key_norm + HALF + pairs, is_query, real_pairs)
    angles = rotations + row * SIZE + pairs
    cos, sin = tl.load(angles, real_pairs, 0.0), tl.load(angles + HALF, real_pairs, 0.0)
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin

    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
        stored = real & (slot >= 0)
        places = ((slot // BLOCK_SIZE * KV + heads - QUERIES) * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE + pairs
        is_key = (heads >= QUERIES) & (heads < QUERIES + KV)
        cached_low = tl.where(is_value, given_low, turned_low).to(qkv.dtype.element_ty)
        cached_high = tl.where(is_value, given_high, turned_high).to(qkv.dtype.element_ty)
        if FP8 is not None:
            factor = tl.where(is_value, value_factor, key_factor)
            cached_low = encoded(cached_low.to(tl.float32) * factor, FP8)
            cached_high = encoded(cached_high.to(tl.float32) * factor, FP8)
        _store_halves(keys + places, cached_low, cached_high, stored & is_key, HALF)
        _store_halves(values + places - KV * BLOCK_SIZE * SIZE, cached_low, cached_high, stored & is_value, HALF)
    tl.debug_barrier()  # several threads may hold a copy of one element, and all must have read it
    _store_halves(own, turned_low, turned_high, real & is_query, HALF)


@triton.jit
def _norm_weights(for_queries: tl.tensor, for_keys: tl.tensor, is_query: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(is_query, _weights(for_queries, real), _weights(for_keys, real))


@triton.jit
def _weights(places: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(places, real, 0.0).to(tl.float32)


@triton.jit
def _store_halves(places: tl.tensor, low: tl.tensor, high: tl.tensor, real: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(places, low, real)
    tl.store(places + HALF, high, real)
