"""The GPU's start-up arithmetic, on a pretended card whose tensors are really on the CPU."""

import re
from types import SimpleNamespace

import pytest
import torch

from engine import LLM, EngineConfig, InvalidConfig, LoadError, SamplingParams
from engine.bench.gpu.plan import LLAMA_8B, folder_with
from engine.checkpoint import Checkpoint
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
    card = SimpleNamespace(major=8, total_memory=2 * GIB, free=2 * GIB, reserved=0, steps=[])
    launch = Runner.launch

    def measured_launch(runner, chunks):
        card.steps.append((sum(chunk.end - chunk.start for chunk in chunks), len(chunks)))
        card.reserved = STEP_BYTES
        return launch(runner, chunks)

    cuda = SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_capability=lambda: (card.major, 0),
        get_device_properties=lambda device: card,
        empty_cache=lambda: None,
        memory_reserved=lambda: card.reserved,
        mem_get_info=lambda: (card.free - card.reserved, card.total_memory),
    )
    pretended = SimpleNamespace(cuda=cuda, device=lambda *_: torch.device("cpu"), bfloat16=torch.bfloat16, dtype=object)
    monkeypatch.setattr("engine.execution.gpu.torch", pretended)
    monkeypatch.setattr("engine.execution.device.torch", pretended)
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


def test_weights_that_cannot_fit_are_refused(tiny, card):
    with pytest.raises(LoadError, match=r"gpu_memory_utilization allows 0\.2 GiB"):
        start(tiny, gpu_memory_utilization=0.1)


def test_a_card_that_is_too_old_is_passed_over_unless_it_was_asked_for(tiny, card, caplog):
    card.major = 7
    assert start(tiny).engine._model.runner.decoder.kernels.dtype == torch.float32
    assert "runs on the CPU" in caplog.text
    with pytest.raises(InvalidConfig, match="older than Ampere"):
        start(tiny, device="cuda")


def test_asking_for_a_gpu_that_is_not_there_is_refused(tiny):
    with pytest.raises(InvalidConfig, match="no usable NVIDIA GPU"):
        LLM(tiny, device="cuda")


def test_needs_are_estimated_from_a_config_alone():
    with folder_with(LLAMA_8B) as folder:
        needs = gpu_needs(EngineConfig(model=str(folder), max_model_len=8192), Checkpoint(folder))
    assert (needs.weight_bytes, needs.cache_bytes) == (2 * 8_030_261_248, GIB)
    assert 17 < needs.fixed_bytes / GIB < 19
