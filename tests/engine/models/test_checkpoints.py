import codecs
import json
import shutil

import pytest
import torch

from engine import LLM, InvalidConfig, LoadError, SamplingParams, UnsupportedModel
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import answers, generate, load_reference, random_prompts, worst_logprob_error
from tests.quantized import edit_tensors

SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
PROMPTS = random_prompts([70])
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "a model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]}, "mpnet"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_act": "unheard of"}, "unheard of"),
        ({"model_type": "t5", "architectures": None}, "encoder-decoder"),
        ({"model_type": "next_months"}, "next_months"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 100}, "mlp.down_proj.weight has the shape"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
    ],
)
def test_a_config_that_we_would_serve_wrongly_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UnsupportedModel, match=named):
        LLM(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {UP: None},
        {"lm_head.weight": None},
        {"model.layers.0.self_attn.q_proj.bias": torch.zeros(64)},
        {UP: torch.zeros(112, 64, dtype=torch.int8)},
    ],
    ids=["missing", "missing head", "unexplained", "quantized"],
)
def test_a_tensor_that_does_not_fit_is_named(folder, changes):
    edit_tensors(folder, changes)
    with pytest.raises(UnsupportedModel, match=next(iter(changes))):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-40])])
def test_a_missing_or_cut_file_is_named(folder, name, damage):
    damage(folder / name)
    with pytest.raises(LoadError, match=name):
        LLM(folder)


def test_harmless_extras_and_files_saved_on_windows_change_nothing(llm, folder):
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    (folder / "consolidated.safetensors").write_bytes(b"another layout")
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert answers(generate(LLM(folder, device="cpu"), PROMPTS, SCORED)) == answers(generate(llm, PROMPTS, SCORED))


def test_a_head_trained_apart_is_used_though_the_config_says_tied(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert worst_logprob_error(load_reference(folder), generate(LLM(folder, device="cpu"), PROMPTS, SCORED)) < 1e-4


def test_a_config_in_the_older_spelling_means_the_same(tmp_path):
    make_checkpoint(tmp_path, "qwen2")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}}
    config |= {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert worst_logprob_error(load_reference(tmp_path), generate(LLM(tmp_path, device="cpu"), PROMPTS, SCORED)) < 1e-4


def test_only_an_explicit_dtype_narrows_the_weights(tmp_path):
    reference = load_reference(make_checkpoint(tmp_path))
    narrowed = generate(LLM(tmp_path, device="cpu", dtype=torch.bfloat16), PROMPTS, SCORED)
    assert worst_logprob_error(reference, narrowed) > 1e-4
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert worst_logprob_error(reference, narrowed) < 1e-4


def test_random_weights_need_only_a_config(folder):
    for path in set(folder.iterdir()) - {folder / "config.json"}:
        path.unlink()
    assert len(generate(LLM(folder, load_format="dummy"), PROMPTS, SCORED)[0].outputs[0].token_ids) == 4


def test_a_context_that_cannot_fit_is_refused_with_the_length_that_would(tiny):
    with pytest.raises(LoadError, match=r"max_model_len to (\d+) or less") as refusal:
        LLM(tiny, kv_cache_memory_bytes=100_000, max_model_len=512)
    length = int(str(refusal.value).split("max_model_len to ")[1].split()[0])
    assert LLM(tiny, kv_cache_memory_bytes=100_000, max_model_len=length).engine.info.kv_cache_tokens == length
    assert LLM(tiny, kv_cache_memory_bytes=100_000).engine.info.max_model_len == length


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"hidden_size": 2**20, "intermediate_size": 2**22}, {}, "GiB is available"),
        (
            {"max_position_embeddings": 2**24, "num_hidden_layers": 1000},
            {"max_model_len": 2**24},
            "Set max_model_len to",
        ),
    ],
)
def test_what_cannot_fit_is_refused_before_the_weights_are_looked_for(folder, changes, settings, words):
    edit_json(folder / "config.json", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=words):
        LLM(folder, **settings)


@pytest.mark.parametrize(
    "setting",
    [
        {"tensor_parallel_size": 0},
        {"max_model_len": 513},
        {"gpu_memory_utilization": 1.5},
        {"dtype": "int4"},
        {"quantization": "int3"},
        {"max_lora_rank": 513},
        {"chat_template": "{% for %}"},
        {"chat_template": "absent.jinja"},
        {"enable_prefix_caching": "false"},
        {"cudagraph_capture_sizes": 8},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, setting):
    with pytest.raises(InvalidConfig) as refusal:
        LLM(tiny, **setting)
    assert refusal.value.param in setting
    assert refusal.value.param in str(refusal.value)
