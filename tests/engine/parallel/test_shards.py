"""How a model is divided, what is refused, and the memory that a rank is thought to need. No rank is started."""

import json
import random
from dataclasses import replace

import pytest
import torch

from engine import LLM, EngineConfig, InvalidConfig
from engine.bench.gpu.plan import LLAMA_8B, shape
from engine.bench.layouts import LAYOUTS, random_weight
from engine.loader.memory.sizing import GIB, DeviceMemory
from engine.models.layers.shard import Shard
from engine.preflight import resolve_model
from tests.checkpoints import make_checkpoint

H100 = DeviceMemory(total_bytes=80 * GIB, free_bytes=79 * GIB, is_gpu=True)
LLAMA_70B = shape("llama", 80, 8192, 64, 8, 128, 28672, 128256) | {"max_position_embeddings": 131072}


def estimate(folder, config, ranks):
    (folder / "config.json").write_text(json.dumps(config))
    return resolve_model(EngineConfig(model=str(folder), tensor_parallel_size=ranks)).estimate(H100)


def test_the_parts_of_an_axis_cover_it_and_rank_0_has_the_largest():
    chance = random.Random(0)
    for _ in range(2000):
        ranks = chance.randint(1, 16)
        size = chance.randint(ranks, chance.choice([40, 600, 200_000]))
        parts = Shard(0, ranks).split(size).parts
        assert [0, *(part.stop for part in parts)] == [*(part.start for part in parts), size]
        assert all(0 < len(part) <= len(parts[0]) <= 1.07 * size / ranks + 16 for part in parts)
        assert size < 16 * ranks or all(part.start % 16 == 0 for part in parts)


@pytest.mark.parametrize(("heads", "kv", "ranks"), [(64, 8, 4), (64, 8, 16), (8, 1, 2), (9, 3, 2), (9, 3, 9)])
def test_each_rank_has_the_kv_heads_of_its_queries(heads, kv, ranks):
    queries, shared = Shard(0, ranks).split_heads(heads, kv, may_be_odd=True)
    assert [head for part in queries.parts for head in part] == list(range(heads))
    assert [{head * kv // heads for head in part} for part in queries.parts] == list(map(set, shared.parts))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cutting_a_quantized_matrix_changes_no_weight(layout):
    weight, chance = random_weight(layout, 3, 800), random.Random(0)
    whole = (replace(weight, input_order=None) if hasattr(weight, "input_order") else weight).dequantize()
    for _ in range(30):
        start = 16 * chance.randrange(weight.shape[1] // 16)
        chosen = slice(start, chance.randint(start + 1, weight.shape[1]))
        assert torch.equal(weight.columns(chosen).dequantize(), whole[:, chosen])


def test_what_cannot_be_split_is_refused_by_name(tiny, tmp_path):
    reasons = {
        "doesn't divide the model's 4 attention heads and 2 KV heads. These sizes do: 1, 2, 4.": (tiny, {}),
        "makes embeddings or scores": (tiny, {"convert": "embed"}),
        "Transformers backend can't split": (make_checkpoint(tmp_path, "olmo2"), {}),
    }
    for reason, (folder, settings) in reasons.items():
        with pytest.raises(InvalidConfig, match=reason) as refusal:
            LLM(folder, device="cpu", tensor_parallel_size=3, **settings)
        assert refusal.value.param == "tensor_parallel_size" and "tensor_parallel_size" in str(refusal.value)


def test_each_gpu_needs_its_part_of_the_weights_and_of_the_cache(tmp_path):
    whole, half, sixteenth = (estimate(tmp_path, LLAMA_8B, ranks) for ranks in (1, 2, 16))
    assert half.weight_bytes == pytest.approx(whole.weight_bytes / 2, rel=0.005)
    assert whole.cache_bytes == 2 * half.cache_bytes == 8 * sixteenth.cache_bytes  # it has 8 KV heads
    assert estimate(tmp_path, LLAMA_70B, 1).least.total_bytes > H100.free_bytes
    assert estimate(tmp_path, LLAMA_70B, 4).total_bytes < H100.free_bytes


def test_the_number_of_ranks_is_in_the_fingerprint_unless_it_is_one():
    one, two = (EngineConfig(model="m", tensor_parallel_size=ranks).answer_settings() for ranks in (1, 2))
    assert two == one | {"tensor_parallel_size": 2} and "tensor_parallel_size" not in one
