"""Requests as rows: reading, cancelling, deleting and repeating them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

from tests.e2e.conftest import ENDLESS
from tests.e2e.service import events, frozen, wait_for

TEXT = {"model": "tiny", "prompt": "Hello", "max_tokens": 8, "ignore_eos": True}


def create(client, body=TEXT, **headers):
    return client.post("/v1/completions", json=body, headers={k.replace("_", "-"): v for k, v in headers.items()})


def newest(service):
    return next(iter(service.http.get("/v1/requests?limit=1").json()["data"]), None)


def engine_comes_to_rest(service):
    engine = service.find("engine", "tiny")
    return wait_for(lambda: engine.cpu_percent(interval=0.3) == 0, "the engine to rest")


def test_a_request_is_stored_with_its_answer_before_the_reply_is_sent(service):
    response = create(service.http)
    stored = service.stored(response.headers["x-request-id"])
    assert (stored["object"], stored["model"], stored["status"]) == ("request", "tiny", "completed")
    assert (stored["request"], stored["response"], stored["error"]) == (TEXT, response.json(), None)
    assert stored["created_at"] <= stored["started_at"] <= stored["first_token_at"] <= stored["finished_at"]


def test_a_stream_is_stored_before_its_last_chunk_is_sent(service):
    with service.http.stream("POST", "/v1/completions", json=TEXT | {"stream": True}) as response:
        text = ""
        for chunk in events(response):
            text += chunk["choices"][0]["text"]
            if chunk["choices"][0]["finish_reason"]:
                break
        assert service.stored(chunk["id"])["response"]["choices"][0]["text"] == text


def test_a_key_sees_only_its_own_requests(service):
    route, stranger = f"/v1/requests/{create(service.http).json()['id']}", service.new_client()
    responses = [stranger.get(route), stranger.delete(route), stranger.post(f"{route}/cancel")]
    assert [response.status_code for response in responses] == [404, 404, 404]
    empty = {"object": "list", "data": [], "has_more": False, "first_id": None, "last_id": None}
    assert stranger.get("/v1/requests").json() == empty
    assert service.http.get(route).status_code == 200


def test_requests_are_listed_newest_first_a_page_at_a_time(service):
    client = service.new_client()
    ids = [create(client).json()["id"] for _ in range(4)][::-1]
    first = client.get("/v1/requests", params={"limit": 2}).json()
    second = client.get("/v1/requests", params={"limit": 2, "after": first["last_id"]}).json()
    assert [row["id"] for row in first["data"] + second["data"]] == ids
    assert (first["first_id"], first["has_more"], second["has_more"]) == (ids[0], True, False)


def test_hanging_up_on_a_stream_stops_it_and_keeps_its_usage(service):
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        chunk = next(events(response))
    stored = service.wait_until_finished(chunk["id"])
    assert stored["status"] == "cancelled"
    assert 0 < stored["response"]["usage"]["completion_tokens"] < ENDLESS["max_tokens"]
    assert stored["response"]["choices"][0]["text"].startswith(chunk["choices"][0]["text"])
    assert engine_comes_to_rest(service)


def test_hanging_up_on_an_unstreamed_request_stops_it_too(service):
    body, address = json.dumps(ENDLESS | {"user": "hangs up"}), urlsplit(service.url)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {service.key}\r\n"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        row = wait_for(lambda: (r := newest(service)) and r["request"] == json.loads(body) and r["started_at"] and r)
        create(service.http)  # by the end of this one, the first has tokens too
    stored = service.wait_until_finished(row["id"])
    assert stored["status"] == "cancelled"
    assert 0 < stored["usage"]["completion_tokens"] < ENDLESS["max_tokens"]
    assert engine_comes_to_rest(service)


def test_cancelling_ends_an_open_stream_with_an_error_and_keeps_its_text(service):
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        chunks = events(response)
        first = next(chunks)
        assert service.http.post(f"/v1/requests/{first['id']}/cancel").json()["id"] == first["id"]
        *middle, last = chunks
    stored = service.stored(first["id"])
    assert (last["error"]["code"], stored["status"]) == ("request_cancelled", "cancelled")
    assert stored["response"]["choices"][0]["text"].startswith(
        "".join(c["choices"][0]["text"] for c in [first, *middle])
    )


def test_cancelling_a_finished_request_changes_nothing(service):
    before = service.stored(create(service.http).json()["id"])
    assert service.http.post(f"/v1/requests/{before['id']}/cancel").json() == before


def test_a_background_request_is_accepted_at_once_and_polled(service):
    accepted = create(service.http, TEXT | {"background": True, "seed": 3})
    assert (accepted.status_code, accepted.json()["status"], accepted.json()["response"]) == (202, "queued", None)
    stored = service.wait_until_finished(accepted.json()["id"])
    assert stored["response"]["choices"] == create(service.http, TEXT | {"seed": 3}).json()["choices"]


def test_deleting_a_running_request_stops_it_and_removes_it(service):
    request_id = create(service.http, ENDLESS | {"background": True}).json()["id"]
    wait_for(lambda: service.stored(request_id)["started_at"])
    assert service.http.delete(f"/v1/requests/{request_id}").json()["deleted"] is True
    assert service.http.get(f"/v1/requests/{request_id}").status_code == 404
    assert engine_comes_to_rest(service)


def test_content_that_is_not_to_be_stored_is_erased_and_its_usage_kept(service):
    private = {"prompt": "a private matter", "store": False}
    delivered = create(service.http, TEXT | private).json()
    stored = service.stored(delivered["id"])
    assert (stored["request"], stored["response"], stored["usage"]) == (None, None, delivered["usage"])
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | private | {"stream": True}) as response:
        abandoned = next(events(response))["id"]
    wait_for(lambda: service.stored(abandoned)["request"] is None)
    rows = service.sql(f"SELECT * FROM jobs_request WHERE id IN ('{delivered['id']}', '{abandoned}')")
    assert len(rows) == 2 and "a private matter" not in repr(rows) + service.log


def test_repeats_under_one_idempotency_key_get_one_answer(service):
    with ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(lambda _: create(service.http, Idempotency_Key="once").json(), range(6))
    assert others == [first] * 5
    assert create(service.http, Idempotency_Key="once").json() == first
    assert create(service.http, TEXT | {"prompt": "another"}, Idempotency_Key="once").status_code == 422
    assert create(service.new_client(), Idempotency_Key="once").json()["id"] != first["id"]
    assert create(service.http, TEXT | {"store": False}, Idempotency_Key="other").status_code == 400


def test_a_repeated_stream_replays_the_first_answer(service):
    def text():
        *chunks, _ = events(create(service.http, TEXT | {"stream": True}, Idempotency_Key="streamed"))
        return chunks[0]["id"], "".join(chunk["choices"][0]["text"] for chunk in chunks)

    assert text() == text()


def test_a_page_of_large_requests_ends_early_and_the_next_carries_on(service):
    client = service.new_client()
    ids = [create(client, TEXT | {"metadata": "x" * 2**21}).json()["id"] for _ in range(3)][::-1]
    first = client.get("/v1/requests").json()
    second = client.get("/v1/requests", params={"after": first["last_id"]}).json()
    assert [[row["id"] for row in page["data"]] for page in (first, second)] == [ids[:2], ids[2:]]
    assert (first["has_more"], second["has_more"]) == (True, False)


def test_a_repeat_that_is_waiting_gets_the_whole_answer_though_the_first_client_hangs_up(service):
    body, headers = ENDLESS | {"max_tokens": 3000, "stream": True}, {"Idempotency-Key": "handed over"}
    with ExitStack() as first, ExitStack() as second:
        response = first.enter_context(service.http.stream("POST", "/v1/completions", json=body, headers=headers))
        chunks = events(response)
        request_id = next(chunks)["id"]
        with frozen(service.find("engine", "tiny")):
            repeat = second.enter_context(service.http.stream("POST", "/v1/completions", json=body, headers=headers))
            first.close()
            assert service.stored(request_id)["status"] == "running"
        assert list(events(repeat))[-1] == "[DONE]"
    assert service.stored(request_id)["usage"]["completion_tokens"] == 3000
