import random

import pytest
import torch
from torch.testing import assert_close

from engine.bench.cases import (
    add_rms_norm,
    empty,
    gated_silu,
    ints,
    mask,
    noise,
    paged_attention,
    sample,
    varied_draws,
)
from engine.kernels.cpu.kernels import CpuKernels
from engine.kernels.cpu.vectors import CONVERTS_FLOAT16
from engine.kernels.interface import NO_TOKEN, AttentionOptions, Draw, Heads
from engine.kernels.reference import ReferenceKernels
from engine.kernels.weights import DenseWeight
from engine.types.errors import LoadError

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
STORED = [torch.float32, torch.bfloat16, torch.float16]


def linear(kernels, x, weight, bias=None):
    out = empty(kernels, len(x), len(weight))
    kernels.linear(x, kernels.pack(DenseWeight(weight), bias), out)
    return out


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (16, 7), (33, 64), (80, 50), (319, 129), (21, 1100)])
def test_a_matrix_product_matches_the_reference_for_any_number_of_rows(cpu, stored, outputs, inputs):
    weight, bias = noise(outputs, inputs).to(stored), noise(outputs, seed=1).to(stored)
    for rows in (*range(1, 15), 37):
        x = noise(rows, inputs, seed=rows)
        assert_close(linear(cpu, x, weight, bias), linear(REFERENCE, x, weight, bias), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("stored", STORED)
def test_a_rows_product_is_the_same_in_any_batch_on_any_number_of_threads(cpu, stored):
    weight, x = noise(200, 577).to(stored), noise(37, 577, seed=1)
    whole = linear(CpuKernels(threads=1), x, weight)
    for rows in range(1, 15):
        assert torch.equal(linear(cpu, x[5 : 5 + rows], weight), whole[5 : 5 + rows])


@pytest.mark.parametrize("stored", STORED)
def test_embeddings_are_read_back_exactly_from_a_packed_matrix(cpu, stored):
    weight, out = (noise(75, 21) * 10 ** -torch.arange(21.0).div(3)).to(stored), empty(cpu, 75, 21)
    cpu.embed(ints(cpu, list(reversed(range(75)))), cpu.pack(DenseWeight(weight)), out)
    assert torch.equal(out, weight.float().flip(0))


@pytest.mark.parametrize("width", [1, 7, 64, 75])
@pytest.mark.parametrize("adding", [False, True])
def test_add_and_norm_match_the_reference(cpu, width, adding):
    assert_close(add_rms_norm(cpu, 19, width, adding=adding), add_rms_norm(REFERENCE, 19, width, adding=adding))


@pytest.mark.parametrize("width", [3, 64, 75])
@pytest.mark.parametrize("size", [1, 30, 1e4])
def test_the_gate_matches_the_reference_for_small_and_huge_values(cpu, width, size):
    assert_close(gated_silu(cpu, 9, width, size), gated_silu(REFERENCE, 9, width, size))


@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(2, 2, 6), Heads(8, 1, 80), Heads(4, 2, 128)], ids=str)
@pytest.mark.parametrize(
    "options",
    [AttentionOptions(), AttentionOptions(1), AttentionOptions(20), AttentionOptions(300, soft_cap=1.5)],
    ids=str,
)
def test_attention_matches_the_reference_over_ragged_scattered_sequences(cpu, heads, options):
    case = {
        "lengths": [1, 31, 32, 33, 257, 530],
        "cuts": [21, -2, -1],
        "options": options,
        "normed": options.window == 20,
    }
    assert_close(
        paged_attention(cpu, heads, padding=2, **case), paged_attention(REFERENCE, heads, **case), atol=2e-5, rtol=1e-4
    )


@pytest.mark.skipif(not CONVERTS_FLOAT16, reason="this CPU refuses such a cache")
@pytest.mark.parametrize("heads", [Heads(9, 3, 64), Heads(2, 2, 6), Heads(8, 1, 80)], ids=str)
def test_attention_over_a_float16_cache_matches_the_reference_and_is_the_same_in_any_chunks(heads):
    narrow, lengths = CpuKernels(3, torch.float16), [1, 31, 33, 530]
    got = paged_attention(narrow, heads, lengths, [21, -2, -1], padding=2)
    rounding = ReferenceKernels(torch.device("cpu"), torch.float32, torch.float16)
    errors = [(got - paged_attention(kernels, heads, lengths, [])).abs().mean() for kernels in (rounding, REFERENCE)]
    assert errors[0] < 1e-6 and errors[1] > 2e-5  # a mean, since a key near a tie may round either way
    assert torch.equal(paged_attention(narrow, heads, lengths, [7, 300]), got)


