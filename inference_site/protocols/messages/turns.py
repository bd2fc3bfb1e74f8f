"""Turns Anthropic's system prompt and messages into a chat's, after those of the thread that they continue."""

import json
import re
from typing import Any, NamedTuple

import msgspec
from django.conf import settings

from engine.types import InvalidRequest
from inference_site.common.errors import ApiError, Failure
from inference_site.protocols.base import Json
from inference_site.protocols.history import History, earlier_messages
from inference_site.protocols.messages import blocks
from inference_site.protocols.messages.answers import CALL_PREFIX, KIND
from inference_site.protocols.messages.content import Part, numbered, text_part, to_content, to_parts
from inference_site.protocols.messages.signatures import omitted_thinking
from inference_site.protocols.messages.tools import Tools
from inference_site.protocols.translation import Translation

PREVIOUS = "thread.previous_message_id"
# Claude Code opens its system prompt with this line. It differs in each request, so nothing after it would be cached.
BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")
FAILED = "Error: "  # begins the result of a call that failed, since templates have no field for that


class ThreadState(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a thread's next request needs of this one, beyond its chat."""

    hidden_tools: list[Json] = []
    clearing: list[int] = []  # the positions of system messages that last only until the next user message
    effort: str | None = None  # that a system message has set


class Entry(NamedTuple):
    """One message of the chat, with the client's names for it and for its parts."""

    message: Json
    field: str
    part_fields: list[str]


class Turns:
    """A chat's messages and tools, as they are being read."""

    def __init__(self) -> None:
        self.tools = Tools()
        self.effort: str | None = None
        self.ignored: dict[str, None] = {}  # an ordered set
        self._entries: list[Entry | None] = []  # None where a message has been cleared
        self._clearing: list[int] = []
        self._inherited = 0

    def inherit(self, history: History, message_id: str) -> None:
        """Begins with a stored message's conversation and answer. Raises `ApiError` or `InvalidRequest`."""
        try:
            row = history.find(message_id, KIND, PREVIOUS)
        except ApiError as error:  # at this code, the SDKs send the whole conversation again
            raise ApiError(Failure(404, "thread_not_found", error.failure.message, PREVIOUS)) from None
        state = msgspec.convert(row.spec.reply_fields.get("thread", {}), ThreadState)
        messages, tools = earlier_messages(row, CALL_PREFIX), row.spec.conversation.tools or ()
        if len(msgspec.json.encode([messages, tools, state])) > settings.MAX_TEXT_BYTES:
            message = f"{PREVIOUS} names a thread of over {settings.MAX_TEXT_BYTES} bytes. Create a new one."
            raise InvalidRequest(message, PREVIOUS, "context_length_exceeded")
        self._entries = [Entry(one, PREVIOUS, []) for one in messages]
        self._clearing, self.effort, self._inherited = list(state.clearing), state.effort, len(self._entries)
        self.tools.inherit(tools, state.hidden_tools, PREVIOUS)

    def add_system_prompt(self, system: str | list[blocks.TextBlockParam]) -> None:
        parts = self._system_parts(numbered(system, "system"))
        if parts and not self._inherited:
            self._append({"role": "system"}, parts, "system")
        elif parts and self._messages()[0] != {"role": "system", "content": to_content(parts)}:
            message = "system differs from the thread's. Leave it out, or create a new thread."
            raise ApiError(Failure(400, "thread_fingerprint_mismatch", message, "system"))

    def add(self, turn: blocks.Turn, field: str) -> None:
        content = numbered(turn.content, f"{field}.content")
        match turn:
            case blocks.UserTurn():
                self._add_user(content, field)
            case blocks.AssistantTurn():
                self._add_assistant(content, field)
            case blocks.SystemTurn():
                self._add_system(turn, content, field)

    def clear_thinking(self, kept_turns: int) -> None:
        """Removes the thinking of all but the assistant's last turns. A turn goes on through its calls' results."""
        turns, in_turn = 0, False
        for message in reversed(self._messages()):
            if message["role"] == "assistant":
                turns, in_turn = turns + (not in_turn), True
                if turns > kept_turns:
                    message.pop("reasoning", None)
            in_turn &= message["role"] != "user"

    def give_to(self, chat: Translation) -> ThreadState:
        """Sets the chat's messages and tools. If the assistant has the last word, the answer carries on from it."""
        if self._entries and (last := self._entries[-1]) and last.message["role"] == "assistant":
            if len(self._entries) <= self._inherited or last.message.get("tool_calls"):
                raise InvalidRequest("messages must end with the user's turn, or with text to continue.", "messages")
            if last.message["content"] or last.message.get("reasoning"):
                chat.set("continue_final_message", value=True, field=last.field)
            else:
                self._entries.pop()
        clearing, wanted = [], set(self._clearing)
        for position, entry in enumerate(self._entries):
            if entry:
                clearing += [len(chat.messages)] if position in wanted else []
                chat.add_message(*entry)
        self.tools.give_to(chat)
        return ThreadState(hidden_tools=self.tools.hidden, clearing=clearing, effort=self.effort)

    def _add_user(self, content: list[tuple[Any, str]], field: str) -> None:
        """Adds each result as a message of its own, since it must follow its call, and then whatever else is said."""
        while self._clearing:
            self._entries[self._clearing.pop()] = None
        results = [(block, place) for block, place in content if isinstance(block, blocks.ToolResultBlockParam)]
        for result, place in results:
            parts = self._parts(numbered(result.content, f"{place}.content"))
            if result.is_error or result.status == "failed":
                first = parts.pop(0).value["text"] if parts and parts[0].value["type"] == "text" else ""
                parts.insert(0, text_part(FAILED + first.removeprefix(FAILED), place))
            self._append({"role": "tool", "tool_call_id": result.tool_use_id}, parts, place)
        if (parts := self._parts(content)) or not results:
            self._append({"role": "user"}, parts, field)

    def _add_assistant(self, content: list[tuple[Any, str]], field: str) -> None:
        thoughts, calls = [], []
        for block, _ in content:
            match block:
                case blocks.ThinkingBlockParam(thinking, signature):
                    thoughts.append(thinking or omitted_thinking(signature))
                case blocks.RedactedThinkingBlockParam():
                    self.ignored["redacted_thinking"] = None
                case blocks.ToolUseBlockParam(call_id, name, given):
                    function = {"name": name, "arguments": json.dumps(given or {}, ensure_ascii=False)}
                    calls.append({"id": call_id, "type": "function", "function": function})
        more = {name: value for name, value in (("reasoning", "".join(thoughts)), ("tool_calls", calls)) if value}
        self._append({"role": "assistant", **more}, self._parts(content), field)

    def _add_system(self, turn: blocks.SystemTurn, content: list[tuple[Any, str]], field: str) -> None:
        for block, place in content:
            match block:
                case blocks.ToolAdditionBlockParam(blocks.InlineTool(definition)):
                    self.tools.add(definition, f"{place}.tool.definition")
                case blocks.ToolAdditionBlockParam(blocks.NamedTool(name)):
                    self.tools.show(name, f"{place}.tool.name")
                case blocks.ToolRemovalBlockParam(blocks.NamedTool(name)):
                    self.tools.hide(name, f"{place}.tool.name")
        self.effort = (turn.output_config and turn.output_config.effort) or self.effort
        if parts := self._system_parts(content):
            self._clearing += [len(self._entries)] if turn.clear_at == "next_user_message" else []
            self._append({"role": "system"}, parts, field)

    def _system_parts(self, content: list[tuple[Any, str]]) -> list[Part]:
        parts = []
        for part in to_parts(content):
            if billing := BILLING_LINE.match(text := part.value["text"]):
                self.ignored["x-anthropic-billing-header"], text = None, text[billing.end() :]
            parts += [text_part(text, part.field)] if text else []
        return parts

    def _parts(self, content: list[tuple[Any, str]]) -> list[Part]:
        for block, _ in content:
            match block:
                case blocks.ToolReferenceBlockParam(name):
                    self.tools.load(name)
                case blocks.DocumentBlockParam(citations=asked) | blocks.SearchResultBlockParam(citations=asked):
                    self.ignored |= {"citations": None} if asked and asked.enabled else {}
        return list(to_parts(content))

    def _append(self, message: Json, parts: list[Part], field: str) -> None:
        content = to_content(parts)
        part_fields = [] if isinstance(content, str) else [part.field for part in parts]
        self._entries.append(Entry({**message, "content": content}, field, part_fields))

    def _messages(self) -> list[Json]:
        return [entry.message for entry in self._entries if entry]
