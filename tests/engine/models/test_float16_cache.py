import pytest
from safetensors.torch import load_file, save_file

from engine import LLM, SamplingParams
from engine.types.messages import EngineRequest, Prompt
from tests.checkpoints import make_checkpoint
from tests.engine.driving import answers, drain, generate, load_reference, random_prompts, worst_logprob_error

PARAMS = SamplingParams(seed=1, max_tokens=30, logprobs=5, ignore_eos=True)


@pytest.mark.parametrize(("family", "route"), [("qwen3", "own"), ("olmo", "general")])
def test_it_is_close_to_transformers_and_holds_twice_the_tokens(tmp_path, family, route):
    folder, size = make_checkpoint(tmp_path, family), {"kv_cache_memory_bytes": 9 * 2**20}
    wide, narrow = (LLM(folder, kv_cache_dtype=dtype, **size) for dtype in ("auto", "float16"))
    assert narrow.engine.info.route == route
    assert narrow.engine.info.kv_cache_tokens == 2 * wide.engine.info.kv_cache_tokens
    assert 5e-5 < worst_logprob_error(load_reference(folder), generate(narrow, random_prompts([1, 70]), PARAMS)) < 2e-2


def test_it_gives_the_same_answer_alone_and_in_a_crowd_with_a_shared_prefix(tiny):
    (prefix,) = random_prompts([270], seed=2)
    prompts = [prefix + own for own in random_prompts([1, 5, 40])]
    alone = LLM(tiny, kv_cache_dtype="float16", enable_prefix_caching=False, max_num_seqs=1)
    crowded = LLM(tiny, kv_cache_dtype="float16", max_num_batched_tokens=37)
    assert answers(generate(crowded, prompts, PARAMS)) == answers(generate(alone, prompts, PARAMS))


@pytest.mark.parametrize("matrix", ["k_proj", "v_proj"])
def test_what_float16_cannot_hold_ends_in_an_error(tmp_path, matrix):
    tensors = load_file(file := make_checkpoint(tmp_path) / "model.safetensors")
    save_file({name: tensor * (1e5 if matrix in name else 1) for name, tensor in tensors.items()}, file)
    for dtype, ending in (("auto", "length"), ("float16", "error")):
        engine = LLM(tmp_path, kv_cache_dtype=dtype).engine
        engine.add(EngineRequest("", Prompt(tuple(random_prompts([20])[0])), PARAMS))
        assert drain(engine)[-1].finish_reason == ending
