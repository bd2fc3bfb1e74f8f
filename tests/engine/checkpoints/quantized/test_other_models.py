"""Quantized vision models, pooled models and those on the Transformers backend, against their dequantized selves."""

import re

import numpy as np
import pytest
import torch

from engine import LLM, EngineConfig, SamplingParams, UnsupportedModel
from engine.preflight import preflight
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.pooling.comparing import embed, load, score
from tests.engine.transformers_backend.architectures import ARCHITECTURES
from tests.engine.vision.asking import ask
from tests.media import picture
from tests.pooling import make_embedder, make_reranker
from tests.quantized import edit_tensors, quantize
from tests.vision import Oracle, make_vision_checkpoint

PROMPTS, PARAMS = random_prompts([1, 40]), SamplingParams(seed=1, max_tokens=4, logprobs=5, ignore_eos=True)
DECODER = re.compile(r"(?!.*vis).*layers\.\d+\..*_proj\.weight")


@pytest.mark.parametrize(
    ("family", "method", "chosen"),
    [
        ("qwen2_5_vl", "gptq", DECODER),
        ("glm4v", "gptq", DECODER),  # whose queries and keys are reordered
        ("minicpmv4_6", "fp8", re.compile(r".*layers\.\d+\..*_proj\.weight")),  # its tower too
        ("gemma3", "fp8", re.compile(r".*layers\.\d+\..*_proj\.weight")),
        ("molmo2", "fp8", re.compile(r".*\.blocks\.\d+\..*_(proj|out)\.weight")),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_a_vision_model(tmp_path, family, method, chosen):
    plain, content = make_vision_checkpoint(tmp_path / "plain", family), [picture(100, 80, seed=1), "What?"]
    result = ask(LLM(quantize(plain, tmp_path / method, method, chosen), device="cpu"), *content)
    assert (oracle := Oracle(plain)).worst_error(oracle.inputs(content), result) < 2e-2


@pytest.mark.parametrize(
    ("make", "run", "family", "method"),
    [
        (make_embedder, embed, "qwen3", "gptq"),
        (make_reranker, score, "qwen3", "fp8"),
        (make_embedder, embed, "bert", "gptq"),
    ],
)
def test_a_pooled_model(tmp_path, make, run, family, method):
    folder = quantize(plain := make(tmp_path / "plain", family), tmp_path / method, method)
    assert np.abs(run(load(folder)) - run(load(plain))).max() < 2e-3


@pytest.mark.parametrize(("family", "method"), [("gemma2", "gptq"), ("olmo2", "fp8")])
def test_the_transformers_backend_keeps_the_matrices_packed(tmp_path, family, method):
    plain = make_checkpoint(tmp_path / "plain", family, **ARCHITECTURES[family])
    folder, down = quantize(plain, tmp_path / method, method), "model.layers.0.mlp.down_proj"
    edit_tensors(folder, {f"{down}.bias": torch.zeros(64)})
    llm = LLM(folder, device="cpu")
    assert llm.engine.info.route == "general"
    assert worst_logprob_error(load_reference(plain), generate(llm, PROMPTS, PARAMS)) < 2e-2
    weight = llm.engine._model.runner._model._whole.get_submodule(down).weight
    assert weight.matrix.weight.values.nbytes < 1.2 * weight.numel()
    edit_tensors(folder, {f"{down}.bias": torch.ones(64)})
    with pytest.raises(UnsupportedModel, match=f"{down}.bias"):
        LLM(folder, device="cpu")


def test_a_narrower_dtype_leaves_the_backends_quantized_matrices_alone(tmp_path):
    plain = make_checkpoint(tmp_path / "plain", "gemma2", **ARCHITECTURES["gemma2"])
    llm = LLM(quantize(plain, tmp_path / "gptq", "gptq"), device="cpu", dtype="float16")
    assert worst_logprob_error(load_reference(plain), generate(llm, PROMPTS, PARAMS)) < 2e-2


@pytest.mark.parametrize(("family", "named"), [("olmoe", "experts"), ("gpt2", "Conv1D")])
def test_the_backend_refuses_matrices_that_transformers_rearranges_without_the_weights(tmp_path, family, named):
    (make_checkpoint(tmp_path, family, **ARCHITECTURES[family]) / "model.safetensors").unlink()
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(UnsupportedModel, match=named):
        preflight(EngineConfig(model=str(tmp_path)))
