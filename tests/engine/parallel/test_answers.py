"""A split model's answers, against transformers and against one rank. Each engine starts real processes."""

import pytest

from engine import LLM, LoRARequest, SamplingParams
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.engine.driving import LOOPS, answers, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.families import EXPERTS, FAMILIES
from tests.engine.models.memory import held_bytes
from tests.engine.models.test_against_transformers import VARIANTS
from tests.engine.vision import test_against_originals as originals
from tests.media import picture
from tests.quantized import NAMES, apply_fixture, make_base, quantize
from tests.vision import FIXTURES, IN_TRANSFORMERS, WITH_QWEN3S_TOWER, Oracle, make_vision_checkpoint

SCORED = SamplingParams(seed=1, max_tokens=6, logprobs=20, ignore_eos=True)
PROMPTS = random_prompts([1, 33, 70])
MODELS = FAMILIES | {name: one for name, one in VARIANTS.items() if name.startswith(("llama with", "llama in"))}
WIDE = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 1}


def cases(names, *core):
    return [name if name in core else pytest.param(name, marks=pytest.mark.long) for name in names]


def split(folder, ranks=2, **settings):
    return LLM(folder, device="cpu", tensor_parallel_size=ranks, **{"max_num_batched_tokens": 50} | settings)


def prompt_scores(llm):
    """Returns logprobs that depend on no sampled token."""
    results = generate(llm, random_prompts([45], 250), SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [one.logprob for scores in results[0].prompt_logprobs[1:] for one in scores.values()]


def assert_as_one_rank(folder, ranks=2, **settings):
    """The reference kernels keep activations as floats, which ours round for each product with integers."""
    for kernels, within in (("reference", 1e-4), ("auto", 2e-2)):
        whole, parts = (prompt_scores(split(folder, count, kernels=kernels, **settings)) for count in (1, ranks))
        assert parts == pytest.approx(whole, abs=within)


@pytest.mark.parametrize("name", cases(MODELS, "qwen3.5-moe"))
def test_a_family_matches_transformers_and_with_an_adapter_peft(tmp_path, name):
    family, config = MODELS[name]
    llm = split(base := make_checkpoint(tmp_path / "base", family, **config), **LOOPS["as on a GPU"])
    results, model = generate(llm, PROMPTS, SCORED), load_reference(base)
    assert worst_logprob_error(model, results) < 1e-4
    linear = [name for name, one in model.named_modules() if type(one).__name__ == "Linear" and name != "lm_head"]
    reference, lora = make_adapter(model, tmp_path / "a", target_modules=linear), LoRARequest("a", 1, tmp_path / "a")
    *adapted, beside = llm.generate([*PROMPTS, PROMPTS[1]], SCORED, lora_request=[lora] * 3 + [None], use_tqdm=False)
    assert worst_logprob_error(reference, adapted) < 2e-4
    assert answers([beside]) == answers(results[1:2])


@pytest.mark.long
@pytest.mark.parametrize("name", ["phi3", "qwen3.5-moe", "gpt-oss"])
def test_four_ranks_repeat_two_kv_heads_and_answer_the_same_alone_and_in_a_crowd(tmp_path, name):
    family, config = FAMILIES[name]
    llm = split(make_checkpoint(tmp_path, family, **config), 4, enable_prefix_caching=False)
    results = generate(llm, PROMPTS, SCORED)
    assert worst_logprob_error(load_reference(tmp_path), results) < 1e-4
    assert answers(results) == answers(generate(llm, [prompt], SCORED)[0] for prompt in PROMPTS)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 3])
def test_smollm2_matches_transformers_and_a_rank_holds_its_part(smollm2_folder, ranks):
    llm, story = split(smollm2_folder, ranks), "The keeper of the lighthouse counted 1,204 ships that winter. "
    results = generate(llm, ["Hello", story * 8], SCORED)
    assert worst_logprob_error(load_reference(smollm2_folder), results) < 1e-3
    size = (smollm2_folder / "model.safetensors").stat().st_size
    assert held_bytes(llm) / size == pytest.approx(1 / ranks, rel=0.1)


@pytest.mark.parametrize("name", cases([*IN_TRANSFORMERS, *WITH_QWEN3S_TOWER, *originals.FORMS], "qwen3_vl"))
def test_pictures_match_transformers(tmp_path, name):
    family, options = originals.FORMS.get(name, (name, {}))
    llm, content = split(make_vision_checkpoint(tmp_path, family, **options)), ["One", picture(330, 250), "What?"]
    oracle = Oracle(tmp_path)
    assert oracle.worst_error(oracle.inputs(content), originals.ask(llm, content)) < 2e-4


@pytest.mark.parametrize("name", cases(NAMES))
def test_a_quantized_format_answers_as_on_one_rank(tmp_path, name):
    apply_fixture(make_base(tmp_path / "base"), name, tmp_path / name)
    assert_as_one_rank(tmp_path / name)


@pytest.mark.parametrize("method", cases(["gptq", "fp8"], "gptq"))
def test_quantized_attention_and_experts_match_transformers_even_with_act_order(tmp_path, method):
    plain = make_checkpoint(tmp_path / "plain", "qwen3_moe", **EXPERTS, mlp_only_layers=[0])
    quantize(plain, tmp_path / method, method)
    assert worst_logprob_error(load_reference(plain), generate(split(tmp_path / method), PROMPTS, SCORED)) < 2e-2


@pytest.mark.long
@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "gpt-oss"])
def test_a_gguf_file_answers_as_on_one_rank(family):
    assert_as_one_rank(min((FIXTURES / "gguf" / family).glob("*.gguf")))


@pytest.mark.long
@pytest.mark.parametrize("rounding", ["int8", "int4"])
def test_weights_are_rounded_as_on_one_rank(tmp_path, rounding):
    assert_as_one_rank(make_checkpoint(tmp_path, intermediate_size=720, **WIDE), quantization=rounding)


@pytest.mark.parametrize("drafts", cases(["ngram", "model"], "ngram"))
def test_draft_tokens_and_a_prompts_logprobs(tiny, llm, drafts):
    config = {"num_speculative_tokens": 3, **({"method": "ngram"} if drafts == "ngram" else {"model": str(tiny)})}
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, allowed_token_ids=[5, 6, 7])
    speculating, prompts = split(tiny, speculative_config=config), [[5, 6, 7, 7, 6] * 4]
    ours, theirs = (generate(one, prompts, params)[0].outputs[0] for one in (speculating, llm))
    assert ours.token_ids == theirs.token_ids
    assert drafts == "model" or speculating.engine.speculator.accepted  # a draft model is used only if it is faster
    assert prompt_scores(speculating) == pytest.approx(prompt_scores(llm), abs=1e-4)
