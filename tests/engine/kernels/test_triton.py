"""The Triton kernels on CPU tensors, under Triton's interpreter, whose bfloat16 products are wrong."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from engine import LLM, SamplingParams
from engine.bench import cases
from engine.bench.cases import add_rms_norm, gated_silu, noise, paged_attention, sample, varied_draws
from engine.kernels.interface import BLOCK_SIZE, NO_TOKEN, AttentionMask, AttentionOptions, Draw, Heads
from tests.checkpoints import make_checkpoint, make_tokenizer
from tests.engine.driving import LOOPS, generate, load_reference, random_prompts, worst_logprob_error
from tests.engine.kernels.interpreting import MARKS, both, interpreted
from tests.media import clip
from tests.vision import Oracle, make_vision_checkpoint, user

pytestmark = MARKS

TOLERANCES = {torch.float32: {"atol": 2e-5, "rtol": 1e-4}, torch.float16: {"atol": 4e-3, "rtol": 4e-3}}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@each_dtype
@pytest.mark.parametrize("width", [7, 64, 576])
@pytest.mark.parametrize("adding", [False, True])
def test_add_and_norm_match_the_reference(dtype, width, adding):
    assert_close(*(add_rms_norm(kernels, 3, width, adding=adding) for kernels in both(dtype)), **TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize(("width", "size"), [(75, 1), (1024, 30), (1536, 1)])
def test_the_gate_matches_the_reference(dtype, width, size):
    assert_close(*(gated_silu(kernels, 3, width, size) for kernels in both(dtype)), **TOLERANCES[dtype])


@each_dtype
@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        (cases.post_norm, (3, 75)),
        *[(cases.gated_gelu, (3, 1100, kind)) for kind in ("exact", "tanh", "quick")],
        *[(cases.linear_gelu, (3, 75, 50, "exact", quantization)) for quantization in (None, cases.INT8)],
        *[(cases.pool, ([(0, 1), (4, 4), (1, 70)], 130, reduction)) for reduction in ("mean", "max")],
        (cases.varlen_attention, (Heads(2, 2, 32), [0, 1, 63, 0, 66, 0], AttentionMask(), 70)),
        (cases.varlen_attention, (Heads(4, 2, 6), [70, 3], AttentionMask(causal=True))),
        (cases.varlen_attention, (Heads(1, 1, 80), [3, 140], AttentionMask(window=9))),
        (cases.varlen_attention, (Heads(1, 1, 16), [140], AttentionMask(causal=True, window=20))),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_an_encoders_operations_match_the_reference(dtype, case, arguments):
    assert_close(*(case(kernels, *arguments) for kernels in both(dtype)), **TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("dtype", "heads", "options"),
    [
        (torch.float16, Heads(6, 2, 64), AttentionOptions()),
        (torch.float16, Heads(7, 1, 80), AttentionOptions(20, sinks=3 * noise(7))),
        (torch.float16, Heads(2, 2, 128), AttentionOptions(70, soft_cap=1.5)),
        (torch.float16, Heads(4, 1, 256), AttentionOptions(soft_cap=30.0)),
        (torch.float16, Heads(20, 1, 96), AttentionOptions(1)),
        (torch.float32, Heads(2, 1, 6), AttentionOptions()),
        (torch.float32, Heads(3, 1, 64), AttentionOptions(20, soft_cap=1.5)),
    ],
    ids=str,
)
def test_rope_and_attention_match_the_reference_over_ragged_scattered_sequences(dtype, heads, options):
    """A step of prompts, a short one and a decode step; those with few spans share out their positions."""
    case = {"lengths": [1, 32, 33, 131], "cuts": [-3, -1], "options": options, "normed": heads.size > 64}
    ours, reference = both(dtype, processors=(6 if dtype == torch.float32 else 10) * heads.kv)
    assert_close(
        paged_attention(ours, heads, padding=1, **case), paged_attention(reference, heads, **case), **TOLERANCES[dtype]
    )


@pytest.mark.parametrize(
    ("dtype", "heads", "options"),
    [
        (torch.float16, Heads(16, 2, 512), AttentionOptions()),
        (torch.float16, Heads(40, 2, 1024), AttentionOptions(20, sinks=3 * noise(40))),
        (torch.float16, Heads(71, 1, 256), AttentionOptions(soft_cap=1.5)),
        (torch.float32, Heads(6, 2, 510), AttentionOptions()),
        (torch.float32, Heads(10, 2, 1024), AttentionOptions(sinks=noise(10))),
    ],
    ids=str,
)
def test_wide_heads_and_groups_that_are_larger_than_a_tile_match_the_reference(dtype, heads, options):
    case, (ours, reference) = (heads, [2, 18], [-1]), both(dtype, processors=6)
    assert_close(
        paged_attention(ours, *case, options=options, padding=1),
        paged_attention(reference, *case, options=options),
        **TOLERANCES[dtype],
    )


@pytest.mark.parametrize(
    ("heads", "lengths", "case"),
    [
        (Heads(2, 1, 256), [110], {"options": AttentionOptions(9), "value_norm": True, "cuts": [44, -1]}),
        (Heads(2, 1, 512), [3, 5], {"value_norm": True, "shared": True, "cuts": [-1]}),
        (Heads(8, 1, 16), [9, 80], {"groups": [range(2, 5), range(5, 7), range(12, 70)], "cuts": [11, -1]}),
        (Heads(8, 1, 16), [75], {"groups": [range(3, 70)], "options": AttentionOptions(8), "cuts": []}),
    ],
    ids=["blocks behind a window", "another layer's cache", "bidirectional", "bidirectional in a window"],
)
def test_gemmas_attention_matches_the_reference(heads, lengths, case):
    results = (paged_attention(kernels, heads, lengths, padding=1, **case) for kernels in both(torch.float16, 14))
    assert_close(*results, **TOLERANCES[torch.float16])


@each_dtype
@pytest.mark.parametrize(
    "case",
    [
        partial(cases.scale, rows=2, width=1100),
        partial(cases.soft_cap, rows=3, width=1100),
        partial(cases.multiply, rows=2, width=1100, one_column=False, sigmoid=True),
        partial(cases.multiply, rows=2, width=75, one_column=True, sigmoid=False),
        partial(add_rms_norm, rows=2, width=75, adding=True, float32=True),
        partial(cases.norm_of_columns, rows=3, width=75),
    ],
    ids=lambda case: case.func.__name__,
)
def test_factors_and_caps_match_the_reference(dtype, case):
    assert_close(*map(case, both(dtype)), **TOLERANCES[dtype])


def test_a_full_decode_batch_is_not_shared_out_and_padding_rows_write_nowhere():
    case, (ours, reference) = (Heads(4, 2, 64), [5, 64, 66], [-1]), both(torch.float16)
    assert_close(
        paged_attention(ours, *case, padding=3), paged_attention(reference, *case), **TOLERANCES[torch.float16]
    )


def test_blocks_past_two_billion_elements_are_reached():
    """The cache's 8 GiB are reserved, and only its last blocks are touched."""
    heads, (ours, reference) = Heads(2, 1, 64), both(torch.float16)
    far = paged_attention(ours, heads, [40], [-1], first_block=2**31 // (BLOCK_SIZE * heads.size))
    assert_close(far, paged_attention(reference, heads, [40], [-1]), **TOLERANCES[torch.float16])


@pytest.mark.parametrize("width", [5, 319, 9000])
def test_sampling_picks_the_references_token_under_any_mix_of_filters(width):
    ours, reference = (sample(kernels, *varied_draws(24, width)) for kernels in both())
    assert ours == reference


def test_sampling_at_its_edges():
    logits = torch.full((7, 9000), -torch.inf)
    logits[:2, 5000:5100] = noise(100)
    logits[2, [4200, 105, 8999]] = 1
    logits[3:5, 0], logits[3, 8999], logits[4, 4100] = 0, torch.nan, torch.inf
    draws = [Draw(1, 0, 0, 1, 0), Draw(1, 0, 0, 1, 1 - 2**-24), *[Draw(0, 0, 0, 1, 0)] * 4, Draw(1, 0, 3, 0.5, 0.5)]
    assert sample(both()[0], logits, draws) == [5000, 5099, 105, *[NO_TOKEN] * 4]


@pytest.mark.parametrize(
    ("family", "config", "dtype", "tolerance"),
    [("qwen3", {"head_dim": 24}, torch.float32, 1e-4), ("mistral", {"sliding_window": 20}, torch.float16, 3e-2)],
)
def test_a_whole_model_generates_with_transformers_logprobs(tmp_path, monkeypatch, family, config, dtype, tolerance):
    monkeypatch.setattr("engine.loader.startup.open_device", interpreted(dtype))
    reference = load_reference(make_checkpoint(tmp_path, family, dtype="float16", **config))
    llm = LLM(tmp_path, max_num_batched_tokens=48, kv_cache_memory_bytes=2**20, **LOOPS["as on a GPU"])
    params = SamplingParams(seed=1, top_p=0.9, max_tokens=4, logprobs=10, ignore_eos=True)
    assert worst_logprob_error(reference, generate(llm, random_prompts([1, 30, 40]), params)) < tolerance


@pytest.mark.long
def test_a_rounded_model_has_the_logprobs_that_the_reference_kernels_give_it(tiny, monkeypatch):
    def logprobs():
        llm = LLM(tiny, kernels="reference", quantization="int4", max_num_seqs=1, max_model_len=16)
        (result,) = generate(llm, random_prompts([12]), SamplingParams(max_tokens=1, prompt_logprobs=0))
        return [one.logprob for row in result.prompt_logprobs[1:] for one in row.values()]

    expected = logprobs()
    monkeypatch.setattr("engine.loader.startup.open_device", interpreted(torch.float16))
    assert logprobs() == pytest.approx(expected, abs=3e-2)


def test_filters_and_a_thinking_budget_hold_in_overlapped_steps(tiny, monkeypatch):
    monkeypatch.setattr("engine.loader.startup.open_device", interpreted(torch.float32))
    llm = LLM(tiny, max_num_batched_tokens=48, kv_cache_memory_bytes=2**20, **LOOPS["as on a GPU"])
    filters = {"allowed_token_ids": make_tokenizer().encode("xz").ids, "bad_words": ["xx", "zz"]}
    params = SamplingParams(seed=1, max_tokens=5, thinking_token_budget=3, logprob_token_ids=[7], **filters)
    results = generate(llm, "<think>", params)
    assert results[0].outputs[0].text in ("xzx</", "zxz</") and 7 in results[0].outputs[0].logprobs[0]
    assert worst_logprob_error(load_reference(tiny), results) < 1e-4


def test_bidirectional_tokens_have_transformers_logprobs_also_after_a_cached_prefix(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.loader.startup.open_device", interpreted(torch.float32))
    oracle = Oracle(make_vision_checkpoint(tmp_path, "molmo2"))
    llm, cached = LLM(tmp_path, kv_cache_memory_bytes=2**20, max_model_len=128), []
    for content in ([clip(2, fps=1), "What?"], [clip(2, fps=1), "Then?"]):
        (result,) = llm.chat([user(*content)], SamplingParams(max_tokens=1, logprobs=10), use_tqdm=False)
        assert oracle.worst_error(oracle.inputs(content), result) < 2e-4
        cached.append(result.num_cached_tokens)
    assert cached == [0, 32]
