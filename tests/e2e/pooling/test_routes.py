"""What the pooling routes answer, against transformers on the same checkpoints."""

import base64
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.e2e.api.test_fuzzing import CHECKS, stored
from tests.e2e.service import ROOT, environment
from tests.pooling import LABELS, WIDTH, WINDOW

TEXTS = ["one two three", "hello, banana!", "the passage", "x"]
LONG = "one two " * WINDOW
CHAT = [{"role": "user", "content": "Hello"}]


@torch.no_grad()
def reference(folder, *texts, kind=AutoModelForSequenceClassification, **options):
    """The model's output for one text or one pair, and its token ids."""
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt", **options)
    return kind.from_pretrained(folder).eval()(**inputs)[0][0], inputs["input_ids"][0].tolist()


def mean(folders, text, **options):
    return reference(folders["embedder"], text, kind=AutoModel, **options)[0].mean(0).numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def post(service, path, model, **fields):
    response = service.http.post(path, json={"model": model, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def embed(service, given, **fields):
    return [one["embedding"] for one in post(service, "/v1/embeddings", "embedder", input=given, **fields)["data"]]


def refusal(service, path, model, **fields):
    response = service.http.post(path, json={"model": model, **fields})
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_the_sdk_gets_the_references_vectors_in_order_and_their_usage(service, folders):
    answer = service.sdk.embeddings.create(model="embedder", input=TEXTS)  # which asks for base64
    vectors = [one.embedding for one in answer.data]
    np.testing.assert_allclose(vectors, [unit(mean(folders, text)) for text in TEXTS], atol=1e-5)
    assert [one.index for one in answer.data] == [0, 1, 2, 3]
    assert embed(service, TEXTS) == vectors
    tokens = sum(len(reference(folders["embedder"], text, kind=AutoModel)[1]) for text in TEXTS)
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens, answer.model) == (tokens, tokens, "embedder")


def test_a_vector_is_the_same_alone_and_in_a_crowd(service):
    alone = [embed(service, text)[0] for text in TEXTS]
    with ThreadPoolExecutor(8) as pool:
        crowd = list(pool.map(lambda count: embed(service, TEXTS * count), [1, 2, 512, 3, 100, 1, 100, 100]))
    assert all(vectors == alone * (len(vectors) // len(TEXTS)) for vectors in crowd)


def test_each_setting_of_an_embedding_is_honoured(service, folders):
    raw = mean(folders, text := TEXTS[0])
    for fields, expected in [
        ({"dimensions": 8}, unit(raw[:8])),
        ({"use_activation": False}, raw),
        ({"prompt_name": "query"}, unit(mean(folders, f"query: {text}"))),
        ({"input_type": "passage"}, unit(mean(folders, f"passage: {text}"))),
        ({"add_special_tokens": False}, unit(mean(folders, text, add_special_tokens=False))),
        ({"truncate_prompt_tokens": 4}, unit(mean(folders, "one two"))),
        ({"truncate_prompt_tokens": 4, "truncation_side": "left"}, unit(mean(folders, "two three"))),
    ]:
        np.testing.assert_allclose(embed(service, text, **fields)[0], expected, atol=1e-5, err_msg=str(fields))
    (half,) = embed(service, text, encoding_format="base64", embed_dtype="float16", endianness="big")
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(half), ">f2"), unit(raw), atol=1e-3)
    for field, value in (("dimensions", WIDTH + 1), ("prompt_name", "other"), ("input_type", "other")):
        assert refusal(service, "/v1/embeddings", "embedder", input=text, **{field: value})["param"] == field


def test_text_over_the_window_is_refused_with_both_numbers_unless_it_is_to_be_cut(service, folders):
    for path, model, fields, name, tokens in [
        ("/v1/embeddings", "embedder", {"input": ["one", LONG]}, "input[1]", 2 * WINDOW + 2),
        ("/classify", "classifier", {"input": LONG}, "input[0]", 2 * WINDOW + 2),
        ("/rerank", "reranker", {"query": "one", "documents": ["one", "two", LONG]}, "documents[2]", 2 * WINDOW + 4),
        ("/v1/score", "reranker", {"text_1": "one", "text_2": LONG}, "text_2[0]", 2 * WINDOW + 4),
    ]:
        error = refusal(service, path, model, **fields)
        assert error["code"] == "context_length_exceeded"
        assert all(part in error["message"] for part in (name, f" {tokens} ", f" {WINDOW} ", "truncate_prompt_tokens"))
        assert post(service, path, model, **fields, truncate_prompt_tokens=-1)["usage"]["total_tokens"] >= WINDOW
    expected = unit(mean(folders, LONG, truncation=True))
    np.testing.assert_allclose(embed(service, LONG, truncate=True)[0], expected, atol=1e-5)


def test_token_ids_are_taken_only_from_a_client_that_knows_them(service):
    error = refusal(service, "/v1/embeddings", "embedder", input=[[4438, 656], [9026]], encoding_format="base64")
    assert "check_embedding_ctx_length=False" in error["message"]
    ids = post(service, "/tokenize", "embedder", prompt=TEXTS[0])["tokens"]
    as_text = embed(service, TEXTS[0])
    assert (
        embed(service, ids, add_special_tokens=False) == embed(service, [ids[1:-1]], add_special_tokens=True) == as_text
    )
    assert refusal(service, "/v1/embeddings", "embedder", input=[10**6], add_special_tokens=True)["param"] == "input"


def test_documents_are_ranked_and_scored_as_the_reference_scores_them(service, folders):
    scores = [reference(folders["reranker"], "one", text)[0].sigmoid().item() for text in TEXTS]
    best = sorted(range(len(TEXTS)), key=lambda index: -scores[index])
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        results = post(service, path, "reranker", query="one", documents=TEXTS, top_n=3)["results"]
        assert [(one["index"], one["document"]["text"]) for one in results] == [(i, TEXTS[i]) for i in best[:3]]
        assert [one["relevance_score"] for one in results] == pytest.approx([scores[i] for i in best[:3]], abs=1e-5)
    for path, fields in (("/v1/score", {"text_1": "one"}), ("/score", {"text_1": ["one"] * 4})):
        data = post(service, path, "reranker", text_2=TEXTS, **fields)["data"]
        assert [one["score"] for one in data] == pytest.approx(scores, abs=1e-5)


def test_an_embedder_scores_by_the_cosine(service):
    query, document = embed(service, "one", prompt_name="query") + embed(service, "two", prompt_name="passage")
    (result,) = post(service, "/v1/score", "embedder", queries="one", documents="two")["data"]
    assert result["score"] == pytest.approx(np.dot(query, document), abs=1e-5)


def test_texts_are_classified_as_the_reference_classifies_them(service, folders):
    for text, one in zip(TEXTS, post(service, "/classify", "classifier", input=TEXTS)["data"], strict=True):
        probs = reference(folders["classifier"], text)[0].softmax(-1)
        assert (one["label"], one["num_classes"]) == (LABELS[probs.argmax()], len(LABELS))
        assert one["probs"] == pytest.approx(probs.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("path", "model", "fields", "advice"),
    [
        ("/v1/chat/completions", "embedder", {"messages": CHAT}, "/v1/embeddings"),
        ("/v1/chat/completions", "reranker", {"messages": CHAT, "stream": True}, "/v1/rerank"),
        ("/v1/completions", "classifier", {"prompt": "Hello"}, "/classify"),
        ("/v1/responses", "embedder", {"input": "Hello"}, "/v1/embeddings"),
        ("/v1/messages", "embedder", {"messages": CHAT, "max_tokens": 1}, "/v1/embeddings"),
        ("/v1/messages/count_tokens", "embedder", {"messages": CHAT}, "/v1/embeddings"),
        ("/tokenize", "embedder", {"messages": CHAT}, "/v1/embeddings"),
        ("/v1/embeddings", "tiny", {"input": "Hello"}, "/v1/chat/completions"),
        ("/v1/embeddings", "embedder", {"messages": CHAT}, "/v1/chat/completions"),
        ("/v1/embeddings", "reranker", {"input": "Hello"}, "/v1/rerank"),
        ("/v2/rerank", "tiny", {"query": "a", "documents": ["b"]}, "/v1/chat/completions"),
        ("/v1/score", "classifier", {"queries": "a", "documents": "b"}, "/classify"),
        ("/classify", "embedder", {"input": "Hello"}, "/v1/embeddings"),
    ],
)
def test_a_request_for_another_kind_of_model_is_told_where_to_go(service, path, model, fields, advice):
    assert advice in refusal(service, path, model, **fields)["message"]


def test_each_model_lists_its_task(service):
    models = {one["id"]: one for one in service.http.get("/v1/models").json()["data"]}
    tasks = {"embedder": "embed", "reranker": "score", "classifier": "classify", "tiny": "generate"}
    assert {name: one["task"] for name, one in models.items()} == tasks
    facts = [models["embedder"][name] for name in ("dimensions", "max_model_len", "prompt_names")]
    assert facts == [WIDTH, WINDOW, ["query", "passage"]]


def test_the_banners_example_suits_the_first_model(service):
    command = shlex.split(next(line for line in service.log.splitlines() if "curl " in line))
    assert command[1] == f"{service.url}/v1/embeddings"
    assert len(service.http.post(command[1], content=command[-1]).json()["data"][0]["embedding"]) == WIDTH


def test_no_generated_request_gets_a_5xx_or_a_response_outside_the_schema(service, tmp_path):
    key = service.manage("key", "create", "fuzzing").strip()
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
        *(f"--header=Authorization: Bearer {key}", f"--checks={CHECKS},response_schema_conformance"),
        *("--suppress-health-check=all", "--request-timeout=60", "--no-shrink", "--generation-deterministic"),
        *("--phases=examples,fuzzing", "--max-examples=15"),
        "--include-path-regex=^/(v1/(embeddings|rerank|score|requests)|classify)$",
    ]
    models = {
        "/v1/embeddings": "embedder",
        "/v1/rerank": "reranker",
        "/v1/score": "reranker",
        "/classify": "classifier",
    }
    hooks = {"SCHEMATHESIS_HOOKS": "tests.e2e.fuzzing", "FUZZ_IDS": "{}", "FUZZ_MODELS": json.dumps(models)}
    env = environment(**hooks, PYTHONPATH=str(ROOT), PYTHONHASHSEED="0", no_proxy="127.0.0.1")
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    answered = {row["id"].split("-")[0] for row in stored(service.client(key)) if row["status"] == "completed"}
    assert answered == {"embd", "rerank", "score", "classify"}
