"""Aliases and accounts under real traffic, with a second model beside the shared service's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.batch_files import choices, ended, jsonl, results, submit
from tests.checkpoints import make_checkpoint
from tests.e2e.browser import MARKUP, follow, logged_in, press, watched_page
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import events, frozen, wait_for

STREAMS = 16
SHORT = {"prompt": "Hello", "max_tokens": 12, "ignore_eos": True, "temperature": 0}
MESSAGES = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": SHORT,
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def operator(shared_service, tmp_path_factory):
    """An operator's client, once the model "second" is ready."""
    operator = shared_service.client(shared_service.manage("key", "create", "an operator", "--operator").strip())
    fields = {"name": "second", "source": str(make_checkpoint(tmp_path_factory.mktemp("second"), seed=1))}
    second = operator.post("/api/models", json=fields | {"output_price": 1000}).json()
    shared_service.wait_until_ready("second")
    yield operator
    operator.delete(f"/api/models/{second['id']}").raise_for_status()


@pytest.fixture
def alias(operator):
    """Gives the path of the alias "chat", which leads to "tiny"."""
    path = f"/api/aliases/{operator.post('/api/aliases', json={'name': 'chat', 'model': 'tiny'}).json()['id']}"
    yield path
    operator.delete(path)


def streamed(client, body):
    """Returns the model that a whole stream names, and its text."""
    with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        *chunks, last = events(response)
    assert last == "[DONE]", last
    (model,) = {chunk["model"] for chunk in chunks}
    return model, "".join(chunk["choices"][0]["text"] for chunk in chunks)


def test_an_alias_is_moved_and_moved_back_under_16_streams(service, operator, alias):
    calm = {streamed(service.http, SHORT | {"model": name}) for name in ("tiny", "second")}
    app = service.client(operator.post("/api/keys", json={"name": "app", "allowed_models": ["chat"]}).json()["key"])
    answers, stop = [[] for _ in range(STREAMS)], threading.Event()

    def keep_streaming(own):
        while not stop.is_set():
            own.append(streamed(app, SHORT | {"model": "chat"}))

    def all_hear_from(model):
        wait_for(lambda: any(task.done() for task in tasks) or all(own and own[-1][0] == model for own in answers))

    with ThreadPoolExecutor(STREAMS) as pool:
        tasks = [pool.submit(keep_streaming, own) for own in answers]
        try:
            all_hear_from("tiny")
            operator.patch(alias, json={"model": "second"}).raise_for_status()
            all_hear_from("second")
            operator.post(f"{alias}/undo").raise_for_status()
            all_hear_from("tiny")
        finally:
            stop.set()
    assert [task.result() for task in tasks] == [None] * STREAMS
    assert len({text for _, text in calm}) == 2 and all(set(own) == calm for own in answers)
    [key_id] = {key["id"] for key in operator.get("/api/keys").json()["data"] if key["allowed_models"] == ["chat"]}
    usage = {line["model"]: line for line in operator.get(f"/api/usage?by=model&key={key_id}").json()["data"]}
    counts = {name: sum(model == name for own in answers for model, _ in own) for name in ("tiny", "second")}
    assert {name: line["requests"] for name, line in usage.items()} == counts
    assert (usage["tiny"]["cost"], usage["second"]["cost"]) == (0, pytest.approx(counts["second"] * 0.012))


def test_every_route_takes_an_alias(service, operator, alias):
    operator.patch(alias, json={"model": "second"})
    for route, body in ROUTES.items():
        response = service.http.post(route, json=body | {"model": "chat"})
        stored = service.stored(response.headers["x-request-id"])
        assert (response.json()["model"], stored["model"], stored["alias"]) == ("second", "second", "chat")
    for route, body in {
        "/tokenize": {"prompt": "Hello"},
        "/detokenize": {"tokens": [5]},
        "/v1/messages/count_tokens": {"messages": MESSAGES},
    }.items():
        direct, aliased = (service.http.post(route, json=body | {"model": name}) for name in ("second", "chat"))
        assert (aliased.status_code, aliased.json()) == (200, direct.json())
    assert service.http.get("/tokenizer_info?model=chat").status_code == 200 and service.is_ready("chat")
    assert service.sdk.models.retrieve("chat").max_model_len == service.sdk.models.retrieve("second").max_model_len
    assert [chat.model for chat in service.sdk.chat.completions.list(model="chat")] == ["second"]
    batch = ended(service.sdk, submit(service.sdk, jsonl([SHORT | {"model": "chat"}])))
    assert results(service.sdk, batch.output_file_id)[0]["response"]["body"]["model"] == "second"


