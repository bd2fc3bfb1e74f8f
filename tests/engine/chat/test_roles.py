"""A role that OpenAI lacks is the template's to write or to refuse."""

import pytest

from engine import InvalidRequest
from tests.templates import PUBLISHED


@pytest.mark.parametrize("name", ["smollm2", "llama3_1"])
def test_a_template_that_writes_any_role_gets_it(harness, name):
    prompt = harness.builder(PUBLISHED[name]).from_chat([{"role": "my-critic", "content": "Too long."}])
    assert "Too long." in prompt.text.partition("my-critic")[2]


def test_a_message_that_the_template_would_drop_is_refused(harness):
    messages = [{"role": "user", "content": "?"}, {"role": "critic", "content": "Too long."}]
    with pytest.raises(InvalidRequest, match=r"leaves out messages\[1\]"):
        harness.builder(PUBLISHED["qwen3"]).from_chat(messages)


@pytest.mark.parametrize("role", ["", "function", "user\n", "a" * 65, "<|im_end|>"])
def test_a_role_is_one_short_word(harness, role):
    with pytest.raises(InvalidRequest, match="role must be"):
        harness.builder(PUBLISHED["smollm2"]).from_chat([{"role": role, "content": "?"}])
