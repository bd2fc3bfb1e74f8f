"""Requests through a pooled model's engine, here and in its own process."""

import random
from array import array
from itertools import chain

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineConfig, InvalidRequest, PoolingParams, SamplingParams, open_engine
from engine.prompts import PoolingBuilder
from engine.types import EngineRequest, PoolingInputs, PoolingRequest, Prompt
from tests.engine.pooling.comparing import QUERY, TEXTS, classify, embed, load, score
from tests.pooling import WIDTH, WINDOW, make_classifier, make_embedder, make_reranker
from workers.ipc.engine_host import EngineHost
from workers.ipc.messages import Add, Load, Loaded, LoadFailed, Pool, RequestRejected, Stepped


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_embedder(tmp_path_factory.mktemp("embedder"))


def inputs_of(*lists):
    return PoolingInputs(token_ids=array("i", chain(*lists)).tobytes(), lengths=tuple(map(len, lists)))


def drain(engine):
    deltas = []
    while engine.has_work:
        deltas += engine.step()
    return deltas


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(
    ("make", "family"),
    [(make_embedder, "bert"), (make_classifier, "modernbert"), (make_embedder, "qwen3"), (make_reranker, "roberta")],
)
def test_a_result_is_the_same_alone_and_in_a_crowd(tmp_path, make, family, quantization):
    """In the crowd, long inputs also run a layer at a time, with others between and some aborted."""
    settings, rng = {"model": str(make(tmp_path, family)), "quantization": quantization}, random.Random(0)
    alone, crowd = (open_engine(EngineConfig(**settings, max_num_batched_tokens=rows)) for rows in (256, 24))
    texts = [rng.choices(range(100), k=rng.choice([1, 3, 7, 11, 33, WINDOW])) for _ in range(48)]
    expected = []
    for ids in texts:
        alone.add(PoolingRequest("", inputs_of(ids)))
        expected.append(drain(alone)[0].pooled)
    for engine in (alone, crowd):
        deltas = []
        for start in range(0, 48, 4):
            inputs = inputs_of(*texts[start : start + 4])
            engine.add(PoolingRequest(str(start), inputs, owner=rng.choice("ab"), low_priority=start % 12 == 0))
            engine.add(PoolingRequest("doomed", inputs_of(texts[0] + [5] * (WINDOW - len(texts[0])), [5]), owner="c"))
            deltas += engine.step() if engine is crowd else []
            engine.abort("doomed")
        results = {delta.request_id: delta.pooled for delta in deltas + drain(engine)}
        assert b"".join(results[str(start)] for start in range(0, 48, 4)) == b"".join(expected)


def test_an_aborted_request_gets_one_delta(embedder):
    engine = open_engine(EngineConfig(model=str(embedder), max_num_batched_tokens=4))
    engine.add(request := PoolingRequest("a", inputs_of([5] * 4, [6] * 4)))
    with pytest.raises(InvalidRequest, match="in use"):
        engine.add(request)
    assert engine.step() == []
    engine.abort("a")
    engine.abort("a")
    assert [(delta.finish_reason, delta.pooled) for delta in drain(engine)] == [("abort", b"")]


def test_inputs_that_the_kernels_could_not_read_are_refused(embedder):
    engine, short = open_engine(EngineConfig(model=str(embedder))), PoolingInputs(token_ids=bytes(4), lengths=(2,))
    for inputs in (inputs_of([10**6]), inputs_of([-1]), inputs_of([5], []), inputs_of([5] * (WINDOW + 1)), short):
        with pytest.raises(InvalidRequest):
            engine.add(PoolingRequest("a", inputs))
    assert not engine.has_work


def test_a_value_that_is_not_finite_fails_only_its_own_request(tmp_path):
    weights = {name: one.clone() for name, one in load_file(make_embedder(tmp_path) / "model.safetensors").items()}
    weights["embeddings.word_embeddings.weight"][9] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    engine = open_engine(EngineConfig(model=str(tmp_path)))
    for name, ids in {"before": [5], "damaged": [5, 9], "after": [5, 6, 7]}.items():
        engine.add(PoolingRequest(name, inputs_of(ids)))
    reasons = {delta.request_id: delta.finish_reason for delta in drain(engine)}
    assert reasons == {"before": "stop", "damaged": "error", "after": "stop"}


def test_the_engines_process_answers_and_refuses(embedder):
    host = EngineHost("embedder")
    try:
        host.send(Load(EngineConfig(model=str(embedder))))
        reports = host.reports()
        info = next(one for one in reports if isinstance(one, Loaded | LoadFailed)).info
        host.send(Add(EngineRequest("chat", Prompt((5,)), SamplingParams())))
        assert isinstance(refusal := next(reports), RequestRejected) and refusal.code == "wrong_task"
        host.send(Pool(PoolingRequest("a", inputs := PoolingBuilder(info).from_texts("embed", TEXTS))))
        assert isinstance(report := next(reports), Stepped)
    finally:
        host.kill()
    assert report.deltas[0].pooled == embed(load(embedder)).tobytes()
    assert (report.stats.step_tokens, list(report.stats.scheduled)) == ([inputs.tokens], ["a"])


def test_the_offline_interface_takes_vllms_prompts_and_settings(embedder):
    llm = load(embedder)
    (first,) = llm.embed(TEXTS[1], use_tqdm=False)
    ids, vector = first.prompt_token_ids, np.array(first.outputs.embedding, np.float32)
    assert (first.outputs.hidden_size, first.finished, llm.embed([], use_tqdm=False)) == (WIDTH, True, [])
    assert (embed(llm, [{"prompt": TEXTS[1]}, {"prompt_token_ids": ids}, ids, TEXTS[1]]) == vector).all()
    assert (embed(llm, ids[1:-1], tokenization_kwargs={"add_special_tokens": True}) == vector).all()
    settings = [PoolingParams(dimensions=4), PoolingParams(use_activation=False)]
    cut, raw = (one.outputs.embedding for one in llm.embed([ids, ids], pooling_params=settings, use_tqdm=False))
    np.testing.assert_allclose(cut, vector[:4] / np.linalg.norm(vector[:4]), atol=1e-6)
    assert np.linalg.norm(raw) > 2
    assert (embed(llm, TEXTS * 300) == np.tile(embed(llm), (300, 1))).all()
    np.testing.assert_allclose(score(llm, TEXTS, TEXTS), 1, atol=1e-6)
    with pytest.raises(InvalidRequest, match=r"prompts\[600\] is too long"):
        embed(llm, ["a"] * 600 + ["a " * 99])
    with pytest.raises(InvalidRequest, match=f"dimensions is 33, and .* only {WIDTH}"):
        embed(llm, pooling_params=PoolingParams(dimensions=33))


def test_a_model_says_what_it_is_for(embedder, tiny, tmp_path):
    llm, reranker, generator = load(embedder), load(make_reranker(tmp_path)), load(tiny)
    for ask, kind in [
        (lambda: llm.generate(QUERY), "an embedding model, and can't generate"),
        (lambda: llm.chat([{"role": "user", "content": QUERY}]), "an embedding model, and can't generate"),
        (lambda: classify(llm), "an embedding model, and can't classify"),
        (lambda: embed(reranker), "a reranker, and can't make embeddings"),
        (lambda: embed(generator), "a generative model, and can't make embeddings"),
        (lambda: score(generator), "a generative model, and can't score"),
    ]:
        with pytest.raises(InvalidRequest, match=kind):
            ask()
