"""How models mark their thinking and write their tool calls. Each regex here reads the same in Python and in Rust."""

import re
from dataclasses import dataclass

THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
NAME = "[A-Za-z0-9_.:/-]"  # one character of a function's name


@dataclass(frozen=True)
class Pairs:
    """Arguments as tagged keys and values, with strings unquoted. A newline may come before a key's tag."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    end: str  # what comes instead of another key
    gap: str = ""  # a regex, between the key's tag and the value's


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    trigger: str = ""  # what ends the text and begins the calls
    starts: tuple[str, ...] = ()  # without a trigger, a call is a whole answer that has one of these before its name
    before_name: str  # the text that directly precedes every name
    pairs: Pairs | None = None  # None is a JSON object
    short_ids: bool = False  # the template takes only call ids of nine characters
    # The rest are regexes.
    first: str = ""  # from the trigger to the first name
    after_name: str = ""
    after_arguments: str = ""
    again: str | None = None  # from there to the next name; None if the model makes one call at a time
    last: str = ""

    def heads(self, name: str) -> list[str]:
        """Without a trigger: the texts that show an answer to be a call of this function."""
        return [start + name + self.after_name for start in self.starts]

    def is_written_by(self, rendered: str, name: str) -> bool:
        if not self.trigger:
            return any(head in rendered for head in self.heads(name))
        arguments = rf"\n?{re.escape(self.pairs.before_key)}" if self.pairs else r"\{"
        return bool(re.search(re.escape(self.trigger) + self.first + name + self.after_name + arguments, rendered))


_ID = "[A-Za-z0-9]{9}"

GENERIC = "hermes"  # what a model with no format of its own is asked to write
FORMATS = {
    "hermes": CallFormat(
        trigger="<tool_call>",
        before_name='"name": "',
        first=r'\n?\{"name": "',
        after_name='", "arguments": ',
        after_arguments=r"\}\n?</tool_call>",
        again=r'\n?<tool_call>\n?\{"name": "',
    ),
    "qwen-xml": CallFormat(
        trigger="<tool_call>",
        before_name="<function=",
        pairs=Pairs("<parameter=", ">", "\n", "\n</parameter>", end="</function>"),
        first=r"\n<function=",
        after_name=">",
        after_arguments=r"\n</function>\n</tool_call>",
        again=r"\n<tool_call>\n<function=",
    ),
    "glm": CallFormat(
        trigger="<tool_call>",
        before_name="<tool_call>",
        pairs=Pairs("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", end="</tool_call>", gap=r"\n?"),
        after_arguments=r"\n?</tool_call>",
        again=r"\n?<tool_call>",
    ),
    "mistral": CallFormat(
        trigger="[TOOL_CALLS]",
        before_name='"name": "',
        short_ids=True,
        first=r' ?\[\{"name": "',
        after_name='", "arguments": ',
        after_arguments=rf'(, "id": "{_ID}")?\}}',
        again=r', \{"name": "',
        last=r"\]",
    ),
    "mistral-args": CallFormat(
        trigger="[TOOL_CALLS]",
        before_name="[TOOL_CALLS]",
        short_ids=True,
        after_name=rf"(\[CALL_ID\]{_ID})?\[ARGS\]",
        again=r"\[TOOL_CALLS\]",
    ),
    "llama": CallFormat(
        starts=tuple(
            f'{tag}{{{kind}"name": "' for tag in ("", "<|python_tag|>") for kind in ("", '"type": "function", ')
        ),
        before_name='"name": "',
        after_name='", "parameters": ',
        after_arguments=r"\}",
    ),
}

# Where a vocabulary has one of these as a control token, grammars and parsers still see it as text.
MARKS = frozenset(
    [mark for pair in THINKING for mark in pair]
    + [mark for tag in ("tool_call", "arg_key", "arg_value") for mark in (f"<{tag}>", f"</{tag}>")]
    + ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>"]
)
