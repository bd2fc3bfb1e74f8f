import random
from itertools import accumulate

import pytest
import torch
from torch.testing import assert_close

from engine.bench.cases import INT8, empty, gated_gelu, ints, linear_gelu, noise, pool, post_norm, varlen_attention
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.interface import AttentionMask, Heads
from engine.kernels.reference import ReferenceKernels
from engine.kernels.rounding import linear_weight

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
MASKS = [AttentionMask(causal, window) for causal in (False, True) for window in (None, 1, 9, 150)]
each_gelu = pytest.mark.parametrize("kind", ["exact", "tanh", "quick"])


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


@pytest.mark.parametrize("heads", [Heads(3, 3, 32), Heads(4, 2, 6), Heads(3, 1, 72)], ids=str)
@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_attention_matches_the_reference_over_ragged_sequences(cpu, heads, mask):
    lengths = [0, 1, 127, 128, 0, 17, 129, 300, 2, 0, 0]
    got, expected = (varlen_attention(kernels, heads, lengths, mask, padding=140) for kernels in (cpu, REFERENCE))
    assert_close(got, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_a_sequences_attention_is_the_same_alone_and_anywhere_in_a_crowd(cpu, mask):
    heads, single, chooser = Heads(4, 2, 32), CpuKernels(threads=1), random.Random(0)
    for _ in range(3):
        lengths = [chooser.randint(1, chooser.choice([5, 300])) for _ in range(7)]
        alone = [varlen_attention(single, heads, [length], mask) for length in lengths]
        assert torch.equal(varlen_attention(cpu, heads, lengths, mask), torch.cat(alone))


def test_a_captured_step_follows_its_bounds_and_a_sequence_of_nan_spoils_no_other(cpu):
    heads, qkv, out, bounds = Heads(2, 2, 8), noise(300, 48), empty(cpu, 300, 16), ints(cpu, [0] * 4)
    qkv[-1] = torch.nan
    replay = cpu.capture(lambda: cpu.varlen_attention(qkv, bounds, heads, AttentionMask(), out))
    for lengths in ([299, 1, 0], [3, 290, 7], [130, 130, 40]):
        bounds.copy_(ints(cpu, [*accumulate(lengths, initial=0)]))
        replay()
        REFERENCE.varlen_attention(qkv, bounds, heads, AttentionMask(), expected := empty(cpu, 300, 16))
        assert_close(out, expected, equal_nan=True)


@each_gelu
@pytest.mark.parametrize("quantization", [None, INT8], ids=str)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 32), (13, 75, 50), (500, 83, 1100)])
def test_a_product_with_gelu_matches_the_reference(cpu, kind, quantization, rows, outputs, inputs):
    got, expected = (linear_gelu(kernels, rows, outputs, inputs, kind, quantization) for kernels in (cpu, REFERENCE))
    assert_close(got, expected, atol=3e-3 if quantization else 2e-5, rtol=1e-5)


@pytest.mark.parametrize("quantization", [None, INT8], ids=str)
@pytest.mark.parametrize("gelu", [None, "exact"])
def test_a_rows_product_is_the_same_in_any_block_of_rows(quantization, gelu):
    cpu = CpuKernels(threads=3)
    matrix = cpu.pack(linear_weight(noise(75, 1100) / 30, quantization, cpu.device), noise(75))
    x = noise(700, 1100, seed=1)
    cpu.linear(x, matrix, whole := empty(cpu, 700, 75), gelu)
    for rows in (slice(0, 1), slice(170, 183), slice(3, 300), slice(650, 700)):
        cpu.linear(x[rows], matrix, part := torch.empty_like(whole[rows]), gelu)
        assert torch.equal(part, whole[rows])


@pytest.mark.parametrize("inputs", [1, 33, 1024, 2100])
@pytest.mark.parametrize("size", [1e-6, 1, 1e9])
def test_an_8_bit_product_cannot_overflow_and_errs_far_less_than_its_weights(cpu, inputs, size):
    """Each row is parallel to an output's weights, which gives the largest sum that their norms allow."""
    spike = torch.eye(1, inputs)[0]
    values = torch.stack([torch.ones(inputs), -torch.ones(inputs), spike, noise(inputs) + 300 * spike, 0 * spike])
    values = torch.cat([values, noise(14, inputs) * noise(14, inputs, seed=1).exp()])
    weight, x = linear_weight(values, INT8, cpu.device), values * size
    got, expected = empty(cpu, 19, 19), empty(cpu, 19, 19)
    cpu.linear(x, cpu.pack(weight), got)
    REFERENCE.linear(x, REFERENCE.pack(weight), expected)
    assert ((got - expected).abs() <= 5e-4 * x.norm(dim=1)[:, None] * values.norm(dim=1)).all()


@each_gelu
@pytest.mark.parametrize("width", [3, 64, 75])
def test_gated_gelu_matches_the_reference(cpu, kind, width):
    assert_close(gated_gelu(cpu, 9, width, kind), gated_gelu(REFERENCE, 9, width, kind))


@pytest.mark.parametrize("width", [7, 64, 75])
def test_a_norm_may_overwrite_its_residual(cpu, width):
    assert_close(post_norm(cpu, 19, width), post_norm(REFERENCE, 19, width))


@pytest.mark.parametrize("reduction", ["mean", "max"])
@pytest.mark.parametrize("width", [3, 64, 75])
def test_pooling_matches_the_reference(cpu, reduction, width):
    ranges = [(0, 1), (1, 300), (7, 7), (299, 300), (5, 7), (0, 0), (20, 90), (3, 4), (100, 103)]
    assert_close(pool(cpu, ranges, width, reduction), pool(REFERENCE, ranges, width, reduction))
