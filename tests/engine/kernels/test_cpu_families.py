"""The CPU's kernels for experts, recurrent states, adapters and Gemma: right, and the same bits in any company."""

import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from engine.bench.cases import multiply, noise, paged_attention, scale, soft_cap
from engine.bench.operand_cases import add_lora, gated_delta, mix_experts
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.interface import AttentionOptions, Heads
from engine.kernels.operands import NO_ADAPTER, ClampedSwiglu, DeltaHeads, LoraUpdate
from engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
close = partial(assert_close, atol=3e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


@pytest.fixture(scope="module")
def one_thread():
    return CpuKernels(threads=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"count": 1, "top_k": 1},
        {"count": 37, "top_k": 8, "normalized": False, "spoiled": True},
        {"gate": ClampedSwiglu(1.702, 0.7), "biased": True, "width": 300, "middle": 21},
        {"gate": "tanh", "scaled": True, "top_k": 5},
        *({"layout": layout, "width": 288, "middle": 96} for layout in ("mxfp4", "int4", "gptq", "fp8_block")),
    ],
    ids=str,
)
def test_experts_match_the_reference_and_give_a_row_the_same_bits_in_any_crowd(cpu, one_thread, settings):
    crowd = mix_experts(cpu, 330, **settings)
    assert_close(crowd, mix_experts(REFERENCE, 330, **settings), atol=5e-3 if "layout" in settings else 3e-5, rtol=1e-4)
    for kernels, rows in ((cpu, 1), (one_thread, 2), (cpu, 23)):
        assert torch.equal(mix_experts(kernels, rows, **settings), crowd[:rows])


@pytest.mark.parametrize(
    "heads",
    [
        DeltaHeads(keys=2, values=6, key_size=24, value_size=40, taps=4),
        DeltaHeads(keys=1, values=1, key_size=128, value_size=128, taps=2),
        DeltaHeads(keys=3, values=3, key_size=5, value_size=7, taps=8),
    ],
    ids=str,
)
def test_the_delta_rule_matches_the_reference_and_gives_the_same_bits_wherever_chunks_end(cpu, one_thread, heads):
    lengths, chance = [1, 2, 41, 70], random.Random(0)
    whole = gated_delta(cpu, heads, lengths, [], checkpoint=32, padding=2)
    assert_close(whole, gated_delta(REFERENCE, heads, lengths, [], checkpoint=32), atol=2e-4, rtol=1e-4)
    for kernels in (cpu, one_thread):
        cuts = [1, 2, *sorted(chance.sample(range(3, 70), 6)), -1]
        assert torch.equal(gated_delta(kernels, heads, lengths, cuts, checkpoint=32), whole)
    assert torch.equal(whole[-38:], whole[sum(lengths) - 38 : sum(lengths)])  # run again from the checkpoint


def test_adapters_match_the_reference_and_give_a_row_the_same_bits_whatever_the_others_use(cpu, one_thread):
    adapters = random.Random(0).choices(range(NO_ADAPTER, 5), k=150)
    crowd = add_lora(cpu, adapters, padding=2)
    close(crowd, add_lora(REFERENCE, adapters))
    for slot in range(5):
        own = torch.tensor(adapters) == slot
        assert torch.equal(add_lora(one_thread, [slot] * 150)[own], crowd[own])


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_a_captured_step_reads_the_adapter_that_its_slot_holds_now(cpu, stored):
    x, out, lora = noise(3, 70), torch.zeros(3, 45), cpu.new_lora(2, 70, [45], 8)
    step = cpu.capture(partial(cpu.add_lora, x, lora, torch.tensor([1, 1, 1], dtype=torch.int32), out))
    for rank in (8, 3):
        a, b = (noise(rank, 70, seed=rank) / 8).to(stored), noise(45, rank, seed=rank).to(stored)
        cpu.set_lora(lora, 1, [LoraUpdate(a, b, 0.5)])
        out.zero_()
        step()
        close(out, 0.5 * x @ a.float().T @ b.float().T)


@pytest.mark.parametrize("window", [None, 40])
def test_attention_with_value_norms_shared_caches_and_bidirectional_groups(cpu, window):
    groups = [range(3, 20), [*range(240, 250), *range(262, 300)]]
    settings = {"options": AttentionOptions(window), "value_norm": True, "shared": True, "groups": groups}
    run = partial(paged_attention, heads=Heads(4, 2, 24), lengths=[10, 310], **settings)
    whole = run(cpu, cuts=[])
    close(whole, run(REFERENCE, cuts=[]))
    assert torch.equal(run(cpu, cuts=[2, 25, 239, 301, -1]), whole)


@pytest.mark.parametrize("width", [1, 16, 75])
def test_factors_and_caps_match_the_reference(cpu, width):
    gates = [partial(multiply, one_column=one, sigmoid=sigmoid) for one in (False, True) for sigmoid in (False, True)]
    for case in (scale, soft_cap, *gates):
        close(case(cpu, 11, width), case(REFERENCE, 11, width))
