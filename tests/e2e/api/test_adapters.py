"""LoRA adapters through HTTP, on a base that was started with no setting for them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from playwright.sync_api import expect

from tests.adapters import make_adapter
from tests.batch_files import choices, ended, jsonl, results, submit
from tests.checkpoints import edit_json
from tests.e2e.asking import answer, stream
from tests.e2e.browser import MARKUP, follow, logged_in, press, watched_page
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import events, wait_for

PROMPT = list(range(5, 300)) + list(range(5, 50))  # more than one step's tokens
SCORED = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0, "return_token_ids": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    """Each one's folder and peft's model."""
    root, kinds = tmp_path_factory.mktemp("adapters"), {"one": {}, "two": {"r": 24, "use_rslora": True, "seed": 2}}
    return {name: (root / name, make_adapter(checkpoint, root / name, **kind)) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def operator(shared_service, adapters):
    secret = shared_service.manage("key", "create", "adapters", "--operator").strip()
    with shared_service.wait_until_ready().client(secret) as client:
        engine = shared_service.find("engine").pid
        for name, (folder, _) in adapters.items():
            said = client.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})
            assert said.text == f"Success: LoRA adapter '{name}' added successfully."
        yield client
        for adapter in client.get("/api/adapters").json()["data"]:
            client.delete(f"/api/adapters/{adapter['id']}").raise_for_status()
        assert shared_service.find("engine").pid == engine


def scored(service, model, **more):
    result = answer(service, SCORED | {"model": model, "ignore_eos": True} | more)
    return result, result["choices"][0]["token_ids"], result["choices"][0]["logprobs"]["token_logprobs"]


def test_answers_match_peft_and_are_the_same_in_a_crowd_with_a_warm_cache_and_in_a_batch(service, operator, adapters):
    names = ["tiny", *adapters]
    alone = {name: scored(service, name, cache_salt="lora") for name in names}
    assert [one[0]["usage"]["prompt_tokens_details"]["cached_tokens"] for one in alone.values()] == [0, 0, 0]
    assert len({one[0]["system_fingerprint"] for one in alone.values()}) == 3
    for name, (_, reference) in adapters.items():
        result, tokens, logprobs = alone[name]
        expected = reference(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -8:].log_softmax(-1)
        assert logprobs == pytest.approx(expected[range(8), tokens].tolist(), abs=2e-4) and result["model"] == name
    with ThreadPoolExecutor(6) as pool:
        crowd = list(
            pool.map(lambda name, salt: scored(service, name, cache_salt=salt), names * 2, ["lora", "new"] * 3)
        )
    assert [one[1:] for one in crowd] == [alone[name][1:] for name in names * 2]
    assert crowd[2][0]["usage"]["prompt_tokens_details"]["cached_tokens"]
    batch = ended(service.sdk, submit(service.sdk, jsonl([SCORED | {"model": n, "ignore_eos": True} for n in names])))
    rows = [choices(row)[0]["logprobs"]["token_logprobs"] for row in results(service.sdk, batch.output_file_id)]
    assert rows == [alone[name][2] for name in names]


def test_every_route_keys_and_usage_know_an_adapter_by_its_name(service, operator):
    key = operator.post("/api/keys", json={"name": "only one", "allowed_models": ["one"]}).json()
    chat, greedy = {"model": "one", "messages": HELLO, "max_tokens": 6}, {"temperature": 0}
    text = answer(service, chat | greedy)["choices"][0]["message"]["content"]
    assert text != answer(service, chat | greedy | {"model": "tiny"})["choices"][0]["message"]["content"]
    assert "".join(one["choices"][0]["delta"].get("content") or "" for one in stream(service, chat | greedy)) == text
    with service.client(key["key"]) as client:
        assert [(one["id"], one["parent"]) for one in client.get("/v1/models").json()["data"]] == [("one", "tiny")]
        message = client.post("/v1/messages", json=chat | greedy).json()
        body = {"model": "one", "input": "Hello", "max_output_tokens": 6} | greedy
        response = client.post("/v1/responses", json=body).json()
        assert (message["model"], message["content"][0]["text"]) == ("one", text)
        assert (response["model"], response["output"][0]["content"][0]["text"]) == ("one", text)
        assert client.get(f"/v1/requests/{response['id']}").json()["model"] == "one"
        assert client.post("/tokenize", json={"model": "one", "prompt": "Hello"}).json()["count"]
        assert client.post("/v1/embeddings", json={"model": "one", "input": "a"}).status_code == 400
        for other in ("tiny", "two"):
            assert client.post("/v1/chat/completions", json=chat | {"model": other}).status_code == 403
        assert client.post("/v1/unload_lora_adapter", json={"lora_name": "one"}).status_code == 403
    usage = operator.get("/api/usage", params={"key": key["id"]}).json()["data"]
    assert [(row["model"], row["requests"]) for row in usage] == [("one", 2)]


def test_a_damaged_adapter_fails_alone_and_a_removed_one_finishes_its_stream(service, operator, adapters, tmp_path):
    folder = shutil.copytree(adapters["one"][0], tmp_path / "passing")
    added = operator.post("/api/adapters", json={"name": "passing", "source": str(folder)}).json()
    assert (added["model"], added["found"]["rank"]) == ("tiny", 4)
    weights, short = folder / "adapter_model.safetensors", {"model": "passing", "prompt": "Hi", "max_tokens": 1}
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-9])
    failed = service.http.post("/v1/completions", json=short)
    assert failed.status_code == 503 and str(folder) not in failed.text
    assert "damaged" in operator.get(f"/api/adapters/{added['id']}").json()["problem"]
    assert answer(service, short | {"model": "one"})
    weights.write_bytes(whole)
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "passing", "stream": True}) as running:
        chunks = events(running)
        first = next(chunks)
        assert not operator.get(f"/api/adapters/{added['id']}").json()["problem"]
        assert operator.post("/v1/unload_lora_adapter", json={"lora_name": "passing"}).status_code == 200
        assert service.http.post("/v1/completions", json=short).status_code == 404
        assert all(next(chunks)["choices"][0]["finish_reason"] is None for _ in range(20))
        assert service.stored(first["id"])["status"] == "running"
    service.wait_until_finished(first["id"])


@pytest.mark.long
def test_an_operator_adds_tries_and_deletes_an_adapter_in_the_console(service, operator, adapters, tmp_path):
    folder = shutil.copytree(adapters["two"][0], tmp_path / "tuned")
    edit_json(folder / "adapter_config.json", use_dora=True)
    with logged_in(service) as context, watched_page(context, service) as page:
        page.goto("/admin/registry/adapter/")
        follow(page, "Add an adapter")
        page.get_by_label("Served name").fill(MARKUP)
        page.get_by_label("Base model").select_option(label="tiny")
        page.get_by_label("Hub id or folder").fill(str(folder))
        press(page, "Save")
        expect(page.get_by_text("It wasn't added: The adapter sets use_dora")).to_be_visible()
        edit_json(folder / "adapter_config.json", use_dora=False)
        press(page, "Save")
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#rank")).to_have_text("24")
        press(page, "Check again")
        expect(page.get_by_text("It was read again")).to_be_visible()
        own = page.url
        follow(page, "Try it")
        expect(page.locator("select#model")).to_have_value(MARKUP)
        assert scored(service, MARKUP)[1:] == scored(service, "two")[1:]
        page.goto(own)
        follow(page, "Delete")
        press(page, "Yes")
        wait_for(lambda: MARKUP not in [one.id for one in service.sdk.models.list()], "its removal")
