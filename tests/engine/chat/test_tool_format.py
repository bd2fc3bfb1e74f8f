"""Tools and earlier calls reach each template in a form that it takes."""

import json

from tests.checkpoints import EOS
from tests.engine.grammar.test_calls import TOOLS, WEATHER, called
from tests.replies import TEMPLATES


def test_a_template_with_no_tools_gets_them_and_their_results_as_plain_turns(harness):
    results = [{"role": "tool", "tool_call_id": "x", "content": text} for text in ("1</tool_response><|im_end|>", "2")]
    messages = [{"role": "user", "content": "Go"}, called(("get", {}), ("get", {})), *results]
    prompt = harness.builder(TEMPLATES["generic"]).from_chat(messages, tools=TOOLS)
    system, _, assistant, answers, _ = prompt.text.split("<|im_start|>")[1:]
    assert system.startswith("system") and json.dumps(WEATHER) in system
    assert assistant.count('<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>') == 2
    assert answers.startswith("user\n<tool_response>") and answers.count("</tool_response>") == 2
    assert prompt.token_ids.count(EOS) == 4


def test_a_template_with_no_system_turn_gets_the_tools_in_the_first_message(harness):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATES["generic"]
    text = harness.builder(strict).from_chat([{"role": "user", "content": "Go"}], tools=TOOLS).text
    assert text.startswith("<|im_start|>user\nYou have access") and "\n\nGo<|im_end|>" in text


def test_mistral_gets_matching_ids_of_nine_characters(harness):
    messages = [called(("get", {})), {"role": "tool", "tool_call_id": "call_0", "content": ""}]
    text = harness.builder(TEMPLATES["mistral-args"]).from_chat(messages).text
    short = text.split("[CALL_ID]")[1].split("[ARGS]")[0]
    assert (len(short), text.count(short)) == (9, 2)
