"""The pooling routes' bodies and answers, with no model."""

import base64
import random
import struct

import msgspec
import pytest
import torch

from engine.types import MAX_POOLING_INPUTS, InvalidRequest
from inference_site.batches.lines import find_endpoint
from inference_site.jobs.models import Request
from inference_site.jobs.pooling import Pooled
from inference_site.jobs.spec import RequestSpec
from inference_site.protocols.table import ENDPOINTS, PROTOCOLS

BODIES = {
    "embedding": {"input": "a"},
    "classification": {"input": ["a"]},
    "rerank": {"query": "q", "documents": ["a", "b", "c"]},
    "score": {"queries": "q", "documents": ["a", "b", "c"]},
}


def parsed(kind, **fields):
    return PROTOCOLS[kind].parse(BODIES[kind] | fields)


def rendered(kind, values, width, **fields):
    pooled = Pooled(struct.pack(f"<{len(values)}f", *values), width)
    row = Request(id="an-id", spec=parsed(kind, **fields).spec, pooled=pooled)
    return msgspec.json.decode(msgspec.json.encode(PROTOCOLS[kind].render(row)))


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("embedding", {"input": []}, "input"),
        ("embedding", {"input": ["a", 1], "add_special_tokens": True}, "input"),
        ("embedding", {"input": ["a", [1]], "add_special_tokens": True}, "input"),
        ("embedding", {"input": [[1, 2]]}, "input"),
        ("classification", {"input": [1, 2]}, "input"),
        ("embedding", {"input": [1], "add_special_tokens": True, "prompt_name": "query"}, "prompt_name"),
        ("embedding", {"input": ["a"] * (MAX_POOLING_INPUTS + 1)}, "input"),
        ("embedding", {"input": [{"role": "user", "content": "a"}]}, "input"),
        ("embedding", {"prompt_name": "query", "input_type": "passage"}, "input_type"),
        ("embedding", {"dimensions": 0}, "dimensions"),
        ("embedding", {"encoding_format": "bytes"}, "encoding_format"),
        ("embedding", {"normalize": False}, "normalize"),
        ("embedding", {"normalized": False}, "normalized"),
        ("embedding", {"output_dimension": 8}, "output_dimension"),
        ("embedding", {"output_dtype": "int8"}, "output_dtype"),
        ("embedding", {"embedding_type": "binary"}, "embedding_type"),
        ("embedding", {"truncate": True, "truncation_direction": "Left"}, "truncation_direction"),
        ("rerank", {"raw_scores": True}, "raw_scores"),
        ("rerank", {"top_k": 1}, "top_k"),
        ("embedding", {"task": "retrieval.query"}, "task"),
        ("embedding", {"padding": "max_length"}, "padding"),
        ("embedding", {"stream": True}, "stream"),
        ("embedding", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("embedding", {"background": True, "store": False}, "background"),
        ("rerank", {"documents": []}, "documents"),
        ("rerank", {"documents": ["a", {"title": "b"}]}, "documents[1]"),
        ("rerank", {"documents": [{"text": "a", "image": "b"}]}, "documents"),
        ("rerank", {"query": {"content": [{"type": "image_url", "image_url": {"url": "a"}}]}}, "query.content"),
        ("rerank", {"query": "q" * 10_000, "documents": ["a"] * 10_000}, "documents"),
        ("rerank", {"rank_fields": ["title"]}, "rank_fields"),
        ("rerank", {"chat_template_kwargs": {"other": 1}}, "chat_template_kwargs"),
        ("score", {"queries": ["a", "b"]}, "queries"),
        ("score", {"text_1": "a"}, "queries"),
        ("score", {"documents": None}, "queries"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kind, fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        parsed(kind, **fields)
    assert refusal.value.param == param


def test_every_spelling_of_pairs_gives_one_spec():
    wrapped = ["a", {"text": "b"}, {"content": [{"type": "text", "text": "c"}]}]
    expected = parsed("score", instruction="Judge.").spec.pooling
    assert parsed("rerank", query={"text": "q"}, documents=wrapped, instruction="Judge.").spec.pooling == expected
    for first, second in (("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items")):
        body = {first: ["q"], second: wrapped, "chat_template_kwargs": {"instruction": "Judge."}}
        assert PROTOCOLS["score"].parse(body).spec.pooling == expected


def test_digits_stay_text_and_a_spec_is_stored_without_sampling_settings():
    spec = parsed("embedding", input=["1", "2"], dimensions="8").spec
    assert (spec.pooling.inputs, spec.pooling.params.dimensions) == (["1", "2"], 8)
    assert b"temperature" not in (stored := msgspec.json.encode(spec))
    assert msgspec.json.decode(stored, type=RequestSpec) == spec


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("endianness", ["native", "big"])
def test_base64_has_the_bytes_that_torch_rounds_to(dtype, endianness):
    draw = random.Random(0)
    values = [draw.gauss(0, 1) * 10 ** draw.randint(-9, 6) for _ in range(997)] + [65519, -65520, 1 + 2**-8]
    answer = rendered("embedding", values, 500, encoding_format="base64", embed_dtype=dtype, endianness=endianness)
    expected = torch.tensor(values).to(getattr(torch, dtype))
    expected = expected.view(torch.int32 if dtype == "float32" else torch.int16).numpy()
    expected = expected.byteswap() if endianness == "big" else expected
    assert b"".join(base64.b64decode(one["embedding"]) for one in answer["data"]) == expected.tobytes()


def test_a_ranking_keeps_ties_in_order_and_can_leave_the_documents_out():
    results = rendered("rerank", [0.25, 0.5, 0.25], 1, top_n=9, return_documents=False)["results"]
    assert results == [{"index": index, "relevance_score": score} for index, score in ((1, 0.5), (0, 0.25), (2, 0.25))]


def test_a_batch_may_name_an_endpoint_by_any_of_its_paths():
    for protocol in PROTOCOLS.values():
        for path in (protocol.path, protocol.path.removeprefix("/v1"), *protocol.other_paths):
            assert find_endpoint(path, ENDPOINTS) == protocol.path
    assert find_endpoint("/v2/embeddings", ENDPOINTS) is None
