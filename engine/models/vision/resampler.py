"""MiniCPM-V's tower: SigLIP, and then one cross-attention from learned queries.

A tile's facts are the length of the strip that 2.5 pads it to (0 for later versions), and each frame's time in tenths
of a second (-1 for none).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.transfer import upload
from engine.models.layers.loader import Loader
from engine.models.vision.siglip import SiglipTower
from engine.models.vision.tower import Work
from engine.types.messages import Pixels, Tile

HEAD_SIZE = 128
EPS = 1e-6


class ResamplerTower(SiglipTower):
    def __init__(self, config: Mapping[str, Any], width: int, load: Loader) -> None:
        super().__init__(config, width, load)
        layers = config["vision_config"]["num_hidden_layers"] - bool(config.get("drop_vision_last_layer"))
        self.load_siglip({**config["vision_config"], "num_hidden_layers": layers}, load.under("vpm"))
        load = load.under("resampler")
        self._widen = load.linear("kv_proj", width, self.stack.width, bias=False)
        self._queries = load.tensor("query", config["query_num"], width)
        self._norms = {name: load.layer_norm(f"ln_{name}", width, EPS) for name in ("q", "kv", "post")}
        weights, biases = load.read("attn.in_proj_weight", 3 * width, width), load.read("attn.in_proj_bias", 3 * width)
        self._to_query, self._to_key, self._to_value = map(load.pack, weights.chunk(3), biases.chunk(3))
        self._out = load.linear("attn.out_proj", width, width)
        self._project = load.pack(load.read("proj", width, width).T)

    def encode(self, tile: Tile) -> Work[Tensor]:
        (strip, *times), keys, values = tile.facts, [], []
        for frame, time in zip(tile.frames, times, strict=True):
            x = self._norms["kv"](self._widen((yield from self._see(frame, strip))))
            values.append(self._to_value(x))
            self.kernels.add(self._places(frame, time), x)
            keys.append(self._to_key(x))
            yield 2 * len(x) * self._to_key.flops
        queries = self._to_query(self._norms["q"](self._queries))
        self.kernels.attend(queries, torch.cat(keys), torch.cat(values), HEAD_SIZE, 1, out := torch.empty_like(queries))
        return self._project(self._norms["post"](self._out(out)))

    def _see(self, frame: Pixels, strip: int) -> Work[Tensor]:
        patches = self.patches(frame)
        flat = patches.flatten(0, 1).flatten(1)
        rows, columns = (1, strip) if strip else patches.shape[:2]
        padded = functional.pad(flat, (0, 0, 0, rows * columns - len(flat)))  # which 2.5 was trained to attend to
        return (yield from self.run_siglip(padded, _shares(rows), _shares(columns)))[: len(flat)]

    def _places(self, frame: Pixels, time: int) -> Tensor:
        """What is added to the keys: waves of the column, then of the row, plus waves of the time."""
        rows, columns = frame.height // self.patch, frame.width // self.patch
        across, down = self._waves(range(columns), self.width // 2), self._waves(range(rows), self.width // 2)
        places = torch.cat([across.expand(rows, -1, -1), down[:, None].expand(-1, columns, -1)], dim=2).flatten(0, 1)
        return (places + self._waves([time], self.width) if time >= 0 else places).to(self.kernels.dtype)

    def _waves(self, positions: Any, width: int) -> Tensor:
        rates = 1 / 10000 ** (np.arange(width // 2, dtype=np.float32) / np.float32(width / 2))
        angles = np.array(positions, np.float32)[:, None] * rates
        return upload(np.concatenate([np.sin(angles), np.cos(angles)], axis=1), torch.float32, self.kernels.device)


def _shares(side: int) -> Tensor:
    """The step must be rounded to float32 first, or some sides put a patch in another bucket than training did."""
    return torch.arange(0, 1 - 1e-6, float(np.float32(1) / np.float32(side)))
