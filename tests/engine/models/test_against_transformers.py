import pytest

from engine import LLM, SamplingParams
from tests.checkpoints import make_checkpoint
from tests.engine.driving import generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.families import FAMILIES

SCORED = SamplingParams(seed=1, max_tokens=12, logprobs=20, ignore_eos=True)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


TRAINED = {"original_max_position_embeddings": 128}
FACTORS = [1 + i / 2 for i in range(8)]
VARIANTS = {
    "llama": ("llama", {}),
    "llama with biases, a tied head and shards": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "shard_size": "60KB"},
    ),
    "llama in float16 with odd sizes": (
        "llama",
        {"dtype": "float16", "hidden_size": 60, "intermediate_size": 75, "head_dim": 10, "num_key_value_heads": 1},
    ),
    "mistral with a window": ("mistral", {"sliding_window": 40, "dtype": "bfloat16"}),
    "mistral without one": ("mistral", {"sliding_window": None, "rms_norm_eps": 0.01}),
    "qwen2": ("qwen2", {"sliding_window": 8}),
    "qwen2 with a window in one layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 48, "tie_word_embeddings": True, "dtype": "bfloat16"}),
    "qwen3 with biases": ("qwen3", {"attention_bias": True}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=4.0)),
    "llama3 rope": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "yarn": ("qwen2", rope("yarn", factor=4.0, **TRAINED)),
    "yarn with every option": (
        "qwen3",
        rope("yarn", factor=4.0, beta_fast=8, beta_slow=2, mscale=2.0, mscale_all_dim=1.0, truncate=False, **TRAINED),
    ),
    "longrope": ("llama", rope("longrope", short_factor=FACTORS, long_factor=FACTORS, **TRAINED)),
    **FAMILIES,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_on_a_tiny_checkpoint_across_blocks_and_chunks(tmp_path, variant):
    family, config = VARIANTS[variant]
    reference = load_reference(make_checkpoint(tmp_path, family, **config))
    for kernels in ("auto", "reference"):
        llm = LLM(tmp_path, device="cpu", kernels=kernels, max_num_batched_tokens=50)
        results = generate(llm, random_prompts([1, 31, 32, 33, 130, 300]), SCORED)
        assert worst_logprob_error(reference, results) < 1e-4


def test_logprobs_match_on_smollm2_across_blocks_and_chunks(smollm2_folder):
    story = "The keeper of the lighthouse counted 1,204 ships that winter, and wrote each name in a green ledger. "
    prompts = ["Hello", story, story * 3 + "Then", "def mean(values):\n" + story * 24]
    results = generate(LLM(smollm2_folder, device="cpu"), prompts, SCORED)
    assert len(results[-1].prompt_token_ids) > 512
    assert worst_logprob_error(load_reference(smollm2_folder), results) < 1e-3
