"""A chat template is a program, and none may hold a process for ever."""

import pytest

from engine import EngineConfig, InvalidConfig, InvalidRequest
from engine.chat import sandbox
from engine.chat.prompts import PromptBuilder
from engine.loader.preflight import preflight

LOOPS = "{% set many = range(99999) %}{% for a in many %}{% for b in many %}{% endfor %}{% endfor %}"
DOUBLING = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}"
POWER = "{{ (7 ** 8000000) > 1 }}"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (POWER, "too large"),
        ("{{ 'a' | center(9999999999) }}", "needs more than"),
        ("{{" + "(" * 5000 + "}}", "can't be compiled"),
        ("{{ mesages[0].content }}", "'mesages' is undefined"),
        pytest.param("{{ 1 | round(999999999, 'ceil') }}", "needs more than", marks=pytest.mark.long),
        pytest.param(LOOPS, "needs more than", marks=pytest.mark.long),
    ],
    ids=["power", "memory", "nesting", "misspelt", "compiling", "loops"],
)
def test_a_template_that_can_answer_no_chat_is_refused_before_the_model_is_loaded(tiny, template, words):
    with pytest.raises(InvalidConfig, match=words):
        preflight(EngineConfig(model=str(tiny), chat_template=template))


@pytest.mark.parametrize("costly", [LOOPS, DOUBLING, POWER, "{{ [1] * 9999999999 }}"])
def test_a_template_that_runs_away_on_some_chats_fails_only_those(llm, monkeypatch, costly):
    text = "{{ messages[-1].content }}"
    builder = PromptBuilder(
        llm.engine.info, "{% if 'run away' in messages[-1].content %}" + costly + "{% endif %}" + text
    )
    monkeypatch.setattr(sandbox, "RENDER_SECONDS", 0.05)
    with pytest.raises(InvalidRequest, match=r"ran for more than|too large"):
        builder.from_chat([{"role": "user", "content": "run away"}])
    assert builder.from_chat([{"role": "user", "content": "Hello"}]).text == "Hello"
