"""The Responses API, through OpenAI's SDK and the whole stack."""

import json
from itertools import islice
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from tests.batch_files import ended, jsonl, results, submit
from tests.checkpoints import EOS
from tests.e2e.asking import fitting
from tests.e2e.protocols.conftest import CONTEXT
from tests.e2e.service import events, frozen, wait_for
from tests.e2e.thinker import favouring
from tests.replies import DIGIT, record

ROUTE = "/v1/responses"
ASK = {"model": "tiny", "input": "Hello", "max_output_tokens": 20, "seed": 1}
LONG = ASK | {"max_output_tokens": 1500, "ignore_eos": True}
ENDLESS = LONG | {"max_output_tokens": 30000}
ADD = {"type": "function", "name": "add", "parameters": record(a=DIGIT, b=DIGIT), "strict": True}
SUMS = {"type": "namespace", "name": "sums", "description": "Arithmetic.", "tools": [ADD]}
RUN = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "regex", "definition": "ls|pwd"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": record(a=DIGIT)}
THINKING = {"reasoning": {"effort": "low"}, "thinking_token_budget": 8, **favouring("a", 20)}
ONE_CALL = {"tools": [ADD], "tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 2000}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]


def create(service, body):
    response = service.http.post(ROUTE, json=body)
    assert response.status_code == 200, response.text
    fitting("ResponseRequest", body)
    Response.model_validate(response.json(), strict=True)
    return fitting("ResponseObject", response.json())


def streamed(service, body):
    with service.http.stream("POST", ROUTE, json=body | {"stream": True}) as response:
        sent = list(events(response))
    for event in sent[:8] + sent[-8:]:
        EVENT.validate_python(fitting("ResponseEvent", event), strict=True)
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    return sent


def resumed(service, response_id, after=None):
    query = {"stream": "true"} | ({} if after is None else {"starting_after": after})
    with service.http.stream("GET", f"{ROUTE}/{response_id}", params=query) as response:
        assert response.status_code == 200, response.read()
        yield from events(response)


def without_ids(output):
    return [{name: one for name, one in item.items() if name not in ("id", "call_id")} for item in output]


def prompt_of(service, response):
    ((stored,),) = service.sql(f"SELECT prompt_tokens FROM jobs_request WHERE id = '{response['id']}'")
    assert stored == response["usage"]["input_tokens"]
    return stored, without_ids(response["output"])


@pytest.mark.parametrize(
    ("fields", "types"),
    [
        ({"include": ["message.output_text.logprobs"], "top_logprobs": 2}, ["message"]),
        ({"logit_bias": {EOS: 100}}, ["message"]),
        (ONE_CALL, ["function_call"]),
        (ONE_CALL | THINKING, ["reasoning", "function_call"]),
        (ONE_CALL | THINKING | {"include_reasoning": False}, ["function_call"]),
        (ONE_CALL | {"tools": [SUMS]}, ["function_call"]),
        (ONE_CALL | {"tools": [RUN]}, ["custom_tool_call"]),
        (ONE_CALL | {"tools": [SEARCH]}, ["tool_search_call"]),
    ],
)
def test_a_stream_ends_in_the_whole_answer_and_can_be_read_again_from_any_event(service, fields, types):
    body = json.loads(json.dumps(ASK | fields))
    whole, sent = create(service, body), streamed(service, body)
    last = sent[-1]["response"]
    assert [item["type"] for item in whole["output"]] == types
    assert without_ids(last["output"]) == without_ids(whole["output"])
    assert [event["item"] for event in sent if event["type"] == "response.output_item.done"] == last["output"]
    assert (sent[-1]["type"], service.http.get(f"{ROUTE}/{last['id']}").json()) == (f"response.{whole['status']}", last)
    assert list(resumed(service, last["id"])) == sent
    assert list(resumed(service, last["id"], 3)) == sent[4:]
    call = whole["output"][-1]
    if call["type"] == "custom_tool_call":
        assert (call["name"], call["input"] in ("ls", "pwd")) == ("run", True)
    elif call["type"] == "function_call":
        assert (call["name"], call.get("namespace")) == ("add", "sums" if "sums" in str(body) else None)


def test_logprobs_are_those_of_the_chat(service):
    choice = {"structured_outputs": {"choice": ["one two three"]}, "top_logprobs": 2}
    (part,) = create(service, ASK | choice)["output"][0]["content"]
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "seed": 1, "logprobs": True}
    scored = service.http.post("/v1/chat/completions", json=chat | choice).json()["choices"][0]["logprobs"]["content"]
    assert "".join(one["token"] for one in part["logprobs"]) == part["text"] == "one two three"
    assert part["logprobs"] == scored[: len(part["logprobs"])]


