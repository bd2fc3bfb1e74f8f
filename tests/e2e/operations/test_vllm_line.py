"""The service, started with a command line that was written for vLLM."""

import random

import psutil

from tests.e2e.service import Service, events

KEYS = ("first-secret-of-the-line", "second-secret-of-the-line")
TOKEN = "hf_a-secret-for-the-hub"
ORIGIN = "https://app.example"
CONFIG = f"""
max_model_len: 64
tool-call-parser: hermes
enable-force-include-usage: true
allowed-origins: [{ORIGIN}]
chat-template: "{{{{ word }}}}"
default-chat-template-kwargs:
  word: banana
"""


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

        children = psutil.Process(service.process.pid).children(recursive=True)
        visible = service.log + " ".join(word for child in children for word in child.cmdline())
        assert not any(secret in visible for secret in (*KEYS, TOKEN))
        assert service.find("engine").environ()["HF_TOKEN"] == TOKEN
        assert service.log.count("--tool-call-parser is ignored") == 1
