"""Turns a response's input items into a chat's messages. An assistant's thinking, text and calls become one message."""

import json
from typing import Any

import msgspec
from django.conf import settings

from engine.types import InvalidRequest
from inference_site.common.errors import ApiError, Failure
from inference_site.protocols.base import Json
from inference_site.protocols.history import History, call_id, earlier_messages
from inference_site.protocols.responses import segments
from inference_site.protocols.responses.body import InputItem, read_object, require
from inference_site.protocols.responses.parts import read_content, read_text
from inference_site.protocols.responses.segments import Segment
from inference_site.protocols.responses.tools import SEARCH, Toolbox, custom_arguments, function_name
from inference_site.protocols.translation import Translation

MAX_REFERENCED = 2048  # stored responses whose items one input may refer to
PREVIOUS = "previous_response_id"
UNFINISHED = ("in_progress", "incomplete")


class InputReader:
    """Reads one request's input into a `Translation`, and the tools that its items bring into a `Toolbox`."""

    def __init__(self, chat: Translation, toolbox: Toolbox, history: History) -> None:
        self.ignored: list[str] = []
        self.continues = False  # whether the last item is an assistant's text that the model is to carry on
        self._chat = chat
        self._toolbox = toolbox
        self._history = history
        self._turn: Json = {}  # the assistant's message that the next item may belong to
        self._later_texts: list[tuple[Json, list[str]]] = []  # what each such message said after its first call
        self._referenced: dict[str, list[Segment]] = {}
        self._recalled_bytes = 0

    def add_previous(self, response_id: str) -> None:
        """Adds a stored response's input and output, with the tools that its items brought but not its instructions."""
        row = self._history.find(response_id, segments.KIND, PREVIOUS)
        messages = earlier_messages(row, segments.CALL_PREFIX)[bool(row.spec.reply_fields.get("instructions")) :]
        if segments.ends_inside_call(row.output[0]):
            messages[-1]["tool_calls"].pop()
        self._count_recalled(len(msgspec.json.encode([messages, row.spec.reply_fields.get("added_tools")])), PREVIOUS)
        self._toolbox.inherit(row.spec.reply_fields, PREVIOUS)
        for message in messages:
            self._chat.add_message(message, PREVIOUS)

    def add_items(self, items: list[Any]) -> None:
        """Adds all the items of the body's `input`."""
        for index, item in enumerate(items):
            self._add_item(item, f"input[{index}]")
        for turn, texts in self._later_texts:
            turn["content"] += "".join(texts)

    def _add_item(self, given: Any, field: str) -> None:
        item = read_object(InputItem, given, field, "content", "summary", "output", "tools")
        self.continues = False
        match item.type or ("item_reference" if item.role is None and item.id else "message"):
            case "message":
                self._add_message(item, field)
            case "agent_message":
                self._add_turn({"role": "user"}, item.content, field, "content")
            case "reasoning":
                name = "content" if item.content else "summary"
                if text := read_text(getattr(item, name) or "", f"{field}.{name}"):
                    self._add_reasoning(text, field)
                elif item.encrypted_content:  # another service's, which only that can read
                    self.ignored.append(f"{field}.encrypted_content")
            case "function_call" | "custom_tool_call" | "tool_search_call":
                self._add_call(item.call_id or item.id, *_call(item, field), field)
            case "function_call_output" | "custom_tool_call_output":
                self._add_turn({"role": "tool", "tool_call_id": item.call_id}, item.output, field, "output")
            case "tool_search_output":
                found = self._toolbox.add(item.tools, f"{field}.tools", load=True)
                text = json.dumps({"loaded_tools": found})
                self._add_turn({"role": "tool", "tool_call_id": item.call_id}, text, field, "tools")
            case "additional_tools":
                self._toolbox.add(item.tools, f"{field}.tools")
            case "item_reference":
                self._add_referenced(require(item.id, f"{field}.id"), field)
            case other:
                message = f"{field} has the type {other[:100]!a}, which only OpenAI's service reads. Leave it out."
                raise InvalidRequest(message, f"{field}.type", "unsupported_parameter")

    def _add_message(self, item: InputItem, field: str) -> None:
        if require(item.role, f"{field}.role", "user, assistant, system or developer") != "assistant":
            self._add_turn({"role": item.role}, item.content, field, "content")
            return
        self._add_text(read_text(item.content or "", f"{field}.content"), field)
        self.continues = item.status in UNFINISHED and "tool_calls" not in self._turn

    def _add_turn(self, message: Json, content: Any, field: str, name: str) -> None:
        message["content"], part_fields = read_content(content, f"{field}.{name}")
        self._chat.add_message(message, field, part_fields)
        self._turn = {}

    def _assistant(self, field: str, *, anew: bool = False) -> Json:
        """Returns the assistant's message that an item belongs to."""
        if anew or not self._turn:
            self._turn = {"role": "assistant", "content": ""}
            self._chat.add_message(self._turn, field)
        return self._turn

    def _add_reasoning(self, text: str, field: str) -> None:
        has_text = self._turn.get("content") or ("tool_calls" in self._turn and self._later_texts[-1][1])
        self._assistant(field, anew="reasoning" in self._turn or bool(has_text))["reasoning"] = text

    def _add_text(self, text: str, field: str) -> None:
        if "tool_calls" in self._turn:  # any number may follow, so they are joined once
            self._later_texts[-1][1].append(text)
        else:
            self._assistant(field, anew=bool(self._turn.get("content")))["content"] = text

    def _add_call(self, given_id: str | None, name: str, arguments: Any, field: str) -> None:
        call = {"id": given_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        if "tool_calls" not in (turn := self._assistant(field)):
            self._later_texts.append((turn, []))
        turn.setdefault("tool_calls", []).append(call)

    def _add_referenced(self, item_id: str, field: str) -> None:
        response_id, segment = self._find_item(item_id, f"{field}.id")
        self._count_recalled(len((text := segment.text).encode()), field)
        if call := segment.call:
            self._add_call(call_id(segments.CALL_PREFIX, response_id, 0, call.index), call.name or "", text, field)
        else:
            (self._add_text if segment.kind == "text" else self._add_reasoning)(text, field)

    def _find_item(self, item_id: str, field: str) -> tuple[str, Segment]:
        """Returns the stored response and the segment that an output item's id stands for. Raises `ApiError`."""
        if found := segments.ITEM_ID.fullmatch(item_id):
            response_id, position = segments.ID_PREFIX + found[1], int(found[2])
            if response_id not in self._referenced:
                if len(self._referenced) == MAX_REFERENCED:
                    raise InvalidRequest(f"An input refers to at most {MAX_REFERENCED} stored responses.", field)
                answer = self._history.find_answer(response_id, segments.KIND, field)
                self._count_recalled(len(answer.token_ids), field)
                self._referenced[response_id] = segments.segments_of(msgspec.structs.replace(answer, logprobs=[]))
            known = self._referenced[response_id]
            if position <= len(known):  # the one past the end is the empty message of an answer that has no text
                return response_id, known[position] if position < len(known) else Segment("text", position)
        raise ApiError(Failure(404, "request_not_found", f"{field} names no item of a stored response.", field))

    def _count_recalled(self, size: int, field: str) -> None:
        """Bounds what a short body can bring in from stored responses."""
        self._recalled_bytes += size
        if self._recalled_bytes > settings.MAX_TEXT_BYTES:
            message = f"The stored items that this request brings in are over {settings.MAX_TEXT_BYTES} bytes."
            raise InvalidRequest(f"{message} Begin a new conversation.", field, "context_length_exceeded")


def _call(item: InputItem, field: str) -> tuple[str, Any]:
    """Returns the function and the arguments that a call of any type of tool stands for."""
    if item.type == "tool_search_call":
        return SEARCH, item.arguments or {}
    name = function_name(require(item.name, f"{field}.name"), item.namespace)
    return name, custom_arguments(item.input or "") if item.type == "custom_tool_call" else item.arguments or "{}"
