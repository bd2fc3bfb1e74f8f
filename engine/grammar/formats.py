"""Describes how models delimit their thinking and write their tool calls.

The grammar, the parser and format detection all read `FORMATS`, so a new format is an entry there, and its special
tokens in the sets below it. Each regex here must mean the same in Python and in Rust.
"""

import re
from dataclasses import dataclass

THINKING = (  # the delimiters that open and close it
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
)
REFLECTION = "<seed:cot_budget_reflect>"  # opens a remark inside thinking, and a prompt may end with it
NAME = "[A-Za-z0-9_.:/-]"  # one character of a function's name
BARE_KEY = r"""[^ \t\n\r:=,(){}\[\]<>"'*][^:=,(){}\[\]<>"']{0,255}"""  # a key that a `Notation` needn't quote


@dataclass(frozen=True)
class ArgumentTags:
    """A syntax of arguments as tagged keys and values, with strings unquoted. A newline may precede a key's tag."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    end: str  # what comes instead of another key
    gap: str = ""  # a regex, between the key's tag and the value's
    string_flag: str = ""  # what stands in the gap when the value is a string

    @property
    def opening(self) -> str:
        """A regex for all that precedes a value."""
        return f"{re.escape(self.before_key)}[^<>]+{re.escape(self.after_key)}{self.gap}{re.escape(self.before_value)}"


@dataclass(frozen=True, kw_only=True)
class Notation:
    """A syntax of arguments that is nearly JSON: its keys are bare, and its strings have other quotes."""

    brackets: str
    assign: str
    quote: str = ""  # on both sides of a string, in which nothing is escaped; without it, strings are Python's
    sorts_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class Channels:
    """A syntax of replies as a series of messages, each with a header that says if it is thinking, answer or call."""

    start: str  # what opens a message; the prompt has opened the first
    end: str
    header_starts: tuple[str, ...]
    header_ends: tuple[str, ...]
    thinking: str  # a header
    answers: tuple[str, ...]  # headers, of which the template writes the first
    preamble: str  # the header of text that comes before calls
    call: str  # a regex for a header, in which @ stands for the function's name

    @property
    def delimiters(self) -> tuple[str, str]:
        """The texts that open and close thinking."""
        return self.thinking, self.end


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How one family of models writes tool calls."""

    trigger: str = ""  # what ends the text and begins the calls
    starts: tuple[str, ...] = ()  # without a trigger, a call is a whole answer that has one of these before its name
    channels: Channels | None = None  # or a call is a message of its own
    before_name: str = ""  # the text that directly precedes a name
    before_later_name: str = ""  # the same for calls after the first, if it differs
    before_arguments: str = ""  # where a brace comes between the name and the arguments: the text that precedes those
    tags: ArgumentTags | None = None
    notation: Notation | None = None  # with neither, the arguments are a JSON object
    short_ids: bool = False  # the template takes only call ids of nine characters
    # The rest are regexes, in which @ stands for the function's name.
    after_trigger: str = ""  # from the trigger to the first name
    after_name: str = ""
    after_arguments: str = ""
    between_calls: str | None = None  # up to the next name; None if the model makes one call at a time
    after_calls: str = ""

    def prefixes(self, name: str) -> list[str]:
        """Returns the texts with which a call of this function begins, in a format that has no trigger."""
        return [start + name + self.after_name for start in self.starts]

    def matches(self, rendered: str, name: str) -> bool:
        """Returns whether a rendered chat holds a call of the function `name` in this format."""
        if self.channels:
            return bool(re.search(with_name(f"({self.channels.call}){self.after_name}", name), rendered))
        if not self.trigger:
            return any(prefix in rendered for prefix in self.prefixes(name))
        opening = re.escape(self.trigger) + self.after_trigger
        bracket = re.escape(self.notation.brackets[0] if self.notation else "{")
        arguments = rf"\n?{self.tags.opening}" if self.tags else bracket
        return bool(re.search(opening + name + self.after_name + arguments, rendered))


def with_name(pattern: str, name: str) -> str:
    """Returns a format's regex with a function's name in place of @. Only a dot in the name needs escaping."""
    return pattern.replace("@", name.replace(".", r"\."))


_PYTHON = Notation(brackets="()", assign="=")
_DSML = "\uff5cDSML\uff5c"
_HARMONY_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_ID = "[A-Za-z0-9]{9}"

