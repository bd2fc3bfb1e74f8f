"""Normalizes a chat's history for one template, so that every message reaches the model or the request is refused.

Templates silently drop what they have no place for. So a history is first rendered with a unique tag after each text
and in place of each call's arguments, and is used only if all the tags come out. That rendering can't serve as the
prompt: its arguments and tools are stand-ins, and a tag changes what a template trims from a text.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, reduce
from typing import Any

from engine.chat import history
from engine.chat.content import with_text
from engine.chat.history import History
from engine.chat.messages import Message
from engine.types.errors import InvalidRequest

Render = Callable[[History, Mapping[str, Any]], str]
Rewrite = Callable[[History], History]

_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
PROBE_MESSAGES: dict[str, Message] = {
    **{role: {"role": role, "content": "."} for role in ("system", "developer", "user", "assistant")},
    "blank": {"role": "assistant", "content": ""},
    "call": {"role": "assistant", "tool_calls": [_CALL]},
    "cut-call": {"role": "assistant", "tool_calls": [{**_CALL, "function": {"name": "f", "arguments": "{"}}]},
    "list-call": {"role": "assistant", "tool_calls": [{**_CALL, "function": {"name": "f", "arguments": []}}]},
    "text+call": {"role": "assistant", "content": ".", "tool_calls": [_CALL]},
    "two-calls": {"role": "assistant", "tool_calls": [_CALL, {**_CALL, "id": "b" * 9}]},
    "result": {"role": "tool", "tool_call_id": "a" * 9, "content": "."},
    "other-result": {"role": "tool", "tool_call_id": "b" * 9, "content": "."},
}

# The rewrites, in the order in which they apply. A template needs one if it fails on any of its probe histories.
REWRITES: dict[Rewrite, tuple[str, ...]] = {
    history.wrap_arguments: ("user cut-call result", "user list-call result"),
    history.rename_developer: ("developer user",),
    history.merge_first_systems: ("system system user", "system developer user"),
    history.move_later_systems: ("system user assistant system user", "user system", "user call result system"),
    history.move_all_systems: ("system user", "system user assistant"),
    history.move_stray_results: ("user result", "user assistant result"),
    history.merge_users: ("user user",),
    history.merge_assistants: ("user assistant assistant user",),
    history.match_result_ids: ("user call other-result",),
    history.answer_every_call: ("user call user",),
    history.split_parallel_calls: ("user two-calls result other-result",),
    history.split_text_from_calls: ("user text+call result assistant user",),
    history.move_text_before_calls: ("user assistant call result assistant user",),
    history.open_with_user: ("assistant user", "system assistant user", "system"),
    history.close_results: ("user call result user",),
    history.fill_blanks: ("user blank user",),
}


class HistoryNormalizer:
    """Finds the rewrites that one template needs, and applies them. Safe to share between threads."""

    def __init__(self, source: str, render: Render) -> None:
        """`render` raises `InvalidRequest` for what the template refuses."""
        self._render = render
        self._is_fixed_text = "messages" not in source
        self._secret = secrets.token_hex(8)
        self._any_tag = re.compile(rf"{self._secret}(\d+)z", re.IGNORECASE)

    def normalize(self, messages: History, variables: Mapping[str, Any], sent: History) -> History:
        """Returns the least changed history that the template renders whole, or raises `InvalidRequest`.

        `sent` is the history as the caller sent it, which gives a lost message its index in the error.
        """
        if self._is_fixed_text:
            return messages
        for candidate in self._candidates(messages):
            if self._renders_whole(candidate, variables):
                return candidate
        lost = self._find_lost(messages, variables)
        field = next((f"messages[{i}]" for i, message in enumerate(sent) if message is lost), "messages")
        what = "the tools" if lost is variables.get("tools") else field
        raise InvalidRequest(f"The model's chat template leaves out {what}, in any form that we can give it.", field)

    def _candidates(self, messages: History) -> Iterator[History]:
        """Yields forms of the history, from unchanged to most changed."""
        yield messages
        yield _rewrite(messages, self._needed)
        yield _rewrite(messages, REWRITES)
        yield _rewrite(history.write_calls_as_text(messages), REWRITES)

    @cached_property
    def _needed(self) -> list[Rewrite]:
        """The rewrites whose probe histories this template fails on."""
        needed: list[Rewrite] = []
        for rewrite, probes in REWRITES.items():
            tried = (_rewrite([PROBE_MESSAGES[name] for name in probe.split()], needed) for probe in probes)
            if not all(self._renders_whole(messages, {"add_generation_prompt": True}) for messages in tried):
                needed.append(rewrite)
        return needed

    def _renders_whole(self, messages: History, variables: Mapping[str, Any]) -> bool:
        try:
            return self._find_lost(messages, variables) is None
        except InvalidRequest as error:
            if isinstance(error.__cause__, TimeoutError):  # a rewritten history would time out too
                raise
            return False

    def _find_lost(self, messages: History, variables: Mapping[str, Any]) -> Any:
        """Returns the first message that the template leaves out, wholly or in part; or the tools; or None."""
        sources: list[Any] = []

        def tag(source: Any) -> str:
            sources.append(source)
            return f"{self._secret}{len(sources) - 1}z"

        def tagged(message: Message) -> Message:
            def arguments(given: Any) -> Any:
                text = tag(message)
                return {"x": text} if isinstance(given, Mapping) else text if isinstance(given, str) else [text]

            content = with_text(message.get("content"), lambda text: text + tag(message) if text.strip() else text)
            return {**history.with_arguments(message, arguments), "content": content}

        probe = [tagged(message) for message in messages]
        if tools := variables.get("tools"):
            function = {"name": tag(tools), "description": ".", "parameters": {"type": "object", "properties": {}}}
            variables = {**variables, "tools": [{"type": "function", "function": function}]}
        shown = set(map(int, self._any_tag.findall(self._render(probe, variables))))
        return next((source for number, source in enumerate(sources) if number not in shown), None)


def _rewrite(messages: History, rewrites: Iterable[Rewrite]) -> History:
    return reduce(lambda rewritten, rewrite: rewrite(rewritten), rewrites, messages)
