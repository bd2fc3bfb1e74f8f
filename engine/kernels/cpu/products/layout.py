"""How a matrix lies in its panels, as `packing.py` writes it and the compiled products read it.

A panel holds the weights of PANEL outputs. A dense one has a row for each input. A quantized one is a run of blocks,
each a header and then its slices. The header has a row of scales, and any rows of offsets, of multipliers and of offset
multipliers. A slice has the codes of SLICE inputs.
"""

from typing import NamedTuple

from engine.kernels.cpu.vectors import compiled, words

SLICE = 16  # inputs whose codes are unpacked together
CHUNK = 256  # inputs that are multiplied at a time. A block divides it.
SLICES = CHUNK // SLICE

FLOAT32, BFLOAT16, FLOAT16, FP8, GROUPED = range(5)


class Layout(NamedTuple):
    """A packed matrix. Sizes and places are in 32-bit words, and the place of what is missing is 0."""

    encoding: int
    panel_words: int
    chunk_words: int
    block_slices: int = 0
    header_words: int = 0
    scale_encoding: int = 0
    bits: int = 0
    zero: int = 0
    group_slices: int = 0
    offsets: int = 0  # its place in the header, as are the next two
    multipliers: int = 0
    offset_multipliers: int = 0
    largest: int = 0  # no value times its multiplier is larger in size
    table: int = 0  # the address of 16 bytes, which are the codes' values plus `zero`
    input_order: int = 0  # an address


@compiled
def layout_at(address: int) -> Layout:
    """Reads a `Layout` that is stored as 64-bit words."""
    w = words(address)
    return Layout(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13], w[14])
