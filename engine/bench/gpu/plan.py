"""What is run, and at what size. A rehearsal runs the same code on a CPU at a toy size."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Result = dict[str, Any]  # one with a false "passed" fails the command


def shape(family: str, layers: int, width: int, heads: int, kv: int, size: int, mlp: int, vocab: int) -> dict[str, Any]:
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
TOY = shape("qwen3", 2, 64, 4, 2, 64, 96, 300)


@dataclass(frozen=True)
class BenchPlan:
    device: str
    dtypes: tuple[str, ...]  # the 16-bit types to check; the first is also timed
    checked: Mapping[str, Any]
    large: Mapping[str, Any]
    small: Mapping[str, Any]
    shrink: int = 1

    def sized(self, full_size: int) -> int:
        return max(full_size // self.shrink, 2)


FULL = BenchPlan(
    "cuda", ("bfloat16", "float16"), shape("qwen3", 4, 512, 8, 2, 128, 1408, 32001), LLAMA_8B, QWEN3_SMALLEST
)
REHEARSAL = BenchPlan("cpu", ("float16",), TOY, TOY, TOY, shrink=64)


@contextmanager
def folder_with(config: Mapping[str, Any]) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        yield Path(folder)
