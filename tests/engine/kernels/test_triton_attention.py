"""How attention's work is shared out, its FP8 cache and its tuned tiles, under Triton's interpreter."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from engine import LoadError
from engine.bench import cases
from engine.bench.layouts import random_weight
from engine.bench.operand_cases import mix_experts
from engine.kernels.interface import AttentionOptions, Heads, KvScales, Span, Step
from tests.engine.kernels.interpreting import MARKS, both

shares = pytest.importorskip("engine.kernels.gpu.attention.shares")
properties = pytest.importorskip("engine.kernels.gpu.properties")
pytestmark = MARKS

E4M3, E5M2, HALF = torch.float8_e4m3fn, torch.float8_e5m2, {"atol": 4e-3, "rtol": 4e-3}


def planned(spans, wanted, rows=(1, 4), window=0):
    """Returns each span's number of shares, once the plan has been found whole and within its buffers."""
    counts, items, firsts = (torch.full((n,), -7, dtype=torch.int32) for n in (2, 3 * (len(spans) + wanted), wanted))
    given = torch.tensor(spans, dtype=torch.int32)
    shares.plan_shares[1,](given, counts, items, firsts, len(spans), wanted, *rows, window, 64)
    (used, split), items = counts.tolist(), items.view(-1, 3).tolist()
    found = Counter(span for span, _, _ in items[:used])
    assert items[:used] == [[span, share, count] for span, count in found.items() for share in range(count)]
    assert found.keys() == {i for i, span in enumerate(spans) if rows[0] <= span.rows <= rows[1]}
    assert firsts[:split].tolist() == [i for i, (_, share, count) in enumerate(items[:used]) if not share and count > 1]
    assert all(count == 1 for _, _, count in items[wanted:used]) and split <= wanted // 2
    return found


def test_one_long_context_among_short_ones_is_shared_out_over_the_card():
    """An L4 has 58 multiprocessors, which 29 items of eight KV heads fill."""
    spans = [Span(row, 1, 100_000 if row == 5 else 300, 0) for row in range(32)]
    assert planned(spans, 29) == dict.fromkeys(range(32), 1) | {5: 26}
    assert set(planned(spans, 29, window=256).values()) == {1}
    assert planned(spans[4:6], 500) == {0: 1, 1: 64} and planned(spans[:1], 500) == {0: 5}


def test_no_share_is_much_longer_than_an_even_part_of_the_work():
    for chance in map(random.Random, range(12)):
        count, wanted = chance.choice([1, 3, 9, 40, 300]), chance.choice([1, 2, 7, 29, 64])
        spans = [Span(0, chance.choice([0, 1, 1, 3, 9]), int(2 ** chance.uniform(0, 24)), 0) for _ in range(count)]
        found = planned(spans, wanted)
        lengths = {i: spans[i].first_position + spans[i].rows for i in found}
        assert all(lengths[i] / found[i] <= max(2 * sum(lengths.values()) / wanted, 64) for i in found)


def test_decodes_beside_a_prompt_keep_low_tiles_and_a_steps_plan_is_made_once():
    heads, (kernels, _) = Heads(4, 1, 16), both(torch.float16, processors=2)
    spans = [Span(0, 1, 200, 0), Span(1, 32, 0, 0), Span(33, 1, 3, 0), Span(34, 4, 32, 0), Span(0, 0, 0, 0)]
    step = Step(*[None] * 4, cases.ints(kernels, spans), cases.ints(kernels, [0] * 7))
    qkv, cache = cases.noise(39, heads.qkv_width).half(), kernels.new_cache(1, heads, 1)[0]
    kernels.paged_attention(qkv, step, cache, cases.PLAIN, qkv.new_empty(39, 64))
    low, tall = plans = list(step.plans.values())
    assert [set(one.items[: 3 * one.totals[0] : 3].tolist()) for one in (low, tall)] == [{0, 2, 3}, {1}]
    kernels.paged_attention(qkv, step, cache, cases.PLAIN, qkv.new_empty(39, 64))
    assert all(a is b for a, b in zip(step.plans.values(), plans, strict=True)) and not replace(step).plans