GENERIC = "hermes"  # what a model with no format of its own is asked to write
FORMATS = {
    "hermes": CallFormat(
        trigger="<tool_call>",
        before_name='"name": "',
        after_trigger=r'\n?\{"name": "',
        after_name='", "arguments": ',
        after_arguments=r"\}\n?</tool_call>",
        between_calls=r'\n?<tool_call>\n?\{"name": "',
        after_calls=r"\n?",
    ),
    "qwen-xml": CallFormat(
        trigger="<tool_call>",
        before_name="<function=",
        tags=ArgumentTags("<parameter=", ">", "\n", "\n</parameter>", end="</function>"),
        after_trigger=r"\n<function=",
        after_name=">",
        after_arguments=r"\n</function>\n</tool_call>",
        between_calls=r"\n<tool_call>\n<function=",
        after_calls=r"\n?",
    ),
    "seed": CallFormat(
        trigger="<seed:tool_call>",
        before_name="<function=",
        tags=ArgumentTags("<parameter=", ">", "", "</parameter>", end="</function>"),
        after_trigger=r"\n<function=",
        after_name=">",
        after_arguments=r"\n</function>\n</seed:tool_call>",
        between_calls=r"\n{0,2}<seed:tool_call>\n<function=",
        after_calls=r"\n?",
    ),
    "dsml": CallFormat(
        trigger=f"<{_DSML} calls>",
        before_name=' invoke name="',
        tags=ArgumentTags(
            before_key=f'<{_DSML} parameter name="',
            after_key='"',
            before_value=">",
            after_value=f"</{_DSML} parameter>",
            end=f"</{_DSML} invoke>",
            gap=' string="(true|false)"',
            string_flag="true",
        ),
        after_trigger=rf'\n<{_DSML} invoke name="',
        after_name='">',
        after_arguments=rf"\n\n?</{_DSML} invoke>",
        between_calls=rf'\n<{_DSML} invoke name="',
        after_calls=rf"\n</{_DSML} calls>",
    ),
    "glm": CallFormat(
        trigger="<tool_call>",
        before_name="<tool_call>",
        tags=ArgumentTags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", end="</tool_call>", gap=r"\n?"),
        after_arguments=r"\n?</tool_call>",
        between_calls=r"\n?<tool_call>",
        after_calls=r"\n?",
    ),
    "mistral": CallFormat(
        trigger="[TOOL_CALLS]",
        before_name='"name": "',
        short_ids=True,
        after_trigger=r' ?\[\{"name": "',
        after_name='", "arguments": ',
        after_arguments=rf'(, "id": "{_ID}")?\}}',
        between_calls=r', \{"name": "',
        after_calls=r"\]",
    ),
    "mistral-args": CallFormat(
        trigger="[TOOL_CALLS]",
        before_name="[TOOL_CALLS]",
        short_ids=True,
        after_name=rf"(\[CALL_ID\]{_ID})?\[ARGS\]",
        between_calls=r"\[TOOL_CALLS\]",
    ),
    "llama": CallFormat(
        starts=tuple(
            f'{tag}{{{kind}"name": "' for tag in ("", "<|python_tag|>") for kind in ("", '"type": "function", ')
        ),
        before_name='"name": "',
        after_name='", "parameters": ',
        after_arguments=r"\}",
    ),
    "gemma": CallFormat(
        trigger="<|tool_call>",
        before_name="<|tool_call>call:",
        notation=Notation(brackets="{}", assign=":", quote='<|"|>', sorts_keys=True),
        after_trigger="call:",
        after_arguments=r"<tool_call\|>",
        between_calls=r"<\|tool_call>call:",
    ),
    "lfm": CallFormat(
        trigger="<|tool_call_start|>",
        before_name="[",
        before_later_name=", ",
        notation=_PYTHON,
        after_trigger=r"\[",
        between_calls=", ",
        after_calls=r"\]<\|tool_call_end\|>",
    ),
    "olmo": CallFormat(
        trigger="<function_calls>",
        before_name="<function_calls>",
        before_later_name="\n",
        notation=_PYTHON,
        between_calls=r"\n",
        after_calls="</function_calls>",
    ),
    "harmony": CallFormat(
        channels=Channels(
            start="<|start|>assistant",
            end="<|end|>",
            header_starts=("<|channel|>", " to="),
            header_ends=("<|message|>",),
            thinking="<|channel|>analysis<|message|>",
            answers=tuple(f"<|channel|>final{kind}<|message|>" for kind in ("", " <|constrain|>json", " json")),
            preamble="<|channel|>commentary<|message|>",
            call=rf"(?:{_HARMONY_CHANNEL} to=functions\.@| to=functions\.@{_HARMONY_CHANNEL})"
            r"(?: ?<\|constrain\|> ?json| json| code)?<\|message\|>",
        ),
    ),
    "atem": CallFormat(
        channels=Channels(
            start="<|start|>assistant",
            end="<|eom|>",
            header_starts=(" to=",),
            header_ends=("<|message|>",),
            thinking=" to=self<|message|>",
            answers=(" to=user<|message|>",),
            preamble=" to=commentary<|message|>",
            call=r" to=@<\|message\|>",
        ),
        tags=ArgumentTags('<atem:parameter name="', '">', "", "</atem:parameter>", end="</atem:invoke>"),
        after_name=r'<atem:function_calls>\n<atem:invoke name="@">',
        after_arguments=r"\n</atem:invoke>\n</atem:function_calls>",
        between_calls=r"<\|eom\|><\|start\|>assistant",
    ),
    "inkling": CallFormat(
        channels=Channels(
            start="<|message_model|>",
            end="<|end_message|>",
            header_starts=("<|content_",),
            header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
            thinking="<|content_thinking|>",
            answers=("<|content_text|>",),
            preamble="<|content_text|>",
            call=r"@<\|content_invoke_tool_json\|>",
        ),
        before_arguments='"args":',
        after_name=r'\{"name":"@","args":',
        after_arguments=r"\}<\|end_message\|>",
        between_calls=r"<\|message_model\|>",
    ),
}

# The formats' delimiters. Where a vocabulary has one as a special token, grammars and parsers still see it as text.
DELIMITERS = frozenset(
    [token for pair in THINKING for token in pair]
    + [token for tag in ("tool_call", "arg_key", "arg_value") for token in (f"<{tag}>", f"</{tag}>")]
    + [token for tag in ("seed:tool_call", "seed:cot_budget_reflect") for token in (f"<{tag}>", f"</{tag}>")]
    + ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>", _DSML]
    + ["<|channel>", "<|tool_call>", "<tool_call|>", '<|"|>']
    + ["<|tool_call_start|>", "<|tool_call_end|>", "<function_calls>", "</function_calls>"]
)
# These mean other things to other models, so each group counts only in a vocabulary that has its first.
CHANNEL_DELIMITERS = (
    ("<|message|>", "<|start|>", "<|end|>", "<|eom|>", "<|channel|>", "<|constrain|>"),
    (
        "<|content_text|>",
        "<|content_thinking|>",
        "<|content_invoke_tool_json|>",
        "<|message_model|>",
        "<|end_message|>",
    ),
)
