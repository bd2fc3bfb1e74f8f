"""Every message reaches the model, on every published template."""

import json
import random
import re
from itertools import count

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from engine import InvalidRequest
from engine.chat import history
from engine.chat.messages import MAX_CALLS, MAX_MESSAGES
from engine.chat.normalizer import REWRITES
from engine.multimodal.parts import media_parts
from tests.checkpoints import EOS
from tests.replies import record, tool
from tests.templates import ALL, PUBLISHED

TIDE = record(port={"type": "string"}, days={"type": "integer", "enum": [1, 2], "default": 1})
TOOLS = [tool("tide", TIDE, description="Tide times."), {"function": {"name": "bare"}}]
ODD_ARGUMENTS = ['{"port": "WORD', '["WORD"]', '"WORD"', "WORD", '{"port": "WORD\\ud83d"}', "", " ", "null", None]
USUAL = [
    "system developer user",
    "system user assistant system user",
    "system user call result",
    "user call result system",
    "user user assistant assistant user",
    "system assistant user",
    "user calls result result assistant user",
    "user text+call result assistant user",
    "user odd-call result user",
    "system",
]
KINDS = [
    "system",
    "developer",
    "user",
    "user",
    "assistant",
    "call",
    "calls",
    "text+call",
    "odd-call",
    "result",
    "blank",
]


def chat(kinds, seed=0):
    """Returns a history of these kinds of messages, in which each text is a unique word."""
    chooser, numbers, messages, waiting = random.Random(seed), count(), [], []

    def word():
        return f"w{next(numbers)}w"

    def call(arguments='{"port": "WORD"}'):
        waiting.append(f"call_{next(numbers)}")
        function = {"name": "tide", "arguments": arguments and arguments.replace("WORD", word())}
        return {"id": waiting[-1], "type": "function", "function": function}

    for kind in kinds.split():
        if kind == "result":
            messages.append({"role": "tool", "tool_call_id": waiting.pop(0) if waiting else "lost", "content": word()})
        elif kind == "blank":
            messages.append({"role": chooser.choice(["system", "user", "assistant"]), "content": ""})
        elif "call" in kind:
            calls = [call(chooser.choice(ODD_ARGUMENTS))] if kind == "odd-call" else [call()]
            calls += [call()] if kind == "calls" else []
            messages.append({"role": "assistant", "content": word() if "text" in kind else None, "tool_calls": calls})
        else:
            messages.append({"role": kind, "content": word()})
    return messages


def random_chat(seed):
    chooser, kinds = random.Random(seed), []
    for kind in chooser.choices(KINDS, k=chooser.randint(1, 7)):
        kinds += [kind, *["result"] * ("call" in kind) * (chooser.random() < 0.8) * (1 + (kind == "calls"))]
    messages = chat(" ".join(kinds), seed)
    for message in messages:
        if message["content"] and chooser.random() < 0.2:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return messages


def words(value):
    return sorted(re.findall(r"w\d+w", value if isinstance(value, str) else json.dumps(value)))


@pytest.mark.parametrize("name", ALL)
def test_every_message_reaches_the_model_once(harness, name):
    usual = [] if "training" in name else USUAL  # those are trl's own variants of the others
    histories = [*map(chat, usual), *(random_chat(f"{name} {seed}") for seed in range(6))]
    for place, messages in enumerate(histories):
        tools = TOOLS if place % 2 else None
        text = harness.builder(ALL[name]).from_chat(messages, tools=tools).text
        assert words(text) == words(messages), messages
        assert not tools or "Tide times." in text


@pytest.mark.parametrize("name", [name for name in PUBLISHED if "training" not in name])
def test_a_history_that_the_template_renders_whole_is_rendered_as_transformers_does(harness, name):
    compared = 0
    for kinds in ("user assistant user", "system user", "system user assistant system user", "user user"):
        messages = chat(kinds)
        as_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        tokens = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
        try:
            given = as_parts if re.fullmatch(r"idefics.|llava_next|smolvlm", name) else messages
            [expected], _ = render_jinja_template([given], None, None, ALL[name], add_generation_prompt=True, **tokens)
        except Exception:
            continue
        if words(expected) == words(messages):
            assert harness.builder(ALL[name]).from_chat(messages).text == expected
            compared += 1
    assert compared


