"""Full-size models build without weights. Each count of parameters is that of transformers' model of the config."""

import pytest

from engine.bench.gpu.plan import folder_with
from engine.checkpoints.weights import count_values
from engine.models.model_config import ModelConfig
from engine.models.spec import read_spec
from tests.engine.models.memory import estimated_bytes

KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


def config(family, *sizes, **others):
    return {"model_type": family, "dtype": "bfloat16", **dict(zip(KEYS, sizes, strict=True)), **others}


def experts(count, top_k, **others):
    return {"num_experts": count, "num_experts_per_tok": top_k, **others}


MODELS = {
    "Gemma-3-27B": (config("gemma3_text", 62, 5376, 32, 16, 128, 262208, intermediate_size=21504), 27_009_346_304),
    "Gemma-4-26B-A4B": (
        config("gemma4_text", 30, 2816, 16, 8, 256, 262144, intermediate_size=2112, hidden_size_per_layer_input=0)
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        25_233_141_790,  # with each layer's scalar, which transformers keeps as a buffer
    ),
    "Phi-4": (config("phi3", 40, 5120, 40, 10, 128, 100352, intermediate_size=17920), 14_659_507_200),
    "Qwen3.5-27B": (
        config("qwen3_5_text", 64, 5120, 24, 4, 256, 248320, intermediate_size=17408, linear_num_value_heads=48),
        26_895_998_464,
    ),
    "Qwen3.5-35B-A3B": (config("qwen3_5_moe_text", 40, 2048, 16, 2, 256, 248320, **experts(256, 8)), 34_660_610_688),
    "Qwen3-30B-A3B": (config("qwen3_moe", 48, 2048, 32, 4, 128, 151936, **experts(128, 8)), 30_532_122_624),
    "Mixtral-8x7B": (
        config("mixtral", 32, 4096, 32, 8, 128, 32000, **experts(8, 2, intermediate_size=14336)),
        46_702_792_704,
    ),
    "gpt-oss-20b": (
        config("gpt_oss", 24, 2880, 64, 8, 64, 201088, **experts(32, 4, intermediate_size=2880)),
        20_914_757_184,
    ),
}


def estimate(given, **settings):
    with folder_with(given) as folder:
        return estimated_bytes(folder, load_format="dummy", **settings)


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_is_counted(name):
    given, parameters = MODELS[name]
    assert count_values(ModelConfig.of(read_spec(given)).shapes) == parameters
    assert estimate(given) == 2 * parameters


@pytest.mark.parametrize(("name", "active"), [("Qwen3-30B-A3B", 3.35e9), ("Mixtral-8x7B", 12.9e9), ("Phi-4", 14.7e9)])
def test_a_tokens_arithmetic_counts_only_the_chosen_experts(name, active):
    """A tower may compute as much in a step as the decoder does, while streams wait."""
    assert ModelConfig.of(read_spec(MODELS[name][0])).token_flops == pytest.approx(2 * active, rel=0.01)


def test_gpt_oss_is_sized_from_its_published_config_which_names_no_dtype():
    given, parameters = MODELS["gpt-oss-20b"]
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    given = given | {"dtype": None, "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
    packed = 24 * 32 * 3 * 2880**2  # at 4 bits, with 16 for each 32
    assert estimate(given, quantization="mxfp4") == packed * 4.5 / 8 + 2 * (parameters - packed)


@pytest.mark.parametrize(
    "left_out",
    [
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn", "model.layers.0."]},
        {"quant_method": "awq", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.0"]},
        {"quant_method": "gptq", "sym": False, "dynamic": {"-:.*attn": {}, r"-:model.layers.0\.block_sparse_moe": {}}},
    ],
)
def test_what_a_config_leaves_unquantized_is_counted_so_and_routers_too(left_out):
    given, parameters = MODELS["Mixtral-8x7B"]
    packed = 31 * 8 * 3 * 4096 * 14336  # at 4 bits, with 5 bytes for each 128
    found = estimate(given | {"quantization_config": {"bits": 4, "group_size": 128, **left_out}})
    assert found == packed * (1 / 2 + 5 / 128) + 2 * (parameters - packed)