def test_the_sdk_parses_a_pydantic_model_streamed_or_not(service):
    ask = {"model": "tiny", "input": "Hello", "text_format": Pet, "extra_body": {"seed": 1}}
    pet = service.sdk.responses.parse(**ask).output_parsed
    with service.sdk.responses.stream(**ask) as helper:
        assert helper.get_final_response().output_parsed == pet
    assert isinstance(pet, Pet)


def test_a_tool_loop_is_one_prompt_whether_it_sends_items_references_or_the_previous_id(service):
    first = create(service, ASK | ONE_CALL | THINKING | {"instructions": "Only the first turn has these."})
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Seven."}
    question, ask = {"role": "user", "content": "Hello"}, ASK | {"tools": [ADD], "instructions": "Be brief."}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    second = create(service, ask | {"previous_response_id": first["id"], "input": [result]})
    listed = list(service.sdk.responses.input_items.list(second["id"], order="asc", limit=3))
    assert [item.type for item in listed] == ["message", "reasoning", "function_call", "function_call_output"]
    again = [pydantic.TypeAdapter(ResponseItem).validate_python(item.to_dict()).to_dict() for item in listed]
    for items in ([question, *first["output"], result], [question, *references, result], again):
        assert prompt_of(service, create(service, ask | {"input": items})) == prompt_of(service, second)


def test_a_call_that_was_cut_short_is_never_given_as_complete(service):
    body = (
        ASK | ONE_CALL | {"tools": [ADD | {"parameters": record(a={"const": "long " * 99})}], "max_output_tokens": 60}
    )
    whole, last = create(service, body), streamed(service, body)[-1]["response"]
    assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["type"] for item in whole["output"]] == ["message"]
    assert [(item["type"], item["status"]) for item in last["output"]] == [("function_call", "incomplete")]


def test_a_background_response_is_polled_cancelled_and_deleted(service):
    responses = service.sdk.responses
    begun = create(service, ENDLESS | {"background": True})
    assert (begun["status"], begun["output"]) == ("queued", [])
    assert any(event["type"] == "response.output_text.delta" for event in islice(resumed(service, begun["id"]), 6))
    assert responses.retrieve(begun["id"]).status == "in_progress"
    with pytest.raises(openai.BadRequestError, match="running"):
        responses.create(model="tiny", input="More", previous_response_id=begun["id"])
    cancelled = responses.cancel(begun["id"])
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
    *sent, error, last = resumed(service, begun["id"])
    assert "".join(event.get("delta", "") for event in sent) == cancelled.output_text
    assert (error["code"], last["response"]["status"]) == ("request_cancelled", "cancelled")
    responses.delete(begun["id"])
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(begun["id"])


def test_a_background_stream_outlives_its_connection_and_is_resumed_while_it_runs(service):
    with service.http.stream("POST", ROUTE, json=ENDLESS | {"background": True, "stream": True}) as response:
        seen = list(islice(events(response), 40))
    response_id = seen[0]["response"]["id"]
    assert [event["type"] for event in seen[:3]] == ["response.created", "response.queued", "response.in_progress"]
    assert list(islice(resumed(service, response_id, 19), 100))[:20] == seen[20:]
    with service.sdk.responses.stream(response_id=response_id, starting_after=39) as helper:
        assert next(iter(helper)).sequence_number == 40
    row = service.stored(response_id)
    assert (row["status"], row["attempts"]) == ("running", 1)
    service.sdk.responses.cancel(response_id)


def test_a_stream_that_is_resumed_while_its_first_client_still_reads_reaches_both_whole(service):
    with service.http.stream("POST", ROUTE, json=LONG | {"stream": True}) as response:
        first = events(response)
        seen = list(islice(first, 10))
        second = list(resumed(service, seen[0]["response"]["id"]))
        assert seen + list(first) == second
    assert second[-1]["response"]["usage"]["output_tokens"] == LONG["max_output_tokens"]