def test_a_key_that_stores_no_content_leaves_none_in_the_data_folder_or_the_log(service, operator):
    private = "xyzzy-private"
    app = service.client(operator.post("/api/keys", json={"name": "clinic", "store_no_content": True}).json()["key"])
    for route, body in ROUTES.items():
        asked = {"prompt": private, "echo": True} if "prompt" in body else {"input": private}
        asked = {"messages": [{"role": "user", "content": private}]} if "messages" in body else asked
        answer = app.post(route, json=body | asked | {"model": "tiny", "store": True}).raise_for_status().json()
        assert not answer.get("store") and app.get(f"/v1/requests/{answer['id']}").json()["request"] is None
    with app.stream("POST", "/v1/completions", json=ENDLESS | {"prompt": private, "stream": True}) as response:
        next(events(response))  # and then it hangs up
    sdk = service.sdk.with_options(api_key=app.headers["authorization"].removeprefix("Bearer "))
    batch = ended(sdk, submit(sdk, jsonl([SHORT | {"model": "tiny", "prompt": private, "echo": True}])))
    assert choices(results(sdk, batch.output_file_id)[0])[0]["text"].startswith(private)
    assert sdk.files.retrieve(batch.output_file_id).expires_at < batch.completed_at + 3600
    sdk.files.delete(batch.output_file_id)

    def is_anywhere():
        try:
            return any(private.encode() in path.read_bytes() for path in service.data_dir.rglob("*") if path.is_file())
        except FileNotFoundError:
            return True

    wait_for(lambda: not is_anywhere(), "the text to be gone")
    assert private not in service.log


def test_the_console_moves_an_alias_and_rotates_a_teams_key(service, operator):
    with logged_in(service) as context, watched_page(context, service) as page:
        page.goto("/admin/registry/alias/")
        follow(page, "Create an alias")
        page.get_by_label("Name").fill(MARKUP)
        page.locator("[name=model]").select_option("tiny")
        press(page, "Save")
        page.locator("[name=model]").select_option("second")
        press(page, "Save")
        press(page, "Undo")
        expect(page.locator("#answering")).to_have_text("tiny")
        operator.delete(f"/api/aliases/{operator.get('/api/aliases').json()['data'][0]['id']}")

        page.goto("/admin/accounts/team/")
        follow(page, "Create a team")
        page.get_by_label("Name").fill(MARKUP)
        press(page, "Save")
        follow(page, "Create a key")
        page.get_by_label("Name").fill("imported")
        page.get_by_label("Secret").fill("token-abc123")
        press(page, "Save")
        key = operator.get("/api/keys").json()["data"][-1]
        page.goto(f"/admin/accounts/apikey/{key['id']}/change/")
        follow(page, "Rotate")
        page.get_by_label("The old secret").select_option(label="Works for another hour")
        press(page, "Rotate")
        secrets = ("token-abc123", page.locator("#new-key").inner_text())
    assert key["team"] and [service.client(one).get("/v1/models").status_code for one in secrets] == [200, 200]


def test_a_stream_that_waits_for_a_model_which_is_stopped_gets_the_fallbacks_answer(service, operator, alias):
    """It is the last, since it leaves "second" stopped."""
    calm = streamed(service.http, SHORT | {"model": "tiny"})
    operator.patch(alias, json={"model": "second", "fallback": "tiny"})
    [(pk,)] = service.sql("SELECT id FROM registry_servedmodel WHERE name = 'second'")
    with ThreadPoolExecutor() as pool, frozen(service.find("worker", "second")):
        answer = pool.submit(streamed, service.http, SHORT | {"model": "chat"})
        wait_for(lambda: answer.done() or service.sql("SELECT id FROM jobs_request WHERE status = 'queued'"))
        operator.post(f"/api/models/{pk}/stop")
        assert answer.result() == calm
