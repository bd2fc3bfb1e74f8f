import pytest

from engine import StructuredOutputsParams
from tests.checkpoints import CHATML
from tests.replies import thinking

YES_OR_NO = StructuredOutputsParams(choice=["yes", "no"])


@pytest.mark.parametrize(
    ("opening", "written", "reasoning", "content"),
    [
        ("", "<think>\nA\n\nB\n</think>\n\nYes", "A\n\nB", "Yes"),
        ("", "\n<think>A</think>Yes", "A", "Yes"),
        ("", "\nYes <think>A</think>", "", "\nYes <think>A</think>"),
        ("", "<thin", "", "<thin"),
        ("<think>\n", "A</think>\n\n Yes</think>", "A", " Yes</think>"),
        ("<think>\n", "never done </thi", "never done </thi", ""),
        ("<think>\n\n</think>\n\n", "<think>Yes", "", "<think>Yes"),
    ],
)
def test_thinking_is_set_apart(harness, opening, written, reasoning, content):
    assert harness.parse(harness.reply(thinking(CHATML, opening)), written)[:2] == (reasoning, content)


def test_a_model_that_does_not_think_keeps_such_tags_as_content(harness):
    assert harness.reply(CHATML) is None


def test_a_schema_applies_to_what_follows_the_thinking(harness):
    may, must = harness.reply(thinking(CHATML)), harness.reply(thinking(CHATML, "<think>\n"))
    assert harness.parse(may, "<think>Hm, {</think>\n\nno", YES_OR_NO)[:2] == ("Hm, {", "no")
    assert harness.parse(may, "no", YES_OR_NO)[:2] == ("", "no")
    assert harness.parse(must, "yes</think>no", YES_OR_NO)[:2] == ("yes", "no")
    assert not harness.allows(may, "<think>Hm</think>Maybe", YES_OR_NO)
    assert not harness.allows(must, "yes", YES_OR_NO)


def test_stop_strings_apply_to_the_content_only_and_thinking_tokens_are_counted(harness):
    reasoning, content, _, pieces = harness.parse(harness.reply(thinking(CHATML)), "<think>1\n2</think>3\n4", stop="\n")
    assert (reasoning, content) == ("1\n2", "3")
    assert [piece.thought for piece in pieces] == [True] * 5 + [False] * 2


@pytest.mark.parametrize(
    ("begun", "still_thinking"), [("<think>Hm", True), ("<think>Hm</think>So", False), ("So", False)]
)
def test_a_continued_message_carries_on_where_it_stands(harness, begun, still_thinking):
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": begun}]
    prompt = harness.builder(thinking(CHATML)).from_chat(messages, continue_final_message=True)
    assert prompt.text.endswith(f"assistant\n{begun}")
    assert harness.parse(prompt.reply, "x")[:2] == (("x", "") if still_thinking else ("", "x"))
