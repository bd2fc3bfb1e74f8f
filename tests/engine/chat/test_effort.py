"""What each `reasoning_effort` does to the prompts of published templates."""

from typing import get_args

import pytest
from openai.types.shared import ReasoningEffort

from engine import InvalidRequest
from engine.chat.effort import EFFORTS
from tests.templates import ALL

ASKED = [{"role": "user", "content": "?"}]
OFF, ON = {"enable_thinking": False}, {"enable_thinking": True}


def level(name):
    return {"reasoning_effort": name}


@pytest.fixture
def text(harness):
    def render(template, effort=None, variables=None, **options):
        builder = harness.builder(ALL.get(template, template))
        return builder.from_chat(ASKED, reasoning_effort=effort, chat_template_kwargs=variables, **options).text

    return render


def test_the_efforts_are_the_sdks():
    assert get_args(get_args(ReasoningEffort)[0]) == EFFORTS


@pytest.mark.parametrize("name", [name for name in ALL if "training" not in name])
def test_every_template_takes_every_effort_and_heeds_it_or_says_that_it_cannot(harness, text, name):
    texts = {text(name, effort) for effort in EFFORTS}
    ignored = {tuple(harness.builder(ALL[name]).ignored_settings(effort, None)) for effort in EFFORTS}
    assert ignored == ({("reasoning_effort",)} if texts == {text(name)} else {()})
    assert len(texts) > 1 or not any(word in ALL[name] for word in ("enable_thinking", "reasoning_effort"))


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", OFF),
        ("qwen3_5_nothink", "minimal", ON),
        ("gemma4", "medium", ON),
        ("deepseekv3_v5", "low", {"thinking": True}),
        ("deepseekv4_1_flash", "none", {"thinking_mode": "chat"}),
        ("deepseekv4_1_flash", "xhigh", level("max")),
        ("seed", "none", {"thinking_budget": 0}),
        ("gptoss", "high", level("high")),
        ("gptoss", "none", level("low")),
        ("gptoss", "max", level("high")),
        ("qwen3_8", "none", OFF),
        ("qwen3_8", "minimal", level("low")),
        ("qwen3_8", "high", level("xhigh")),
        ("glm5_2", "low", level("high")),
        ("glm5_3", "minimal", level("low")),
        ("glm5_3", "xhigh", level("max")),
        ("mistral_medium_3_5", "minimal", level("high")),
        ("mistral_large_4", "none", level("low")),
        ("inkling", "none", level("none")),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("nemotron_3_super", "high", ON),
    ],
)
def test_an_effort_is_the_templates_nearest_setting(text, name, effort, variables):
    assert text(name, effort) == text(name, None, variables)


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", ON),
        ("qwen3", "high", OFF),
        ("gptoss", "high", level("low")),
        ("qwen3_8", "none", level("low")),
        ("deepseekv4_1_flash_1017", "none", ON),
        ("deepseekv4_1_flash_1017", "high", OFF),
        ("deepseekv4_1_flash_1017", "high", level("none")),
    ],
)
def test_the_callers_own_variables_win(text, name, effort, variables):
    assert text(name, effort, variables) == text(name, None, variables)


def test_a_template_that_writes_the_settings_gets_them_as_they_were_sent(harness, text):
    template = "{{ reasoning_effort }} {{ verbosity }} {{ messages[0].content }}"
    assert [text(template, effort, verbosity="low") for effort in EFFORTS] == [f"{one} low ?" for one in EFFORTS]
    assert harness.builder(template).ignored_settings("low", "low") == []
    assert harness.builder(ALL["qwen3"]).ignored_settings("low", "low") == ["verbosity"]
    with pytest.raises(InvalidRequest, match="reasoning_effort must be one of"):
        text(template, "huge")
