"""Bad input gets OpenAI's error object, a 4xx and the field's name, and disturbs nothing."""

import json

import openai
import pytest

from tests.e2e.conftest import CONTEXT, ENDLESS
from tests.e2e.service import events
from tests.media import data_url, encoded, picture, serving

TEXT = {"model": "tiny", "prompt": "Hello"}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}]}


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["param"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (TEXT | {"model": "absent"}, 404, "model"),
        (TEXT | {"temperature": 2.5}, 400, "temperature"),
        (TEXT | {"temperature": float("nan")}, 400, "temperature"),
        (TEXT | {"prompt": ""}, 400, "prompt"),
        (TEXT | {"prompt": "half \ud83d"}, 400, "prompt"),
        (TEXT | {"prompt": [1, 10**6]}, 400, "prompt"),
        (TEXT | {"prompt": [[1], [10**6]]}, 400, "prompt"),
        (TEXT | {"stop_token_ids": [10**6]}, 400, "stop_token_ids"),
        (TEXT | {"logit_bias": {"1000000": 1}}, 400, "logit_bias"),
        (TEXT | {"guided_regex": "("}, 400, "guided_regex"),
        (TEXT | {"structured_outputs": {"grammar": "root ::= absent"}}, 400, "structured_outputs"),
        (TEXT | {"prompt": [5] * 500, "n": 128, "prompt_logprobs": 20}, 400, "prompt_logprobs"),
        (CHAT | {"chat_template_kwargs": {"messages": []}}, 400, "chat_template_kwargs"),
        (CHAT | {"messages": [{"role": "user", "content": "x" * CONTEXT}]}, 400, "messages"),
    ],
)
def test_a_bad_field_is_refused_by_name_before_any_stream_starts(service, body, status, param, stream):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    assert refusal(service.http.post(route, content=json.dumps(body | {"stream": stream}))) == (status, param)


def test_a_prompt_over_the_context_is_told_both_numbers(service):
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT + 5} tokens.*{CONTEXT} tokens") as raised:
        service.sdk.post("/completions", body=TEXT | {"prompt": [5] * (CONTEXT + 5)}, cast_to=object)
    assert raised.value.code == "context_length_exceeded"
    assert "prompt is too long" in raised.value.message, "LangChain looks for these words"
    assert "model's maximum context length is" in raised.value.message, "and LiteLLM for these"


@pytest.mark.parametrize("raw", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=lambda raw: raw[:4])
def test_a_body_that_is_no_json_object_is_refused(service, raw):
    assert refusal(service.http.post("/v1/completions", content=raw)) == (400, None)


def test_an_oversized_body_is_refused_whether_or_not_it_declares_its_length(service):
    megabytes = [b" " * 2**20] * 9
    assert refusal(service.http.post("/v1/completions", content=b"".join(megabytes))) == (413, None)
    assert refusal(service.http.post("/v1/completions", content=iter(megabytes))) == (413, None)


def test_only_media_with_a_good_key_may_make_a_chat_larger(service):
    large = json.dumps(CHAT | {"user": "data:" + "x" * 9 * 2**20})
    assert refusal(service.http.post("/v1/chat/completions", content=large)) == (413, None)
    assert refusal(service.client("sk-wrong").post("/v1/chat/completions", content=large)) == (401, None)
    assert refusal(service.http.post("/v1/chat/completions", content=iter([b" " * 2**20] * 101))) == (413, None)


def test_a_large_body_within_the_limit_is_served(service):
    assert service.http.post("/v1/completions", json=TEXT | {"user": "x" * 2**22}).status_code == 200


def test_a_text_model_refuses_media_by_name_and_fetches_none(service):
    with serving({}) as site:
        for url in (data_url(encoded(picture(20, 10))), site.url("/a.png")):
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            response = service.http.post("/v1/chat/completions", json=CHAT | {"messages": messages})
            assert refusal(response) == (400, "messages[0].content[0]")
    assert not site.hits


@pytest.mark.parametrize("key", [None, "sk-wrong"])
@pytest.mark.parametrize(
    "call", ["POST /v1/completions", "GET /v1/models", "GET /v1/requests", "POST /v1/requests/x/cancel"]
)
def test_the_api_needs_a_good_key(service, key, call):
    response = service.client(key).request(*call.split(), json=TEXT)
    assert refusal(response) == (401, None)
    assert response.headers["www-authenticate"] == "Bearer"


def test_the_probes_need_no_key(service):
    statuses = [service.client().get(path).status_code for path in ("/health", "/ready", "/ready?model=absent")]
    assert statuses == [200, 200, 503]


@pytest.mark.parametrize(
    ("call", "status", "param"),
    [
        ("POST /v1/moderations", 404, None),
        ("POST /chat/completions", 404, None),
        ("GET /v1/completions", 405, None),
        ("DELETE /v1/models", 405, None),
        ("GET /v1/models/absent", 404, "model"),
        pytest.param("GET /v1/requests?" + "a=1&" * 1100, 400, None, id="too many parameters"),
        ("GET /v1/requests?limit=0", 400, "limit"),
        ("GET /v1/requests?limit=many", 400, "limit"),
        ("GET /v1/requests?after=absent", 400, "after"),
    ],
)
def test_a_wrong_route_method_or_query_gets_the_same_error_object(service, call, status, param):
    assert refusal(service.http.request(*call.split())) == (status, param)


def test_refusals_leave_a_running_stream_alone(service):
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        chunks = events(response)
        request_id = next(chunks)["id"]
        assert service.http.post("/v1/completions", json=TEXT | {"prompt": [10**6]}).status_code == 400
        assert all(next(chunks)["choices"] for _ in range(200))
        assert (service.stored(request_id)["status"], service.stored(request_id)["attempts"]) == ("running", 1)
