"""One conversation gives the same tokens through all three chat protocols."""

import json
import zlib

import pytest

from tests.replies import DIGIT, record

SCHEMA = record(a=DIGIT, b=DIGIT)
ADD = {"name": "add", "description": "Adds two digits."}
SYSTEM, QUESTION, THOUGHT, REMARK, RESULT = "Be brief.", "What is 3 + 4?", "A sum.", "Let me add.", "Seven, größer."
ARGUMENTS = {"a": 3, "b": 4}
CALL = {"name": "add", "arguments": json.dumps(ARGUMENTS)}
CHAT = {
    "messages": [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "reasoning": THOUGHT,
            "content": REMARK,
            "tool_calls": [{"id": "call_1", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": RESULT},
    ],
    "tools": [{"type": "function", "function": ADD | {"parameters": SCHEMA}}],
    "max_tokens": 40,
}
RESPONSE = {
    "instructions": SYSTEM,
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": THOUGHT}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": REMARK}]},
        {"type": "function_call", "call_id": "call_1", **CALL},
        {"type": "function_call_output", "call_id": "call_1", "output": RESULT},
    ],
    "tools": [{"type": "function", "parameters": SCHEMA, **ADD}],
    "max_output_tokens": 40,
}
MESSAGE = {
    "system": SYSTEM,
    "messages": [
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": THOUGHT, "signature": ""},
                {"type": "text", "text": REMARK},
                {"type": "tool_use", "id": "call_1", "name": "add", "input": ARGUMENTS},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": RESULT}]},
    ],
    "tools": [{"input_schema": SCHEMA, **ADD}],
    "max_tokens": 40,
}
ROUTES = {"/v1/chat/completions": CHAT, "/v1/responses": RESPONSE, "/v1/messages": MESSAGE}


def tokens(service, route, body):
    """The prompt's and the answer's, as they are stored."""
    response = service.http.post(route, json={"model": "tiny", "temperature": 0} | body)
    assert response.status_code == 200, response.text
    ((inputs, output),) = service.sql(f"SELECT inputs, output FROM jobs_request WHERE id = '{response.json()['id']}'")
    return json.loads(zlib.decompress(inputs))["prompts"][0]["token_ids"], json.loads(output)[0]["token_ids"]


@pytest.mark.parametrize(
    "options",
    [
        ({}, {}, {}),
        ({"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        ({"reasoning_effort": "high"}, {"reasoning": {"effort": "high"}}, {"thinking": {"type": "adaptive"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ),
    ],
    ids=["plain", "a call", "thinking", "a schema"],
)
def test_the_prompt_and_the_answer_have_the_same_tokens(service, options):
    chat, *others = (
        tokens(service, route, body | own) for (route, body), own in zip(ROUTES.items(), options, strict=True)
    )
    assert others == [chat, chat] and all(chat)
