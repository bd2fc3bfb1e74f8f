"""An FP8 KV cache, on the reference kernels."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, EngineConfig, InvalidConfig, LoadError, SamplingParams
from engine.loader.preflight import preflight
from tests.checkpoints import make_checkpoint
from tests.engine.driving import answers, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.models.families import FAMILIES

PARAMS = SamplingParams(seed=1, max_tokens=4, logprobs=5, ignore_eos=True)


def run(folder, dtype="fp8"):
    llm = LLM(folder, kernels="reference", kv_cache_dtype=dtype, kv_cache_memory_bytes=2**20, max_model_len=64)
    return generate(llm, random_prompts([1, 40]), PARAMS)


def edit(folder, factors, scales):
    """Multiplies projections by their factors, and adds tensors."""
    tensors = load_file(file := folder / "model.safetensors")
    tensors = {name: tensor * factors.get(name.split(".")[-2], 1) for name, tensor in tensors.items()}
    save_file(tensors | {name: torch.tensor(value) for name, value in scales.items()}, file)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", "fp8"), ("qwen3", "fp8_e5m2"), ("olmo", "fp8_e4m3")])
def test_it_is_close_to_transformers(tmp_path, family, dtype):
    assert 1e-3 < worst_logprob_error(load_reference(make_checkpoint(tmp_path, family)), run(tmp_path, dtype)) < 1


@pytest.mark.parametrize(
    ("family", "scales"),
    [
        ("llama", {"k_scale": 1024.0, "v_scale": [1 / 512]}),
        ("llama", {"k_proj.k_scale": [[3.0], [1024.0]], "v_proj.v_scale": 1 / 512}),
        ("llama", {"k_proj.output_scale": 1024.0, "v_proj.output_scale": 1 / 512}),
        ("llama", {"attn.kv_scale": 1024.0, "attn.v_scale": 1 / 512}),
    ],
)
def test_a_checkpoints_scales_are_used_and_without_them_values_saturate(tmp_path, family, scales):
    """Powers of two change no bit, so the scales undo them exactly."""
    plain, wide = run(folder := make_checkpoint(tmp_path, family)), run(folder, "auto")
    edit(folder, {"k_proj": 1024, "q_proj": 1 / 1024, "v_proj": 1 / 512, "o_proj": 512}, {})
    saturated = run(folder)
    assert answers(saturated) != answers(plain) and {one.outputs[0].finish_reason for one in saturated} == {"length"}
    edit(folder, {}, {f"model.layers.{i}.self_attn.{name}": one for i in range(2) for name, one in scales.items()})
    assert answers(run(folder)) == answers(plain) and answers(run(folder, "auto")) == answers(wide)


def test_each_layer_gets_its_own_scales_in_a_hybrid_and_from_a_published_format(tmp_path):
    folder = make_checkpoint(tmp_path, FAMILIES["qwen3.5"][0], **FAMILIES["qwen3.5"][1])
    edit(folder, {}, {"model.layers.1.self_attn.k_scale": 0.5, "mtp.layers.0.self_attn.k_scale": 9.0})
    caches = LLM(folder, kernels="reference", kv_cache_dtype="fp8").engine._model.runner._cache
    assert [getattr(one, "scales", None) for one in caches] == [None, (0.5, 0.5), None]


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan"), float("inf"), 3, []])
def test_what_is_no_scale_is_refused_by_name(tmp_path, scale):
    edit(make_checkpoint(tmp_path), {}, {"model.layers.1.self_attn.v_scale": scale})
    with pytest.raises(LoadError, match=r"layers\.1\.self_attn\.v_scale"):
        run(tmp_path)


@pytest.mark.parametrize("dtype", ["fp8", "fp8_e5m2", "bfloat16"])
def test_a_cpus_own_kernels_refuse_it_and_advise_float16(tiny, dtype):
    for start in (LLM, lambda model, **settings: preflight(EngineConfig(model=str(model), **settings))):
        with pytest.raises(InvalidConfig, match=f"kv_cache_dtype {dtype} needs a GPU.*float16"):
            start(tiny, kv_cache_dtype=dtype)


def test_the_fingerprint_tells_the_formats_apart_and_not_their_spellings():
    names = ("fp8", "fp8_e4m3", "fp8_e5m2", "auto")
    fp8, e4m3, e5m2, auto = (EngineConfig(model="m", kv_cache_dtype=name).answer_settings() for name in names)
    assert fp8 == e4m3 != e5m2 != auto != fp8
