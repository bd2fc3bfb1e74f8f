"""The GPU's experts, recurrent states and LoRA adapters, under Triton's interpreter."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from engine.bench import operand_cases as cases
from engine.bench.cases import empty, noise, placed
from engine.bench.layouts import LAYOUTS, random_weight
from engine.kernels.interface import NO_SLOT
from engine.kernels.operands import ClampedSwiglu, DeltaHeads, Experts, StateSpan
from tests.engine.kernels.interpreting import MARKS, both, gpu, mend_bfloat16_products, run_backwards, usually

pytestmark = MARKS

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F32: 1e-5, F16: 3e-3, BF16: 3e-2}  # of a row's error, beside its norm
GPT_OSS = {"gate": ClampedSwiglu(1.702, 0.8), "biased": True}
ODD_HEADS = DeltaHeads(keys=1, values=2, key_size=24, value_size=10, taps=4)


@pytest.fixture(autouse=True)
def bfloat16_products(monkeypatch):
    mend_bfloat16_products(monkeypatch)


def assert_matches(case, dtype, **card):
    got, expected = map(case, both(dtype, **card))
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCES[dtype]
    return got


@pytest.mark.parametrize(
    ("dtype", "rows", "options"),
    [
        (F32, 3, {"width": 13, "middle": 9, "normalized": False, "scaled": True, "spoiled": True}),
        (F16, 1, {"width": 130, "middle": 35, "gate": "tanh", "count": 130, "top_k": 3}),
        (F16, 19, {"count": 8, **GPT_OSS}),
        usually(F16, 30, {"count": 3, "top_k": 3, "gate": "exact"}, always=False),
        usually(BF16, 150, {"count": 3, "width": 140, "middle": 70, "spoiled": True}, always=False),
        usually(F32, 70, {"count": 9, "top_k": 1, "width": 16, "middle": 8, "gate": "quick"}, always=False),
    ],
    ids=str,
)
def test_dense_experts_match_the_reference(dtype, rows, options):
    assert_matches(partial(cases.mix_experts, rows=rows, **options), dtype)


@pytest.mark.parametrize("layout", [usually(name, always=name in ("mxfp4", "gptq")) for name in LAYOUTS])
def test_quantized_experts_match_the_reference(layout):
    options = GPT_OSS if layout == "mxfp4" else {}
    assert_matches(partial(cases.mix_experts, rows=1, width=32, middle=24, layout=layout, **options), BF16)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "rows", "generation"), [(F32, 2, 8), (F16, 31, 8), (F16, 31, 9)], ids=str)
def test_quantized_experts_take_many_rows_and_several_strips(dtype, rows, generation):
    sizes = {"width": 20, "middle": 18} if dtype == F32 else {"width": 136, "middle": 70}
    case = partial(cases.mix_experts, rows=rows, count=1, top_k=1, layout="q5_k", spoiled=True, **sizes)
    assert_matches(case, dtype, generation=generation)


@pytest.mark.parametrize("layout", [None, usually("q4_0", always=False)])
def test_shares_of_an_experts_inputs_get_one_bias_and_no_order_of_programs_changes_a_bit(layout, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.experts.FEWEST_INPUTS", 64)
    monkeypatch.setattr("engine.kernels.gpu.experts.ROUTED_LOGITS", 1)
    case = partial(cases.mix_experts, rows=2, middle=130, count=2, top_k=1, layout=layout, biased=True)
    forwards = assert_matches(case, F16, processors=9)
    run_backwards(monkeypatch)
    assert torch.equal(case(both(F16, processors=9)[0]), forwards)


@pytest.mark.parametrize("plain", [0, usually(1, always=False)])
def test_one_expert_may_lack_the_offsets_and_the_order_of_the_others_and_a_layer_runs_again(plain):
    def weights(outputs):
        for seed in range(2):
            weight = replace(random_weight("int4", outputs, 16, seed), input_order=torch.arange(16).int().flip(0))
            yield replace(weight, offsets=weight.scales, input_order=None) if seed == plain else weight, None

    def twice(kernels):
        gate_up, down = (kernels.pack_experts(weights(outputs), 2) for outputs in (32, 16))
        experts, out = Experts(gate_up=gate_up, down=down, count=2, middle=16, top_k=1), empty(kernels, 2, 16)
        for row, (x, logits) in enumerate(zip(noise(2, 1, 16), torch.eye(2)[:, None], strict=True)):
            kernels.mix_experts(placed(kernels, x), placed(kernels, logits), experts, out[row : row + 1])
        return out.float()

    assert_matches(twice, F16)


@pytest.mark.parametrize(
    ("dtype", "heads", "lengths", "cuts", "checkpoint"),
    [
        (F32, replace(ODD_HEADS, values=1), [1, 4], [-1], 2),
        (F32, ODD_HEADS, [32], [], 17),
        usually(F32, DeltaHeads(keys=2, values=4, key_size=8, value_size=5, taps=8), [2, 20], [1, 2], 2, always=False),
        usually(F16, DeltaHeads(keys=1, values=1, key_size=256, value_size=20, taps=3), [20], [], 20, always=False),
        usually(BF16, DeltaHeads(keys=1, values=1, key_size=128, value_size=128, taps=2), [37], [], 32, always=False),
    ],
    ids=str,
)
def test_recurrent_states_match_the_reference_also_from_a_checkpoint(
    dtype, heads, lengths, cuts, checkpoint, monkeypatch
):
    """Here float32 is taken in chunks too, which shows that they are exact but for rounding."""
    monkeypatch.setitem(gpu.delta.CHUNK_ROWS, F32, gpu.delta.CHUNK_ROWS[F16])
    case = partial(cases.gated_delta, heads=heads, lengths=lengths, cuts=cuts, checkpoint=checkpoint)
    assert_matches(partial(case, padding=len(lengths) - 1), dtype)


def test_a_repeated_token_that_is_never_forgotten_stays_accurate_in_chunks():
    heads = replace(ODD_HEADS, values=1)

    def repeated(kernels):
        rule, states = cases.delta_rule(kernels, heads), kernels.new_states(1, heads, 1)[0]
        projected, out = noise(heads.projected_width).repeat(24, 1), empty(kernels, 24, heads.value_size)
        projected[:, -2:] = torch.tensor([30.0, -30.0])
        step = cases.state_step(kernels, [StateSpan(0, 24, NO_SLOT, 0, NO_SLOT, 0)])
        kernels.gated_delta(placed(kernels, projected), rule, step, states, out)
        return states.matrices.flatten(1)

    assert_matches(repeated, F16)


@pytest.mark.long
def test_no_order_of_programs_changes_a_state(monkeypatch):
    case = partial(cases.gated_delta, heads=replace(ODD_HEADS, values=1), lengths=[72], cuts=[2])
    forwards = case(both(F16)[0])
    run_backwards(monkeypatch)
    assert torch.equal(case(both(F16)[0]), forwards)


@pytest.mark.parametrize(
    ("dtype", "adapters", "options"),
    [
        (F32, [4, -1, 0, 3, 4], {"inputs": 40, "sections": (9, 23), "padding": 1}),
        (F16, [1, 0, 2, -1] * 5, {"inputs": 1100, "sections": (144,), "ranks": (40, 3, 0)}),
        usually(BF16, [0, 1, 2, 3, 4, -1] * 3, {}, always=False),
        usually(F16, [0] * 70 + [-1] * 300 + [1] * 150 + [4, 2, 0], {"ranks": (4, 1, 0, 0, 70)}, always=False),
    ],
    ids=["float32", "shares of the inputs", "bfloat16", "prompts"],
)
def test_adapters_of_mixed_ranks_match_the_reference(dtype, adapters, options):
    assert_matches(partial(cases.add_lora, adapters=adapters, **options), dtype, processors=4)


@pytest.mark.parametrize(("width", "drafts"), [(7, 0), (2100, 3)])
def test_penalties_match_the_reference(width, drafts):
    torch.testing.assert_close(*(cases.penalize(kernels, width, drafts) for kernels in both(F16)))