def test_closing_a_stream_that_is_not_in_the_background_cancels_it(service):
    with service.http.stream("POST", ROUTE, json=ENDLESS | {"stream": True}) as response:
        response_id = next(events(response))["response"]["id"]
    assert service.wait_until_finished(response_id)["status"] == "cancelled"


def test_a_background_stream_opens_before_a_worker_takes_it_and_then_tells_of_its_refusal(service):
    body = ASK | {"background": True, "stream": True, "stop_token_ids": [10**6]}
    with frozen(worker := service.find("worker")), service.http.stream("POST", ROUTE, json=body) as response:
        sent = events(response)
        assert next(sent)["response"]["status"] == "queued"
        worker.resume()
        *_, error, last = sent
    assert (error["param"], last["response"]["error"]["code"]) == ("stop_token_ids", "invalid_prompt")
    assert service.sdk.responses.retrieve(last["response"]["id"]).status == "failed"


def test_only_its_own_key_finds_a_response_and_only_if_it_was_stored(service):
    stored, unstored = create(service, ASK), create(service, ASK | {"store": False})
    other = service.new_client()
    for client, response in ((other, stored), (service.http, unstored)):
        url, reference = f"{ROUTE}/{response['id']}", {"id": response["output"][0]["id"]}
        tries = [client.get(url), client.get(f"{url}?stream=true"), client.get(f"{url}/input_items")]
        tries += [
            client.post(f"{url}/cancel"),
            client.delete(url),
            client.post(ROUTE, json=ASK | {"input": [reference]}),
        ]
        tries += [client.post(ROUTE, json=ASK | {"previous_response_id": response["id"]})]
        assert {one.status_code for one in tries} == {404}
    assert service.http.post(f"{ROUTE}/{stored['id']}/cancel").status_code == 400


def test_a_batch_takes_responses_and_they_can_be_carried_on(service):
    bodies = [ASK | ONE_CALL, ASK | {"tools": [{"type": "web_search"}]}]
    batch = ended(service.sdk, submit(service.sdk, jsonl(bodies, ROUTE), ROUTE))
    ((good,), (bad,)) = (results(service.sdk, name) for name in (batch.output_file_id, batch.error_file_id))
    answer = good["response"]["body"]
    assert without_ids(answer["output"]) == without_ids(create(service, bodies[0])["output"])
    assert bad["response"]["body"]["error"]["param"] == "tools[0].type"
    assert wait_for(lambda: list(resumed(service, answer["id"])))[-1]["response"] == answer
    create(service, ASK | {"previous_response_id": answer["id"]})


def test_a_workers_refusal_names_the_field_that_the_client_sent(service):
    picture = {"type": "input_image", "image_url": "http://127.0.0.1:1/never-fetched.png"}
    impossible = {"type": "json_schema", "name": "x", "schema": {"$ref": "#/$defs/absent"}}
    for fields, param in [
        ({"input": "Hello " * 40000}, "input"),
        ({"instructions": "Hi", "input": [{"role": "user", "content": ["Look", picture]}]}, "input[0].content[1]"),
        ({"text": {"format": impossible}}, "text.format"),
    ]:
        refusal = service.http.post(ROUTE, json=ASK | fields)
        assert (refusal.status_code, refusal.json()["error"]["param"][: len(param)]) == (400, param)


def test_automatic_truncation_drops_whole_turns_and_keeps_the_instructions(service):
    def turn(number):
        return [{"role": "user", "content": f"{number} " + "Hello " * 1000}, {"role": "assistant", "content": "Hi"}]

    def read(items, **fields):
        body = ASK | {"instructions": "Be brief.", "input": items, "max_output_tokens": 0} | fields
        return create(service, body)["usage"]["input_tokens"]

    last = [{"role": "user", "content": "And now?"}]
    size = read([*turn(1), *last]) - (least := read(last))
    fitting_turns = (CONTEXT - least) // size
    history = [item for _ in range(fitting_turns + 2) for item in turn(1)]
    assert service.http.post(ROUTE, json=ASK | {"input": history + last}).status_code == 400
    assert read(history + last, truncation="auto") == least + fitting_turns * size
    assert read("Hello " * CONTEXT, truncation="auto", max_output_tokens=2) == CONTEXT - 2
