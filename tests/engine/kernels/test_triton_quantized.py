"""The GPU's products on quantized weights, under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from engine.bench import cases
from engine.bench.layouts import LAYOUTS, GroupedLayout, random_weight
from engine.kernels.reference import ReferenceKernels
from engine.kernels.weights import DenseWeight, Fp8Weight
from tests.engine.kernels.interpreting import CPU, MARKS, both, interpreter, mend_bfloat16_products, usually

pytestmark = MARKS

EXACT = ReferenceKernels(CPU, torch.float32)
TOLERANCES = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # of a row's error, beside its norm
ODD_LAYOUTS = {
    "blocks of 48": GroupedLayout(bits=4, zero=3, block=48, group=16, multipliers=range(-9, 9)),
    "blocks of 192": GroupedLayout(bits=3, block=192, group=96, offsets=True, offset_multipliers=range(8)),
    "blocks of 384": GroupedLayout(bits=2, zero=2, block=384, dtype=torch.bfloat16),
    "8 bits with zero points": GroupedLayout(bits=8, block=64, offsets=True, offset_multipliers=range(-128, 128)),
    "float32 for 16": GroupedLayout(bits=6, block=16, dtype=torch.float32, offsets=True),
}
ALIKE = ("q4_0", "q4_1", "q5_0", "q8_0", "q5_k", "iq4_nl", "int4", "fp8_channel")  # others have all that these have


@pytest.fixture(autouse=True)
def bfloat16_products(monkeypatch):
    mend_bfloat16_products(monkeypatch)


def ours(dtype, generation=9):
    return both(dtype, 4, generation)[0]


def assert_matches(kernels, case, *arguments, **options):
    got, expected = (case(one, *arguments, **options) for one in (kernels, EXACT))
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCES[kernels.dtype]


@pytest.mark.parametrize("layout", [usually(name, always=name not in ALIKE) for name in (*LAYOUTS, *ODD_LAYOUTS)])
def test_each_layout_multiplies_and_embeds_with_a_short_last_block(layout, monkeypatch):
    if layout in ODD_LAYOUTS:
        monkeypatch.setitem(LAYOUTS, layout, ODD_LAYOUTS[layout])
    weight = random_weight(layout, 50, 555 if layout in ("q4_k", "awq", *ODD_LAYOUTS) else 299)
    assert_matches(ours(torch.bfloat16), cases.linear, weight, 3, biased=False)
    assert_matches(ours(torch.float32), cases.embed, weight, 9)


@pytest.mark.parametrize("layout", ["q5_1", "iq4_xs", "fp8_block"])
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_float16_holds_scales_that_are_beyond_its_range(layout, size):
    weight = random_weight(layout, 20, 40).map(lambda one: one.float() * size if one.is_floating_point() else one)
    assert_matches(ours(torch.float16), cases.linear, weight, 2, biased=False)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_fp8_value_is_exact(dtype):
    codes = torch.tensor([[code] for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    weight, kernels = Fp8Weight(values=codes, block=1, scales=torch.ones(len(codes), 1)), ours(dtype)
    kernels.linear(torch.ones(1, 1, dtype=dtype), kernels.pack(weight), out := cases.empty(kernels, 1, len(codes)))
    assert torch.equal(out.float().T, weight.dequantize())


@pytest.mark.parametrize(("rows", "generation"), [(1, 9), (9, 8), (33, 9), (70, 8), (257, 9)])
@pytest.mark.parametrize("layout", ["gptq", None])
def test_any_number_of_rows_is_written_into_columns_with_a_bias_and_gelu(layout, rows, generation, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.quantized.SCRATCH_VALUES", 128 * 70)
    weight = random_weight(layout, 131, 70) if layout else DenseWeight(cases.noise(131, 70) / 8)
    gelu = "tanh" if rows < 70 or (layout and rows == 70) else None  # the interpreter takes a row at a time
    assert_matches(ours(torch.float16, generation), cases.linear, weight, rows, gelu=gelu, margin=3)


@pytest.mark.parametrize("rows", [2, usually(9, always=False)])
def test_shares_of_the_inputs_add_up_alike_whichever_ends_last(rows, monkeypatch):
    kernels, weight = ours(torch.float16), random_weight("q4_0", 20 if rows == 2 else 130, 128 * 13)
    matrix, x = kernels.pack(weight), cases.placed(kernels, cases.noise(rows, 128 * 13))
    first, again = (cases.empty(kernels, rows, matrix.outputs) for _ in range(2))
    kernels.linear(x, matrix, first)
    place, shares = interpreter.InterpreterBuilder.set_grid_idx, set()

    def backwards(builder, x, y, z):
        shares.add(z)
        place(builder, x, y, builder.grid_dim[2] - 1 - z)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", backwards)
    kernels.linear(x, matrix, again)
    assert len(shares) == 3 and torch.equal(first, again)
    assert_close(first.float(), x.float() @ weight.dequantize().T, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    ("layout", "bits"),
    [("q2_k", 3.125), ("q3_k", 3.5625), ("q4_0", 4.5), ("q4_k", 4.625), ("awq", 4.1875), ("q6_k", 6.5625)],
)
def test_weights_stay_packed(layout, bits):
    assert ours(torch.float16).pack(random_weight(layout, 128, 1024)).weight.nbytes == 128 * 1024 * bits / 8


def test_weights_are_packed_in_chunks_from_tensors_of_any_strides(monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.packing.CHUNK_VALUES", 7 * 128)
    weight = random_weight("q5_k", 30, 128).map(lambda one: one.T.contiguous().T)
    assert_matches(ours(torch.float32), cases.linear, replace(weight, offsets=None), 2)
