"""A sliding layer's cache is sized by its window, and what is allocated is what was estimated."""

import pytest

from engine import LLM, EngineConfig, LoadError, SamplingParams
from engine.bench.gpu.plan import folder_with, shape
from engine.kernels.interface import BLOCK_SIZE
from engine.loader.estimate import ResolvedModel
from engine.loader.memory.sizing import GIB, DeviceMemory
from tests.checkpoints import make_checkpoint
from tests.engine.driving import generate, random_prompts
from tests.engine.loader.test_sizing import H100, L4, checked
from tests.engine.models.families import FAMILIES, FULL, SLIDING

LONG = {"max_position_embeddings": 131072, "sliding_window": 1024}
GEMMA_3_27B = shape("gemma3_text", 62, 5376, 32, 16, 128, 21504, 262208) | LONG
GEMMA_4 = shape("gemma4_text", 30, 2816, 16, 8, 256, 2112, 262144) | LONG
GEMMA_4 |= {"layer_types": ([SLIDING] * 5 + [FULL]) * 5, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
RAM = DeviceMemory(total_bytes=256 * GIB, free_bytes=256 * GIB)


def allocated_bytes(llm):
    """The KV cache's and the states', each allocation counted once."""
    sizes = {"keys": {}, "matrices": {}, "recent": {}}
    for layer in llm.engine._model.runner._cache:
        for name in sizes.keys() & vars(layer).keys():
            storage = getattr(layer, name).untyped_storage()
            sizes[name][storage.data_ptr()] = storage.nbytes()
    return sum(sizes["keys"].values()), sum((sizes["matrices"] | sizes["recent"]).values())


@pytest.mark.parametrize(("memory", "settings"), [(H100, {}), (RAM, {"kv_cache_dtype": "float16"})])
def test_gemma_3_27b_keeps_a_whole_context_in_under_12_gib(memory, settings):
    found = checked(GEMMA_3_27B, memory, **settings)
    assert found.context == 131072 and 10 * GIB < found.cache_bytes < 12 * GIB


@pytest.mark.parametrize(("config", "tokens"), [(GEMMA_3_27B, 20_000), (GEMMA_4, 6000)])
def test_the_least_cache_has_room_for_many_short_sequences(config, tokens):
    with folder_with(config) as folder:
        model = ResolvedModel.of(EngineConfig(model=str(folder), load_format="dummy"))
        needs = model.estimate(L4)
    (size,) = needs.divide_cache(needs.cache_bytes)
    assert model.model_config.cache.tokens(size) > tokens


@pytest.mark.parametrize("name", ["phi3", "gemma3", "gemma4", "qwen3.5"])
def test_the_cache_and_the_states_take_what_was_estimated_and_hold_a_whole_context(tmp_path, name):
    folder = make_checkpoint(tmp_path, FAMILIES[name][0], **FAMILIES[name][1], max_position_embeddings=2048)
    settings = {"max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    needs = ResolvedModel.of(EngineConfig(model=str(folder), **settings)).estimate(RAM)
    llm = LLM(folder, memory_bytes=needs.total_bytes, **settings)
    estimated = needs.cache_bytes, needs.state_slots * needs.state_bytes
    assert sum(estimated) - needs.block_bytes < sum(allocated_bytes(llm)) <= sum(estimated)
    assert name == "qwen3.5" or needs.cache_bytes < 0.7 * 2048 // BLOCK_SIZE * needs.block_bytes
    (result,) = generate(llm, random_prompts([2040]), SamplingParams(max_tokens=8, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 8
    more = LLM(folder, memory_bytes=needs.total_bytes + 2**22, **settings)
    assert 2**22 - needs.block_bytes < sum(allocated_bytes(more)) - sum(estimated) <= 2**22


def test_a_cache_that_is_too_small_for_a_window_is_refused_with_a_context_that_fits(tmp_path):
    folder, settings = make_checkpoint(tmp_path, "mistral", sliding_window=200), {"kv_cache_memory_bytes": 150_000}
    with pytest.raises(LoadError, match="Set max_model_len to") as refusal:
        LLM(folder, max_model_len=512, **settings)
    advised = int(str(refusal.value).partition("Set max_model_len to ")[2].split()[0])
    assert LLM(folder, max_model_len=advised, **settings).engine.info.kv_cache_tokens == advised
