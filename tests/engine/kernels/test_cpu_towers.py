import pytest
import torch
from torch.testing import assert_close

from engine.bench.cases import empty, noise
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.interface import Norm
from engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


def attend(kernels, size, groups, asking, count, rows=slice(None), spread=1):
    """Three heads, whose inputs are columns of wider buffers."""
    queries = (noise(groups * asking, 4 * size) * spread)[rows, size:]
    _, keys, values = noise(groups * count, 9 * size, seed=1).chunk(3, dim=1)
    kernels.dense_attention(queries, keys, values, size, groups, out := empty(kernels, len(queries), 3 * size))
    return out


@pytest.mark.parametrize("width", [2, 7, 64, 75])
@pytest.mark.parametrize("adding", [False, True])
def test_layer_norm_matches_the_reference_far_from_zero(cpu, width, adding):
    def run(kernels):
        residual, out = noise(19, width) + 30, empty(kernels, 19, width)
        norm = Norm(noise(width, seed=2), 1e-2, noise(width, seed=3))
        kernels.add_norm(noise(19, width, seed=1) if adding else None, residual, norm, out)
        return residual, out

    assert_close(run(cpu), run(REFERENCE), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kind", ["exact", "tanh", "quick"])
@pytest.mark.parametrize("size", [0.01, 3, 1e4])
def test_gelu_matches_the_reference_for_small_and_huge_values(cpu, kind, size):
    got, expected = noise(9, 75) * size, noise(9, 75) * size
    cpu.gelu(got, kind)
    REFERENCE.gelu(expected, kind)
    assert_close(got, expected, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("size", [4, 24, 72, 80])
def test_rope_matches_the_reference_and_leaves_other_columns_alone(cpu, size):
    got, expected, angles = noise(11, 6 * size), noise(11, 6 * size), noise(11, size // 2, seed=1)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    cpu.rotate(got[:, : 4 * size], rotations)
    REFERENCE.rotate(expected[:, : 4 * size], rotations)
    assert_close(got, expected)


@pytest.mark.parametrize("size", [6, 64, 72, 128])
@pytest.mark.parametrize(("groups", "asking", "count"), [(1, 1, 1), (1, 25, 577), (7, 1, 4), (3, 49, 49), (2, 5, 256)])
@pytest.mark.parametrize("spread", [1, 30])
def test_attention_without_a_cache_matches_the_reference(cpu, size, groups, asking, count, spread):
    got, expected = (attend(kernels, size, groups, asking, count, spread=spread) for kernels in (cpu, REFERENCE))
    assert_close(got, expected, atol=2e-5 * spread, rtol=1e-4)


def test_a_querys_attention_is_the_same_in_any_chunk_on_any_number_of_threads(cpu):
    whole = attend(CpuKernels(threads=1), 72, 1, 100, 600)
    for rows in (slice(0, 1), slice(5, 30), slice(23, 100)):
        assert torch.equal(attend(cpu, 72, 1, 100, 600, rows), whole[rows])
