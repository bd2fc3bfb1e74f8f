"""The GPU's start-up arithmetic, on a pretended card whose tensors are really on the CPU."""

import re
from types import SimpleNamespace

import pytest
import torch

from engine import LLM, EngineConfig, InvalidConfig, LoadError, SamplingParams
from engine.bench.gpu.plan import LLAMA_8B, folder_with
from engine.execution.runner import Runner
from engine.kernels.reference import ReferenceKernels
from engine.sizing import CUDA_BYTES, GIB, LATER_BYTES, gpu_needs
from tests.engine.driving import generate

MIB = 2**20
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2  # the tiny checkpoint's layers, keys and values, heads, channels, bfloat16
STEP_BYTES = 100 * MIB


@pytest.fixture
def card(monkeypatch):
    """Its memory in use rises when a step has run."""
    card = SimpleNamespace(name="Test", major=8, minor=0, total_memory=2 * GIB, free=2 * GIB, reserved=0, steps=[])
    launch = Runner.launch

    def measured_launch(runner, chunks):
        card.steps.append((sum(chunk.end - chunk.start for chunk in chunks), len(chunks)))
        card.reserved = STEP_BYTES
        return launch(runner, chunks)

    cuda = SimpleNamespace(
        current_device=lambda: 0,
        get_device_properties=lambda device: card,
        empty_cache=lambda: None,
        memory_reserved=lambda: card.reserved,
        mem_get_info=lambda: (card.free - card.reserved, card.total_memory),
    )
    pretended = SimpleNamespace(cuda=cuda, device=lambda *_: torch.device("cpu"), bfloat16=torch.bfloat16, dtype=object)
    monkeypatch.setattr("engine.execution.gpu.torch", pretended)
    monkeypatch.setattr("engine.execution.device.torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: 1)))
    monkeypatch.setattr(Runner, "launch", measured_launch)
    return card


def start(tiny, **settings):
    return LLM(tiny, kernels="reference", max_num_seqs=7, max_num_batched_tokens=100, **settings)


def test_the_cache_takes_what_the_share_leaves_after_a_worst_case_step(tiny, card):
    llm = start(tiny, gpu_memory_utilization=0.75)
    assert card.steps[0] == (100, 7)
    assert llm.engine.info.kv_cache_tokens == (1536 * MIB - STEP_BYTES - CUDA_BYTES - LATER_BYTES) // TOKEN_BYTES
    assert isinstance(kernels := llm.engine._model.runner.decoder.kernels, ReferenceKernels)
    assert kernels.dtype == torch.bfloat16
    assert generate(llm, "one", SamplingParams(ignore_eos=True))[0].outputs[0].finish_reason == "length"


def test_the_cache_takes_no_memory_that_others_hold(tiny, card):
    card.free = LATER_BYTES + STEP_BYTES + MIB
    assert start(tiny).engine.info.kv_cache_tokens == MIB // TOKEN_BYTES


def test_a_context_that_cannot_fit_is_refused_with_the_length_that_would(tiny, card):
    card.free = LATER_BYTES + STEP_BYTES + 100 * TOKEN_BYTES
    with pytest.raises(LoadError, match=re.escape("Set max_model_len to 96 or less, or raise gpu_memory_utilization")):
        start(tiny)


def test_weights_that_cannot_fit_and_a_card_that_is_too_old_are_refused(tiny, card):
    with pytest.raises(LoadError, match=r"gpu_memory_utilization allows 0\.2 GiB"):
        start(tiny, gpu_memory_utilization=0.1)
    card.major = 7
    with pytest.raises(LoadError, match="older than Ampere"):
        start(tiny)


def test_asking_for_a_gpu_that_is_not_there_is_refused(tiny):
    with pytest.raises(InvalidConfig, match="no usable NVIDIA GPU"):
        LLM(tiny, device="cuda")


def test_needs_are_estimated_from_a_config_alone():
    with folder_with(LLAMA_8B) as folder:
        short, long = (gpu_needs(EngineConfig(model=str(folder), max_model_len=n)) for n in (8192, 16384))
    assert short.weight_bytes == 2 * 8_030_261_248
    assert 1 <= (long.least_bytes - short.least_bytes) / GIB < 1.01
    assert 18 < short.least_bytes / GIB < 20
