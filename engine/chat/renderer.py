"""Renders chats with one template, giving it content in the form that it expects.

Some templates want content as a string, some as a list of parts, and some write the markers of only some media. None
declares which, so the renderer finds out at the start by rendering a few probe messages.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from engine.chat.content import as_parts
from engine.chat.history import History
from engine.chat.messages import Message
from engine.chat.template import compile_template
from engine.multimodal.escaping import SpecialTokenEscaper
from engine.multimodal.parts import MODALITIES
from engine.types.errors import InvalidRequest

PROBE_TEXT = "It's a\nprobe"  # a template that prints a list's repr would escape this
PROBE_CHAT = ({"role": "user", "content": "?"},)


class ChatRenderer:
    """Renders validated messages to text. Raises `InvalidRequest` for a chat that the template refuses."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], placeholders: Mapping[str, str], escaper: SpecialTokenEscaper
    ) -> None:
        self._template = compile_template(source)
        self._variables = variables
        self._placeholders = placeholders
        self._escaper = escaper
        self._knows_developer = "developer" in source
        self._template_markers = {m for m, text in placeholders.items() if text and self._renders([{"type": m}], text)}
        renders_parts = self._renders([{"type": "text", "text": PROBE_TEXT}], PROBE_TEXT)
        self._takes_parts = bool(self._template_markers) and renders_parts
        self._needs_parts = renders_parts and not self._renders(PROBE_TEXT, PROBE_TEXT)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Returns the rendered chat, in which special tokens that the caller typed are escaped."""
        rendered = self._run(messages, variables)
        after_result = variables.get("add_generation_prompt") and messages[-1]["role"] == "tool"
        if after_result and self._turn_end and rendered.endswith(self._turn_end):
            # Gemma 4 writes the text of a turn with calls after their results, ends that turn, and opens no other.
            closed, opened = (self._run(PROBE_CHAT, {**variables, "add_generation_prompt": on}) for on in (False, True))
            return rendered + (opened.removeprefix(closed) if opened.startswith(closed) else "")
        return rendered

    def render_unescaped(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Returns the rendered chat as plain text, by default with a generation prompt.

        It is for probing a template.
        """
        return self._escaper.unescape(self.render(messages, {"add_generation_prompt": True, **variables}))

    def render_continuation(
        self, messages: History, variables: Mapping[str, Any], normalize: Callable[[History], History]
    ) -> str:
        """Returns the rendered chat up to the end of the last message's text, for `continue_final_message`.

        Trailing space is kept, unless the template would have trimmed it. The end is marked before the history is
        normalized, so that an empty text isn't taken for an empty message.
        """
        *earlier, last = messages
        sentinel, content = secrets.token_hex(12), last["content"]
        if isinstance(content, str):
            content = f"{content}{sentinel} "
        else:
            content = [*content[:-1], {"type": "text", "text": f"{content[-1]['text']}{sentinel} "}]
        marked = normalize([*earlier, {**last, "content": content}])
        before, found, after = self.render(marked, variables).partition(sentinel)
        if not found:
            raise InvalidRequest("The model's chat template leaves out the final message.", "continue_final_message")
        return before if after.startswith(" ") else before.rstrip()

    @cached_property
    def _turn_end(self) -> str:
        """What the template writes after an assistant's text."""
        with suppress(InvalidRequest):
            answered = [*PROBE_CHAT, {"role": "assistant", "content": PROBE_TEXT}]
            return self._run(answered, {"add_generation_prompt": False}).partition(PROBE_TEXT)[2]
        return ""

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            given = {**self._escaper.escape(variables), "messages": [self._template_message(one) for one in messages]}
            return self._template.render({"tools": None, **self._variables, **given})
        except Exception as error:  # a template is a program, and odd messages can fail it in any way
            raise InvalidRequest(f"The model's chat template refused these messages: {error}", "messages") from error

    def _renders(self, content: Any, expected: str) -> bool:
        """Returns whether a user message with this content renders to text that holds `expected`."""
        with suppress(Exception):
            messages = [{"role": "user", "content": content}]
            return expected in self._template.render(self._variables, messages=messages, tools=None)
        return False

    def _template_message(self, message: Message) -> dict[str, Any]:
        """Returns a message as the template gets it: escaped, with no null fields, and in a role that it knows."""
        fields = {name: value for name, value in message.items() if value is not None}
        content = self._template_content(fields.pop("content", ""), fields["role"])
        if fields["role"] == "developer" and not self._knows_developer:
            fields["role"] = "system"
        if "reasoning" in fields:  # our answers use this name, and most templates read the other
            fields.setdefault("reasoning_content", fields["reasoning"])
        if calls := fields.pop("tool_calls", None):
            fields["tool_calls"] = calls
        return {**self._escaper.escape(fields), "content": content}

    def _template_content(self, content: str | Sequence[Mapping[str, Any]], role: str) -> Any:
        """Returns content as the template gets it: a string or a list of parts, with a marker for each media item."""
        given = as_parts(content)
        has_media = any(part["type"] in MODALITIES for part in given)
        as_list = self._needs_parts or (self._takes_parts and (has_media or role == "user") and given is content)
        parts: list[dict[str, str]] = []
        for modality, run in groupby(given, lambda part: MODALITIES.get(part["type"])):
            if modality is None:  # joined before it is escaped, or two parts could spell a special token together
                text = ("" if as_list else "\n").join(part[part["type"]] for part in run)
                parts.append({"type": "text", "text": self._escaper.escape(text)})
            elif as_list and modality in self._template_markers:
                parts += [{"type": modality} for _ in run]
            elif self._placeholders[modality]:
                parts += [{"type": "text", "text": self._placeholders[modality]} for _ in run]
        return (parts or [{"type": "text", "text": ""}]) if as_list else "\n".join(part["text"] for part in parts)
