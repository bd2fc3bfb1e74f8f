"""Any process may be killed under load: it comes back, and no caller is left hanging or told half an answer."""

import signal
from contextlib import ExitStack

import httpx
import pytest

from tests.e2e.service import events, frozen

LONG = {"model": "tiny", "max_tokens": 800, "ignore_eos": True, "prompt": "Hello"}
BODIES = [
    LONG | {"temperature": 0},
    LONG | {"n": 2, "presence_penalty": 1, "repetition_penalty": 1.2, "stop": "banana banana banana"},
    LONG | {"prompt": ["one", "two"], "seed": 7, "logprobs": 1},
    LONG | {"prompt": "<think>", "thinking_token_budget": 700, "allowed_token_ids": [67, 68, 69], "bad_words": ["ab"]},
]


def open_streams(service, stack):
    """Each has begun, and is given as its first chunk and the rest."""
    ask = {"stream": True, "stream_options": {"include_usage": True}}
    with frozen(service.find("engine", "tiny")):  # so that they begin together
        responses = [stack.enter_context(service.http.stream("POST", "/v1/completions", json=b | ask)) for b in BODIES]
    return [(next(chunks), chunks) for chunks in map(events, responses)]


def calm_answer(service, body, request_id):
    return service.http.post("/v1/completions", json={"seed": service.stored(request_id)["seeds"][0]} | body).json()


# A node takes its worker along, and the cluster's chaos test kills a worker alone under streams.
@pytest.mark.parametrize("role", ["engine", pytest.param("worker", marks=pytest.mark.long), "node", "redis"])
def test_streams_carry_on_with_the_very_same_text_when_a_process_is_killed(service, role):
    engine, victim = (
        service.find("engine", "tiny"),
        service.find(role, "tiny" if role in ("engine", "worker") else None),
    )
    with ExitStack() as stack:
        streams = open_streams(service, stack)
        with frozen(engine):  # so that nothing finishes first
            background = service.http.post("/v1/completions", json=BODIES[0] | {"background": True}).json()
            victim.kill()
            late = service.http.post("/v1/completions", json=BODIES[0] | {"background": True}).json()
        received = [[first, *rest] for first, rest in streams]

    for body, (*chunks, usage, done) in zip(BODIES, received, strict=True):
        assert done == "[DONE]"
        calm = calm_answer(service, body, usage["id"])
        assert usage["usage"]["completion_tokens"] == calm["usage"]["completion_tokens"]
        assert service.stored(usage["id"])["response"]["choices"] == calm["choices"]
        for expected in calm["choices"]:
            pieces = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == expected["index"]]
            assert "".join(piece["text"] for piece in pieces) == expected["text"]
            assert [piece["finish_reason"] for piece in pieces if piece["finish_reason"]] == [expected["finish_reason"]]
        if role != "redis":
            assert service.stored(usage["id"])["attempts"] > 1
    greedy = service.stored(received[0][0]["id"])["response"]["choices"]
    for request in (background, late):
        assert service.wait_until_finished(request["id"])["response"]["choices"] == greedy
    assert victim.pid not in [process["pid"] for process in service.processes()]


def test_when_the_web_process_is_killed_its_streams_break_loudly_and_their_answers_can_be_fetched(service):
    engine, web = service.find("engine", "tiny"), service.find("web")
    with ExitStack() as stack:
        streams = open_streams(service, stack)
        with frozen(engine):
            web.kill()
            for _, rest in streams:
                with pytest.raises(httpx.TransportError):
                    list(rest)
    assert {service.wait_until_finished(first["id"])["status"] for first, _ in streams} == {"completed"}


def test_a_stopping_web_process_says_where_the_answer_will_be_and_cancels_nothing(service):
    engine, web = service.find("engine", "tiny"), service.find("web")
    with ExitStack() as stack:
        streams = open_streams(service, stack)
        with frozen(engine):
            web.send_signal(signal.SIGINT)
            for first, rest in streams:
                assert first["id"] in list(rest)[-1]["error"]["message"]
    web.wait(60)  # until then it may take a connection only to close it
    assert {service.wait_until_finished(first["id"])["status"] for first, _ in streams} == {"completed"}


def test_comments_keep_a_waiting_stream_alive(service):
    with (
        frozen(service.find("engine", "tiny")),
        service.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as response,
    ):
        assert next(response.iter_lines()) == ": waiting"
