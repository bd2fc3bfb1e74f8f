"""A number or a boolean that is sent as text means what Pydantic takes it for."""

import random

import pydantic
import pytest
from msgspec import inspect

from inference_site.protocols.lax import FALSE, TRUE, coerce
from tests.inference_site.api.test_parsing import CHAT, TEXT, meaning, parsed


def tools(strict):
    return [{"type": "function", "function": {"name": "1", "description": "2", "strict": strict}}]


@pytest.mark.parametrize("kind", [int, float, bool])
def test_text_is_read_as_pydantic_reads_it(kind):
    chooser, adapter, info = random.Random(0), pydantic.TypeAdapter(kind), inspect.type_info(kind)
    words = [*TRUE, *FALSE, "True", "OFF", " true", "", "٢", "1_000", "0x10", " 2 ", "2.0", "2.", "-0", "1e3"]
    numbers = ["".join(chooser.choices("1123.e", k=chooser.randint(1, 4))) for _ in range(2000)]
    for text in [*words, *(chooser.choice(["", "-", "+", " "]) + number for number in numbers)]:
        try:
            expected = adapter.validate_python(text)
        except pydantic.ValidationError:
            expected = text
        assert repr(coerce(text, info)) == repr(expected), text


@pytest.mark.parametrize(
    ("base", "text", "plain"),
    [
        (CHAT, {"max_tokens": "2", "temperature": "0.5", "n": " 2"}, {"max_tokens": 2, "temperature": 0.5, "n": 2}),
        (CHAT, {"stream": "false", "store": "False", "echo": 1}, {"stream": False, "store": False, "echo": True}),
        (CHAT, {"stream_options": {"include_usage": "true"}}, {"stream_options": {"include_usage": True}}),
        (CHAT, {"logit_bias": {"5": "-1.5"}}, {"logit_bias": {"5": -1.5}}),
        (CHAT, {"stop_token_ids": ["5", 6], "stop": ["7"]}, {"stop_token_ids": [5, 6], "stop": ["7"]}),
        (CHAT, {"add_generation_prompt": "no"}, {"add_generation_prompt": False}),
        (CHAT, {"continue_final_message": "false"}, {"continue_final_message": False}),
        (
            CHAT,
            {"tools": tools("true"), "parallel_tool_calls": "0"},
            {"tools": tools(True), "parallel_tool_calls": False},
        ),
        (CHAT, {"structured_outputs": {"json_object": "true"}}, {"structured_outputs": {"json_object": True}}),
        (CHAT, {"structured_outputs": {"json_object": "false"}}, {}),
        (CHAT, {"use_beam_search": "false", "length_penalty": "1.0"}, {}),
        (TEXT, {"prompt": [["1", 2]], "logprobs": "3"}, {"prompt": [[1, 2]], "logprobs": 3}),
    ],
)
def test_any_field_takes_its_value_as_text(base, text, plain):
    assert repr(meaning(base | text)) == repr(meaning(base | plain))


def test_text_stays_text_where_a_field_takes_it():
    assert parsed(TEXT | {"prompt": ["1"], "max_tokens": "2"}).spec.sources[0].text == "1"
    body = CHAT | {"chat_template_kwargs": {"year": "2024"}, "seed": "1"}
    assert (parsed(body).spec.conversation.chat_template_kwargs, parsed(body).body) == ({"year": "2024"}, body)
