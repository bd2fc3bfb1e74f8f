from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from engine.bench.cases import noise
from engine.bench.layouts import LAYOUTS, random_weight
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.cpu.vectors import CONVERTS_FLOAT16
from engine.kernels.weights import Fp8Weight, GroupedWeight

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


def product(cpu, x, weight, bias=None):
    cpu.linear(x, cpu.pack(weight, bias), out := torch.empty(len(x), weight.shape[0]))
    return out


@each_layout
@pytest.mark.parametrize(("outputs", "inputs"), [(3, 1), (200, 33), (64, 512), (75, 1100)])
def test_products_and_embeddings_are_those_of_the_dequantized_weights(cpu, layout, outputs, inputs):
    weight, bias, x = random_weight(layout, outputs, inputs), noise(outputs), noise(29, inputs, seed=1)
    assert_close(product(cpu, x, weight, bias), x @ weight.dequantize().T + bias, atol=1e-3, rtol=1e-5)
    cpu.embed(torch.arange(outputs, dtype=torch.int32), cpu.pack(weight), rows := torch.empty(outputs, inputs))
    assert_close(rows, weight.dequantize(), atol=1e-6, rtol=1e-6)


@each_layout
def test_a_row_is_the_same_in_any_batch_and_in_columns_of_a_wider_buffer(cpu, layout):
    matrix, x = cpu.pack(random_weight(layout, 170, 600), noise(170)), noise(300, 600, seed=1)
    wide = torch.zeros(300, 175)
    cpu.linear(x, matrix, wide[:, 2:-3])
    assert not wide[:, :2].any() and not wide[:, -3:].any()
    for rows in [*range(1, 15), 25, 100]:
        cpu.linear(x[-rows:], matrix, few := torch.empty(rows, 170))
        assert torch.equal(few, wide[-rows:, 2:-3])


@pytest.mark.parametrize(("block", "group"), [(16, 16), (48, 16), (96, 48), (384, 384), (512, 128), (1024, 512)])
def test_blocks_and_groups_of_any_multiple_of_16_are_kept(cpu, block, group):
    blocks, groups = -(-1200 // block), -(-1200 // group)
    integers = (noise(40, groups) * 20).to(torch.int8)
    weight = replace(random_weight("q4_k", 40, 1200), block=block, group=group, multipliers=integers)
    weight = replace(weight, offset_multipliers=-integers, scales=noise(40, blocks), offsets=noise(40, blocks, seed=1))
    for rows in (1, 5):
        expected = (x := noise(rows, 1200) / 5000) @ weight.dequantize().T
        assert_close(product(cpu, x, weight), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("alike", [1, 8, 15, 16, 17, 256])
def test_the_largest_integers_cannot_overflow_a_sum(cpu, rows, alike):
    codes, multipliers = torch.zeros(2, 256, dtype=torch.uint8), torch.full((2, 16), -128, dtype=torch.int8)
    codes[1] = 63
    scales = torch.ones(2, 1)
    weight = GroupedWeight(codes=codes, bits=6, zero=32, block=256, scales=scales, group=16, multipliers=multipliers)
    x = (torch.arange(256) < alike).float().repeat(rows, 1)
    assert_close(product(cpu, x, weight), x @ weight.dequantize().T, atol=0, rtol=1e-3)


def test_every_fp8_value_is_read_exactly(cpu):
    values = torch.tensor([[code for code in range(256) if code % 128 != 127]], dtype=torch.uint8)  # all but NaN
    weight = Fp8Weight(values=values, block=254, scales=torch.ones(1, 1))
    assert torch.equal(product(cpu, torch.eye(254), weight).T, values.view(torch.float8_e4m3fn).float())


@each_layout
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(cpu, layout, poison):
    weight, x = random_weight(layout, 20, 300), noise(3, 300)
    x[0], x[1, 299] = 0, poison
    out = product(cpu, x, weight)
    assert not out[0].any() and out[2].isfinite().all()
    assert not out[1].isfinite().any() and not product(cpu, x[1:2], weight).isfinite().any()


@pytest.mark.skipif(not CONVERTS_FLOAT16, reason="float16 scales are then stored as float32")
@pytest.mark.parametrize(("layout", "bits"), [("q4_0", 4.5), ("q4_k", 4.63), ("q6_k", 6.57), ("fp8_block", 8.25)])
def test_weights_stay_packed(cpu, layout, bits):
    assert 8 * cpu.pack(random_weight(layout, 64, 512)).weight.values.nbytes <= bits * 64 * 512
