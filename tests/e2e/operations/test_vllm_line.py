"""The service, started with a command line that was written for vLLM."""

import random

import psutil
from pytest import approx

from tests.e2e.asking import fitting
from tests.e2e.service import Service, events

KEYS = ("first-secret-of-the-line", "second-secret-of-the-line")
TOKEN = "hf_a-secret-for-the-hub"
ORIGIN = "https://app.example"
CONFIG = f"""
max_model_len: 64
tool-call-parser: hermes
enable-force-include-usage: true
enable-per-request-metrics: true
root-path: /api/
max-logprobs: -1
allowed-origins: [{ORIGIN}]
chat-template: "{{{{ word }}}}"
default-chat-template-kwargs:
  word: banana
"""


def check_metrics(client, body):
    whole = fitting("ChatCompletion", client.post("/v1/chat/completions", json=body).json())
    times = whole["metrics"]
    assert times["mean_itl_ms"] == times["generation_time_ms"] / 2
    assert times["tokens_per_second"] == approx(3000 / (times["time_to_first_token_ms"] + times["generation_time_ms"]))
    assert client.get(f"/v1/chat/completions/{whole['id']}").json()["metrics"] == times
    assert client.post("/v1/chat/completions", json=body | {"n": 2}).json()["metrics"] is None
    assert client.post("/v1/responses", json={"input": "Hello"}).json()["metrics"].keys() == times.keys()
    one_letter = {"max_tokens": 1, "stream": True, "guided_regex": "a+"}
    with client.stream("POST", "/v1/chat/completions", json=body | one_letter) as stream:
        *chunks, last, _ = events(stream)
    times = fitting("ChatCompletionChunk", last)["metrics"]
    assert times["time_to_first_content_token_ms"] == times["time_to_first_token_ms"]
    assert "mean_itl_ms" not in times and not any("metrics" in chunk for chunk in chunks)


def check_root_path(service, chat):
    assert service.http.post("/api/v1/chat/completions", json=chat).json()["object"] == "chat.completion"
    assert service.client().post("/api/v1/messages", json=chat).json()["error"]["type"] == "authentication_error"
    paths = {"/api/health": 200, "/api/models": 403, "/api/api/models": 403, "/apiv1/models": 404, "/api/admin/": 404}
    assert {path: service.client(KEYS[1]).get(path).status_code for path in paths} == paths


def check_logprobs(client, chat, vocab_size):
    asked = {"logprobs": True, "top_logprobs": -1, "prompt_logprobs": 30, "chat_template_kwargs": {"word": "a b c"}}
    answer = client.post("/v1/chat/completions", json=chat | asked).json()
    assert len(answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) >= vocab_size
    assert len(answer["prompt_logprobs"][1]) in (30, 31)
    asked = {"prompt": [1, 2], "echo": True, "logprobs": 2, "prompt_logprobs": -1}
    (choice,) = client.post("/v1/completions", json=asked).json()["choices"]
    assert len(choice["logprobs"]["top_logprobs"][1]) in (2, 3) and len(choice["prompt_logprobs"][1]) >= vocab_size
    too_much = client.post("/v1/completions", json=asked | {"prompt": [[1] * 1000] * 9})
    assert too_much.json()["error"]["param"] == "prompt_logprobs"


def test_a_line_written_for_vllm_works_and_its_secrets_go_no_further(checkpoint, tokenizer, tmp_path):
    (tmp_path / "serve.yaml").write_text(CONFIG)
    flags = [checkpoint, "--config", tmp_path / "serve.yaml", "--api-key", *KEYS, "--hf-token", TOKEN, "-tp", "1"]
    flags += ["--served_model_name", "a", "b", "--max-model-len=1K", "--seed", "7", "--return-tokens-as-token-ids"]
    with Service(tmp_path / "data", *flags, "--override-generation-config.max_new_tokens", "3") as service:
        assert service.http.get("/v1/models").status_code == 401
        service.http.headers["Authorization"] = f"Bearer {KEYS[0]}"
        second = service.wait_until_ready().client(KEYS[1])
        models = second.get("/v1/models", headers={"Origin": ORIGIN})
        assert [(model["id"], model["max_model_len"]) for model in models.json()["data"]] == [("a", 1024), ("b", 1024)]
        assert models.headers["Access-Control-Allow-Origin"] == ORIGIN

        chat, seeds = {"model": "b", "messages": [{"role": "user", "content": "Hello"}]}, random.Random(7)
        for _ in range(2):
            body = chat | {"max_tokens": 9, "ignore_eos": True}
            answer = second.post("/v1/chat/completions", json=body).json()
            assert (answer["model"], answer["usage"]["completion_tokens"]) == ("a", 3)
            seeded = second.post("/v1/chat/completions", json=body | {"seed": seeds.getrandbits(53)}).json()
            assert answer["choices"] == seeded["choices"]
        with second.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as stream:
            *chunks, _ = events(stream)
        assert all(chunk["usage"] for chunk in chunks) and chunks[-1]["usage"]["completion_tokens"] == 3
        for own, as_ids in (({}, True), ({"return_tokens_as_token_ids": False}, False)):
            (choice,) = second.post("/v1/chat/completions", json=body | own | {"logprobs": True}).json()["choices"]
            assert choice["logprobs"]["content"][0]["token"].startswith("token_id:") is as_ids
        for own, word in (({}, "banana"), ({"chat_template_kwargs": {"word": "seven"}}, "seven")):
            assert second.post("/tokenize", json=chat | own).json()["tokens"] == tokenizer.encode(word).ids

        check_metrics(second, body)
        check_root_path(service, chat)
        check_logprobs(second, chat, tokenizer.get_vocab_size())
        message = second.post("/v1/messages", json=body).json()
        assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("max_tokens", 3)

        children = psutil.Process(service.process.pid).children(recursive=True)
        visible = service.log + " ".join(word for child in children for word in child.cmdline())
        assert not any(secret in visible for secret in (*KEYS, TOKEN))
        assert service.find("engine").environ()["HF_TOKEN"] == TOKEN
        assert service.log.count("--tool-call-parser is ignored") == 1
