"""The transformer that every vision tower (vision encoder) shares, and what a tower must provide.

Towers are generators that pause every few thousand rows, and yield the arithmetic that they have done since the last
pause. So even one huge picture never holds up a step for long.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.kernels.interface import Kernels
from engine.kernels.transfer import upload
from engine.models.layers.loader import Loader
from engine.types.messages import Pixels, Tile

T = TypeVar("T")
Work = Generator[int, None, T]
Windows = Sequence[tuple[int, int]]  # runs of equal windows that together cover the rows: how many, and how long

ROWS_AT_ONCE = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class LayerLayout:
    """How a family stores a tower's layer: its modules' names, as `Loader` takes them, its norms and its biases."""

    norms: tuple[str, str]
    qkv: str
    attention_out: str
    mlp: str
    rms: bool = False  # the norms are RMS norms, not layer norms
    qkv_bias: bool = True
    bias: bool = True  # of the other projections


class TowerLayer:
    """One layer of a tower: attention, an MLP that is `middle` wide, and a norm before each."""

    def __init__(self, load: Loader, layout: LayerLayout, width: int, middle: int, eps: float, activation: str) -> None:
        norm = load.rms_norm if layout.rms else load.layer_norm
        self.attention_norm, self.mlp_norm = (norm(module, width, eps) for module in layout.norms)
        self.qkv = load.fused(layout.qkv, [width] * 3, width, bias=layout.qkv_bias)
        self.attention_out = load.linear(layout.attention_out, width, width, bias=layout.bias)
        self.mlp = load.mlp(layout.mlp, (width, middle, width), activation, bias=layout.bias)


@dataclass(frozen=True)
class Stack:
    """A tower's transformer layers."""

    blocks: Sequence[TowerLayer]
    width: int
    head_size: int

    def run(
        self, x: Tensor, layers: slice = slice(None), rotations: Tensor | None = None, windows: Windows = ()
    ) -> Work[None]:
        """Runs these layers on `x` in place. A row sees every row of its window, and without windows every row."""
        qkv, attended = x.new_empty(len(x), 3 * self.width), torch.empty_like(x)
        queries, keys, values = qkv.chunk(3, dim=1)
        for block in self.blocks[layers]:
            kernels = block.qkv.kernels
            for rows in row_chunks(x):
                block.qkv(block.attention_norm(x[rows]), out=qkv[rows])
                if rotations is not None:
                    kernels.rotate(qkv[rows, : 2 * self.width], rotations[rows])
                yield len(x[rows]) * block.qkv.flops
            for rows, seen, groups in _attention_pieces(x, windows or [(1, len(x))]):
                kernels.dense_attention(queries[rows], keys[seen], values[seen], self.head_size, groups, attended[rows])
                yield 4 * self.width * len(x[rows]) * len(x[seen]) // groups
            for rows in row_chunks(x):
                kernels.add(block.mlp(block.mlp_norm(x[rows], block.attention_out(attended[rows]))), x[rows])
                yield len(x[rows]) * (block.attention_out.flops + block.mlp.flops)


class Tower(ABC):
    """A vision encoder, which turns a tile's pixels into features for the decoder."""

    adds = False  # whether features are added to their placeholders' embeddings
    levels = 1  # features for each token: its embedding, then one for each early layer of the decoder that takes one
    frames_per_patch = 1
    values_per_channel = 14  # of a patch: its residual, queries, keys, values, packed copies, pixels and positions
    patch: int  # a side, in pixels
    stack: Stack

    def __init__(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        self.width = width  # the decoder's
        self.kernels: Kernels = load.source.kernels
        self.build(config, width, load)

    @abstractmethod
    def build(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        """Loads the family's modules, and sets `patch` and `stack`. `width` is the decoder's."""

    @abstractmethod
    def encode(self, tile: Tile) -> Work[Tensor]:
        """Returns a tile's features, as [features, levels * width]."""

    def new_features(self, count: int) -> Tensor:
        """Allocates room for features on the host, in memory that the device can copy to and from without waiting."""
        pinned = self.kernels.device.type == "cuda"
        return torch.empty(count, self.levels, self.width, dtype=self.kernels.dtype, pin_memory=pinned)

    def patches(self, pixels: Pixels) -> Tensor:
        """Returns an image's normalised patches, as [rows, columns, 3, patch, patch].

        Pixels past the last whole patch are dropped.
        """
        device, rows, columns = self.kernels.device, pixels.height // self.patch, pixels.width // self.patch
        values = np.frombuffer(pixels.data, pixels.dtype).reshape(pixels.height, pixels.width, 3)
        cut = values[: rows * self.patch, : columns * self.patch].reshape(rows, self.patch, columns, self.patch, 3)
        grid = upload(cut.transpose(0, 2, 4, 1, 3).copy(), getattr(torch, pixels.dtype), device).float()
        mean, spread = upload([pixels.mean, pixels.spread], torch.float32, device)[:, :, None, None]
        return grid.sub_(mean).div_(spread).to(self.kernels.dtype)

    def pick(self, table: Tensor, rows: Any) -> Tensor:
        """Returns the rows of a table at indices that are on the host."""
        return table.index_select(0, upload(rows, torch.int64, table.device))


def row_chunks(x: Tensor, start: int = 0, count: int | None = None, unit: int = 1) -> Iterator[slice]:
    """Yields even slices of `count` units of rows, each as large as the device takes at once."""
    count = len(x) // unit if count is None else count
    parts = -(-count // max(ROWS_AT_ONCE[x.device.type] // unit, 1))
    for part in range(parts):
        yield slice(start + count * part // parts * unit, start + count * (part + 1) // parts * unit)


def map_chunks(x: Tensor, function: Callable[[Tensor], Tensor], row_flops: int) -> Work[Tensor]:
    """Applies a function to `x` a chunk of rows at a time, pausing after each, and returns the joined results."""
    results = []
    for rows in row_chunks(x):
        results.append(function(x[rows]))
        yield len(x[rows]) * row_flops
    return torch.cat(results)


def squares(grid: Tensor, side: int = 2) -> Tensor:
    """Groups [rows, columns, width] into squares, as [squares, side * side, width]."""
    return grid.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).reshape(-1, side**2, grid.shape[2])


def mean_of(groups: Tensor) -> Tensor:
    """Returns the mean over the middle axis, summed in an order that no number of threads changes."""
    return (sum(groups.float().unbind(1), torch.zeros_like(groups[:, 0])) / groups.shape[1]).to(groups.dtype)


def _attention_pieces(x: Tensor, windows: Windows) -> Iterator[tuple[slice, slice, int]]:
    """Yields attention's work in pieces: the queries' rows, the keys' rows, and how many windows those are."""
    start = 0
    for count, length in windows:
        for seen in row_chunks(x, start, count, unit=length):
            if (groups := (seen.stop - seen.start) // length) > 1:
                yield seen, seen, groups
            else:
                yield from ((rows, seen, 1) for rows in row_chunks(x, seen.start, length))
        start += count * length