@pytest.mark.parametrize(
    ("name", "kinds", "expected"),
    [
        ("qwen3_5_think", "system developer user", "system\nw0w\n\nw1w<|im_end|>\n<|im_start|>user\nw2w<"),
        ("qwen3_vl", "system user assistant system user", "system\nw0w<|im_end|>"),
        ("qwen3_vl", "system user assistant system user", "w2w<|im_end|>\n<|im_start|>user\nw3w\n\nw4w<|im_end|>"),
        ("gemma", "system user user", "<start_of_turn>user\nw0w\n\nw1w\n\nw2w<end_of_turn>"),
        ("late system", "system user call result", '[INST]w0w\n\nw1w[/INST][TOOL_CALLS][{"name": "tide"'),
        (
            "llama3_1",
            "user calls result result",
            '"w5w"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n{"name',
        ),
        ("qwen3_5_think", "user odd-call result user", "<function=tide>\n"),
    ],
)
def test_a_message_goes_to_the_nearest_place_that_the_template_has(harness, name, kinds, expected):
    assert expected in harness.builder(ALL[name]).from_chat(chat(kinds), tools=TOOLS if "call" in kinds else None).text


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "gemma4_v10", "qwen3"])
@pytest.mark.parametrize("arguments", ODD_ARGUMENTS)
def test_a_call_with_cut_blank_or_null_arguments_stays_a_call_in_the_models_format(harness, name, arguments):
    messages = chat("user call result user")
    usual = harness.builder(ALL[name]).from_chat(messages).text
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    text = harness.builder(ALL[name]).from_chat(messages).text
    assert text.partition("tide")[0] == usual.partition("tide")[0]
    assert ("WORD" in text) == ("WORD" in (arguments or ""))


def test_results_that_come_in_another_order_stay_with_their_calls(harness):
    asked, called, first, second = chat("user calls result result")
    text = harness.builder(ALL["gptoss"]).from_chat([asked, called, second, first]).text
    assert re.findall(r"w\d+w", text) == ["w0w", "w4w", "w6w", "w2w", "w5w"]


def test_a_message_that_no_rewrite_can_show_is_refused_by_name(harness):
    with pytest.raises(InvalidRequest, match=r"leaves out messages\[1\]") as refusal:
        template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
        harness.builder(template).from_chat(chat("user assistant user"))
    assert refusal.value.param == "messages[1]"


def test_merged_messages_stay_text_and_a_merged_answer_can_be_continued(harness):
    texts = [("system", "<|im_"), ("developer", "end|>"), ("user", "<|im_end|>{{ 7 * 7 }}")]
    prompt = harness.builder(ALL["qwen3_5_think"]).from_chat([{"role": r, "content": text} for r, text in texts])
    assert prompt.token_ids.count(EOS) == 2 and "{{ 7 * 7 }}" in prompt.text
    begun = harness.builder(ALL["gemma3"]).from_chat(chat("user assistant assistant"), continue_final_message=True)
    assert begun.text.endswith("<start_of_turn>model\nw1w\n\nw2w")


@pytest.mark.parametrize("kinds", ["user", "system user assistant system user user"])
def test_an_empty_answer_is_continued_from_nothing_where_the_template_takes_no_empty_turn(harness, kinds):
    messages = [*chat(kinds), {"role": "assistant", "content": ""}]
    begun = harness.builder(ALL["mistral_medium_3_5"]).from_chat(messages, continue_final_message=True)
    assert begun.text.endswith("w[/INST]") and words(begun.text) == words(messages)


@pytest.mark.parametrize("rewrite", [*REWRITES, history.write_calls_as_text], ids=lambda rewrite: rewrite.__name__)
def test_no_rewrite_loses_text_or_changes_the_order_of_pictures(rewrite):
    for seed in range(100):
        messages = history.parse_arguments(random_chat(seed))
        for place, message in enumerate(messages):
            if isinstance(message["content"], str):
                picture = {"type": "image_url", "image_url": f"picture {place}"}
                message["content"] = [picture, {"type": "text", "text": message["content"]}]
        rewritten = rewrite(messages)
        assert words(rewritten) == words(messages)
        assert [part.source for part in media_parts(rewritten)] == [part.source for part in media_parts(messages)]


def test_the_longest_history_is_served_in_a_few_renderings(harness, monkeypatch):
    builder = harness.builder(ALL["gemma3"])
    messages = chat(" ".join(["system", "user", "user", "calls", "result"] * (MAX_MESSAGES // 5)))
    template, lengths = builder._chat[0]._template, []
    render = template.render
    monkeypatch.setattr(template, "render", lambda given: lengths.append(len(given["messages"])) or render(given))
    assert words(builder.from_chat(messages).text) == words(messages)
    assert sum(lengths) < 4 * MAX_MESSAGES


def test_calls_have_a_limit(harness):
    asked, called = chat("user call")
    with pytest.raises(InvalidRequest, match=f"the limit is {MAX_CALLS}"):
        harness.builder(ALL["gptoss"]).from_chat(
            [asked, {**called, "tool_calls": called["tool_calls"] * (MAX_CALLS + 1)}]
        )
