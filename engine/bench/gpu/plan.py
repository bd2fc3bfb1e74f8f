"""The models and sizes that the GPU benchmark runs. A rehearsal (`--rehearse`) runs it on a CPU at a toy size."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.models.model_config import ModelConfig
from engine.models.spec import read_spec

ITEM_BYTES = 2

Job = tuple[list[int], int]  # a prompt, and the tokens to generate
Result = dict[str, Any]  # one with a false "passed" fails the command


def shape(family: str, layers: int, width: int, heads: int, kv: int, size: int, mlp: int, vocab: int) -> dict[str, Any]:
    """Returns the config.json of a model with these sizes."""
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": size,
        "intermediate_size": mlp,
        "vocab_size": vocab,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": family == "qwen3",
        "dtype": "bfloat16",
    }


LLAMA_8B = shape("llama", 32, 4096, 32, 8, 128, 14336, 128256)
QWEN3_SMALLEST = shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936)
CHECKED = shape("qwen3", 4, 512, 8, 2, 128, 1408, 32001)
TOY = shape("qwen3", 2, 64, 4, 2, 64, 96, 300)


class Costs:
    """The least that a model of this shape must read and compute, with so many bytes to a weight."""

    def __init__(
        self, config: Mapping[str, Any], layer_bytes: float = ITEM_BYTES, head_bytes: float = ITEM_BYTES
    ) -> None:
        model = ModelConfig.of(spec := read_spec(config))
        self.shapes, self.heads, self._layers = model.shapes, spec.layers[0].heads, len(spec.layers)
        self._layer_weights = sum(math.prod(shape) for name, shape in model.shapes.items() if ".layers." in name)
        self._head_weights = model.vocab_size * model.width
        self.step_bytes = self._layer_weights * layer_bytes + self._head_weights * head_bytes
        width, middle, attended = model.width, config["intermediate_size"], self.heads.queries * self.heads.size
        self.layer_matrices = [(self.heads.qkv_width, width), (width, attended), (2 * middle, width), (width, middle)]
        self.token_bytes = self._layers * 2 * self.heads.kv * self.heads.size * ITEM_BYTES

    def prefill_flops(self, tokens: int) -> float:
        """Returns the arithmetic of reading a prompt of this length."""
        attention = self._layers * self.heads.queries * self.heads.size * tokens * (tokens + 1)
        return 2 * (self._layer_weights * tokens + attention + self._head_weights)

    def bytes_moved(self, jobs: list[Job]) -> float:
        """Returns the bytes that decoding these jobs in one batch must read.

        That is the weights once a step, and each context once for each new token.
        """
        contexts = sum(count * (len(prompt) + (count - 1) / 2) for prompt, count in jobs)
        return max(count for _, count in jobs) * self.step_bytes + contexts * self.token_bytes


@dataclass(frozen=True)
class BenchPlan:
    """The device, dtypes and model configs of one run."""

    device: str
    dtypes: tuple[str, ...]  # the 16-bit types to check; the first is also timed
    checked: Mapping[str, Any]
    large: Mapping[str, Any]
    small: Mapping[str, Any]
    shrink: int = 1
    output: Path | None = None  # where the results are written

    def earlier(self, speed: str) -> Result | None:
        """Returns what an earlier part of this run measured under this name, if any did."""
        results = map(json.loads, self.output.read_text().splitlines() if self.output else ())
        return next((result for result in results if result.get("speed") == speed), None)

    def sized(self, full_size: int) -> int:
        """Returns a size as this run uses it, which in a rehearsal is much smaller."""
        return max(full_size // self.shrink, 2)


FULL = BenchPlan("cuda", ("bfloat16", "float16"), CHECKED, LLAMA_8B, QWEN3_SMALLEST)
REHEARSAL = BenchPlan("cpu", ("float16",), TOY, TOY, TOY, shrink=64)


@contextmanager
def folder_with(config: Mapping[str, Any]) -> Iterator[Path]:
    """Yields a temporary folder that holds this config.json."""
    with TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        yield Path(folder)
