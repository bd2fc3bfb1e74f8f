"""Tokenizing, the window and truncation."""

import random
from functools import partial

import numpy as np
import pytest
from tokenizers import Tokenizer

from engine import EngineConfig, InvalidRequest
from engine.loader.preflight import resolve_model
from engine.prompts import PoolingBuilder
from engine.types import MAX_POOLING_INPUTS
from tests.pooling import WINDOW, make_embedder, make_reranker


def builder_of(folder):
    return PoolingBuilder(resolve_model(EngineConfig(model=str(folder))).info("cpu", WINDOW, 1))


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return builder_of(make_embedder(tmp_path_factory.mktemp("embedder")))


def ids_of(inputs):
    return np.frombuffer(inputs.token_ids, np.int32).tolist()


def test_the_tokenizers_own_truncation_and_padding_do_not_apply(builder):
    inputs = builder.from_texts("embed", ["", "a", "a " * (WINDOW - 2)])
    assert (inputs.lengths, inputs.truncated) == ((2, 3, WINDOW), 0)


def test_text_over_the_window_is_refused_with_both_numbers_and_the_way_out(builder):
    with pytest.raises(InvalidRequest, match=r"input\[1\] .* 65 tokens.* 64 tokens.*truncate_prompt_tokens") as error:
        builder.from_texts("embed", ["a", "a " * (WINDOW - 1)])
    assert error.value.code == "context_length_exceeded"
    with pytest.raises(InvalidRequest, match="at least"):
        builder.from_texts("embed", ["a " * 10**6])


@pytest.mark.parametrize(("side", "kept"), [("right", "one two"), ("left", "three the")])
def test_a_huge_text_is_cut_as_a_short_one_is(builder, side, kept):
    texts = ["one two " + filler + "three the" for filler in ("a " * 99, "a " * 10**6, " " * 10**6)]
    inputs = builder.from_texts("embed", texts, truncate_prompt_tokens=4, truncation_side=side)
    assert (ids_of(inputs), inputs.truncated) == (ids_of(builder.from_texts("embed", [kept] * 3)), 3)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_pairs_are_framed_and_cut_as_the_tokenizer_would(tmp_path, family):
    builder, rng = builder_of(make_reranker(tmp_path, family)), random.Random(0)
    theirs = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    theirs.no_padding()
    for _ in range(300):
        query, document = (" ".join(rng.choices("abcdef", k=rng.randint(1, 50))) for _ in range(2))
        limit, side = rng.randint(6, WINDOW), rng.choice(["left", "right"])
        theirs.enable_truncation(limit, direction=side)
        expected = theirs.encode(query, document)
        inputs = builder.from_pairs([query], [document], truncate_prompt_tokens=limit, truncation_side=side)
        assert (ids_of(inputs), list(inputs.type_ids or bytes(inputs.tokens))) == (expected.ids, expected.type_ids)
    limited = builder.from_pairs(["a b c"], ["d e f", "g"], max_tokens_per_query=1, max_tokens_per_doc=2)
    assert ids_of(limited) == ids_of(builder.from_pairs(["a"], ["d e", "g"]))


@pytest.mark.parametrize("make", [make_embedder, make_reranker])
@pytest.mark.parametrize(("side", "query", "document"), [("right", "a b", "d"), ("left", "b c", "f")])
def test_a_querys_limit_neither_counts_nor_cuts_its_instruction(tmp_path, make, side, query, document):
    build = partial(builder_of(make(tmp_path)).from_pairs, instruction="one two three ")
    limited = build(["a b c"], ["d e f"], max_tokens_per_query=2, max_tokens_per_doc=1, truncation_side=side)
    assert ids_of(limited) == ids_of(build([query], [document]))


def test_token_ids_must_say_whether_they_need_special_tokens(builder):
    with pytest.raises(InvalidRequest, match="check_embedding_ctx_length=False"):
        builder.from_ids("embed", [[5]], add_special_tokens=None)
    assert ids_of(builder.from_ids("embed", [[5]], add_special_tokens=True)) == [2, 5, 3]
    assert ids_of(builder.from_ids("embed", [[5]], add_special_tokens=False)) == [5]


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda b: b.from_texts("embed", []), "1 to"),
        (lambda b: b.from_texts("embed", ["a"] * (MAX_POOLING_INPUTS + 1)), "1 to"),
        (lambda b: b.from_texts("embed", ["\ud800"]), "surrogate"),
        (lambda b: b.from_texts("embed", [""], add_special_tokens=False), "empty"),
        (lambda b: b.from_texts("embed", ["a"], prompt_name="other"), "prompt_name"),
        (lambda b: b.from_texts("embed", ["a"], truncate_prompt_tokens=2), "at least 3"),
        (lambda b: b.from_texts("embed", ["a"], truncate_prompt_tokens=WINDOW + 1), "from 1 to"),
        (lambda b: b.from_ids("embed", [[2**40]], add_special_tokens=True), "token id"),
        (lambda b: b.from_ids("embed", [[True]], add_special_tokens=True), "integer"),
        (lambda b: b.from_pairs(["a"], ["a"], instruction="a" * 5000), "instruction"),
        (lambda b: b.from_pairs(["a", "b"], ["a", "b", "c"]), "2 queries and 3 documents"),
    ],
)
def test_bad_inputs_are_refused_by_name(builder, build, named):
    with pytest.raises(InvalidRequest, match=named):
        build(builder)