def test_a_cpu_without_float16_instructions_refuses_such_a_cache(monkeypatch):
    monkeypatch.setattr("engine.kernels.cpu.kernels.CONVERTS_FLOAT16", False)
    with pytest.raises(LoadError, match="kv_cache_dtype"):
        CpuKernels(1, torch.float16)


def test_attention_with_sinks_matches_the_reference(cpu):
    case = {
        "heads": Heads(6, 2, 40),
        "lengths": [1, 300],
        "cuts": [-1],
        "options": AttentionOptions(20, sinks=3 * noise(6)),
    }
    assert_close(paged_attention(cpu, **case), paged_attention(REFERENCE, **case), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 45, 270])
def test_attention_is_the_same_however_a_sequence_is_chunked(cpu, window):
    heads, chooser = Heads(6, 2, 40), random.Random(window)
    token_by_token = paged_attention(cpu, heads, [600], range(600), options=AttentionOptions(window))
    for _ in range(5):
        cuts = sorted(chooser.sample(range(600), chooser.randrange(8)))
        assert torch.equal(
            paged_attention(cpu, heads, [70, 600], cuts, options=AttentionOptions(window))[70:], token_by_token
        )


@pytest.mark.parametrize("width", [1, 319, 49152])
def test_log_softmax_matches_the_reference(cpu, width):
    logits, out = noise(5, width) * 20, empty(cpu, 5, width)
    cpu.log_softmax(logits, out)
    assert_close(out, logits.double().log_softmax(-1).float())


@pytest.mark.parametrize("width", [5, 319, 5000])
def test_sampling_picks_the_references_token_under_any_mix_of_filters(cpu, width):
    logits, draws = varied_draws(300, width)
    assert sample(cpu, logits, draws) == sample(REFERENCE, logits, draws)


def test_the_ends_of_the_noises_range_still_pick_a_kept_token(cpu):
    logits = torch.full((2, 1000), -torch.inf)
    logits[:, 300:400] = noise(100)
    assert sample(cpu, logits, [Draw(1, 0, 0, 1, 0), Draw(1, 0, 0, 1, 1 - 2**-24)]) == [300, 399]


def test_greedy_takes_the_lowest_id_among_equals(cpu):
    logits = torch.zeros(1, 100).index_fill(1, torch.tensor([41, 42, 99]), 1)
    assert sample(cpu, logits, [Draw(0, 0, 0, 1, 0)]) == [41]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token_and_spare_their_neighbours(cpu, temperature):
    logits = torch.zeros(4, 50)
    logits[0, 3], logits[1, 49], logits[2], logits[3, 7] = torch.nan, torch.inf, -torch.inf, 100
    for kernels in (cpu, REFERENCE):
        assert sample(kernels, logits, [Draw(temperature, 0, 0, 1, 0.5)] * 4) == [NO_TOKEN] * 3 + [7]


def test_a_captured_program_reads_its_buffers_anew_each_time(cpu):
    weight, x, middle, out = noise(40, 40), torch.zeros(3, 40), torch.zeros(3, 40), torch.zeros(3, 40)
    matrix = cpu.pack(DenseWeight(weight))
    replay = cpu.capture(lambda: (cpu.linear(x, matrix, middle), cpu.linear(middle, matrix, out)))
    for seed in range(200):
        x.copy_(noise(3, 40, seed=seed))
        replay()
        assert_close(out, x @ weight.T @ weight.T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("width", [1, 31, 32, 75, 319])
def test_a_mask_forbids_exactly_the_tokens_whose_bits_are_clear(cpu, width):
    assert torch.equal(*mask(cpu, 11, width)) and torch.equal(*mask(REFERENCE, 11, width))