def test_split_and_whole_spans_of_both_heights_match_the_reference_in_one_step():
    tiles = {"attention prompt 128x16 16-bit": {"rows": 32}}
    ours, reference = both(torch.float16, processors=6, tiles=tiles)
    case = {"heads": Heads(2, 1, 16), "lengths": [3, 150, 131], "cuts": [130], "padding": 1}
    case["options"] = AttentionOptions(sinks=cases.noise(2))
    assert ours.span_rows(case["heads"]) == 16
    assert_close(cases.paged_attention(ours, **case), cases.paged_attention(reference, **case), **HALF)


@pytest.mark.parametrize("cache_dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("scale", [1, 0.037])
def test_every_value_is_stored_as_the_nearest_fp8_and_none_as_nan(cache_dtype, scale):
    values, largest = cases.every_float16(), torch.finfo(cache_dtype).max
    ours, reference = (cases.cached_values(k, values, KvScales(9, scale)) for k in both(cache_dtype=cache_dtype))
    assert torch.equal(ours, reference) and ours.isfinite().all()
    assert torch.equal(ours[beyond := values.abs() / scale > largest], values[beyond].sign() * largest)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "generation", "scales", "case"),
    [
        (torch.float16, E4M3, 8, KvScales(0.004, 30), {"options": AttentionOptions(20, soft_cap=1.5)}),
        (torch.float16, E4M3, 9, KvScales(0.02, 0.01), {"value_norm": True, "shared": True}),
        (torch.float32, E4M3, 8, KvScales(), {}),
        (torch.bfloat16, E5M2, 8, KvScales(2, 0.5), {"options": AttentionOptions(sinks=cases.noise(4))}),
    ],
    ids=["saturated keys and subnormal values", "converted by the card", "float32", "bfloat16"],
)
def test_attention_over_an_fp8_cache_matches_the_reference(dtype, cache_dtype, generation, scales, case):
    ours, reference = (
        cases.paged_attention(kernels, Heads(4, 2, 24), [1, 70], [-1], scales=scales, padding=1, **case)
        for kernels in both(dtype, 3, generation, cache_dtype)
    )
    if dtype == torch.bfloat16:  # the interpreter truncates to it, so some keys land on the next FP8 value
        assert (ours - reference).norm() / reference.norm() < 0.05
    else:
        assert_close(ours, reference, **HALF)


def test_products_and_experts_are_right_with_tuned_tiles():
    changes = {"outputs": 32, "warps": 4}
    tiles = {"product 8 rows 4-bit": changes | {"per_processor": 16, "fewest_strips": 2}}
    (ours, reference) = both(torch.float16, 2, tiles=tiles | {"experts 16 rows 16-bit": changes})
    weight = random_weight("q4_k", 200, 512)
    assert ours.pack(weight).weight._tilings[0].outputs == 32
    assert_close(cases.linear(ours, weight, 3), cases.linear(reference, weight, 3), atol=2e-2, rtol=2e-2)
    assert_close(mix_experts(ours, 2), mix_experts(reference, 2), atol=2e-2, rtol=2e-2)


def test_tuned_tiles_are_kept_for_each_card(tmp_path):
    file = tmp_path / "tuned.json"
    assert properties.read_tuned(file) == {}
    for card, name, changes in [("H100", "product a", {"warps": 4}), ("L4", "experts b", {"stages": 2})] * 2:
        properties.write_tuned(file, card, name, changes)
    properties.write_tuned(file, "L4", "experts b", {})
    assert properties.read_tuned(file) == {"H100": {"product a": {"warps": 4}}, "L4": {}}


@pytest.mark.parametrize("entry", [{"outputs": 256}, {"outputs": 32.0}, {"rows": 16}, [], None])
def test_tiles_that_a_kernel_is_not_right_with_are_refused(tmp_path, entry):
    (file := tmp_path / "tuned.json").write_text("{" if entry is None else json.dumps({"L4": {"product a": entry}}))
    with pytest.raises(LoadError, match=r"tuned\.json"):
        properties.read_tuned(file)
