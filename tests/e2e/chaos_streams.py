"""The chaos test's clients of Responses and Messages. Each returns its tokens, and what a calm run must repeat."""

import re
from contextlib import suppress

import httpx

from tests.e2e.service import events, wait_for

ASK = {"model": "tiny", "stream": True, "temperature": 0}
OWN = re.compile(r"[0-9a-f]{32}")  # in a request's id, and in those of its items


def response_events(service, name):
    """Whatever dies, it carries on after the last event that it has. Only until it has one does it ask again."""
    body = ASK | {"input": "Hello", "max_output_tokens": 300, "ignore_eos": True, "user": name}
    received = []

    def read():
        if received:
            url, after = f"/v1/responses/{received[0]['response']['id']}", received[-1]["sequence_number"]
            call = service.http.stream("GET", url, params={"stream": "true", "starting_after": after})
        else:
            call = service.http.stream("POST", "/v1/responses", json=body, headers={"Idempotency-Key": name})
        with suppress(httpx.TransportError), call as response:
            assert response.status_code == 200, response.read()
            received.extend(events(response))
            assert received[-1]["type"] == "response.incomplete", received[-1]
        return received and received[-1]["type"] == "response.incomplete"

    wait_for(read, "the stream's end")
    tokens = received[-1]["response"]["usage"]["output_tokens"]
    return tokens, [
        OWN.sub("", str(event | {"response": event.get("response", {}).get("output")})) for event in received
    ]


def message_text(service, name):
    """The death of its web process breaks it, and then a repeat gets the same request's answer."""
    body = ASK | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 300, "metadata": {"user_id": name}}

    def read():
        call = service.http.stream("POST", "/v1/messages", json=body, headers={"Idempotency-Key": name})
        with suppress(httpx.TransportError), call as response:
            assert response.status_code == 200, response.read()
            return list(events(response))

    *before, last, stop = wait_for(read, "the stream's end")
    assert stop["type"] == "message_stop", stop
    text = "".join(event["delta"]["text"] for event in before if event["type"] == "content_block_delta")
    return last["usage"]["output_tokens"], (text, last["delta"]["stop_reason"])
