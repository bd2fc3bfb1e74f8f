"""Rewrites of a chat's history. Each removes one pattern of messages that some chat templates drop or refuse.

Every rewrite keeps all text and calls, keeps media in their order, and takes time in proportion to the history. A
"result" is a message with the role "tool".
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from engine.chat.content import Content, is_blank, join, with_text
from engine.chat.messages import Message

History = Sequence[Message]

SYSTEM_ROLES = ("system", "developer")
BLANK = "…"  # the text of an empty message, for templates that refuse those


def parse_arguments(messages: History) -> History:
    """Parses each call's arguments from JSON text. Blank text and null become `{}`, and broken JSON stays text."""

    def parsed(given: Any) -> Any:
        with suppress(ValueError, RecursionError):
            if isinstance(given, str):
                value = json.loads(given.strip() or "null")
                json.dumps(value, ensure_ascii=False).encode()  # fails if an escape spelled a lone surrogate
                given = value
        return {} if given is None else given

    return [with_arguments(message, parsed) for message in messages]


def wrap_arguments(messages: History) -> History:
    """Wraps arguments that aren't an object, such as truncated JSON, as `{"arguments": value}`."""
    return [with_arguments(m, lambda a: a if isinstance(a, Mapping) else {"arguments": a}) for m in messages]


def rename_developer(messages: History) -> History:
    """Turns developer messages into system messages."""
    return [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]


def merge_first_systems(messages: History) -> History:
    """Merges the system messages that open the chat into one."""
    count = _count_first_systems(messages)
    return [_merge(messages[:count]), *messages[count:]] if count else messages


def move_later_systems(messages: History) -> History:
    """Applies `move_all_systems` to the system messages that come in mid-chat."""
    count = _count_first_systems(messages)
    return [*messages[:count], *move_all_systems(messages[count:])]


def move_all_systems(messages: History) -> History:
    """Merges each system message into the user message beside it, or makes it a user message if there is none."""
    moved: list[Message] = []
    for is_input, group in groupby(messages, lambda message: message["role"] in (*SYSTEM_ROLES, "user")):
        run = list(group)
        has_system = is_input and any(message["role"] != "user" for message in run)
        moved += [{**_merge(run), "role": "user"}] if has_system else run
    return moved


def move_stray_results(messages: History) -> History:
    """Moves each result that doesn't directly follow its call into a user message."""
    moved: list[Message] = []
    for message, results in _with_results(messages):
        count = len(message.get("tool_calls") or ()) if message else 0
        moved += [message, *results[:count]] if message else []
        if strays := [wrap_result(result["content"]) for result in results[count:]]:
            moved.append({"role": "user", "content": join(strays, "\n")})
    return moved


def answer_every_call(messages: History) -> History:
    """Adds an empty result for each call that has none, unless the chat ends with that call."""
    answered: list[Message] = []
    for message, results in _with_results(messages):
        answered += [message, *results] if message else results
        if message and (results or message is not messages[-1]):
            unanswered = [call for call, result in _pair_calls(message, results) if result is None]
            answered += [{"role": "tool", "tool_call_id": call.get("id"), "content": ""} for call in unanswered]
    return answered


def match_result_ids(messages: History) -> History:
    """Gives a result whose id is missing or unknown the id of a call that has no result yet."""
    matched: list[Message] = []
    for message, results in _with_results(messages):
        if message and message.get("tool_calls"):
            numbered = enumerate(_pair_calls(message, results), start=len(matched))
            pairs = [({**call, "id": call.get("id") or f"call{i:05}"}, result) for i, (call, result) in numbered]
            message = {**message, "tool_calls": [call for call, _ in pairs]}
            results = [{**r, "tool_call_id": call["id"]} for call, r in pairs if r] + results[len(pairs) :]
        matched += [message, *results] if message else results
    return matched


def merge_users(messages: History) -> History:
    """Merges consecutive user messages."""
    return _merge_runs(messages, "user")


def merge_assistants(messages: History) -> History:
    """Merges consecutive assistant messages."""
    return _merge_runs(messages, "assistant")


def split_parallel_calls(messages: History) -> History:
    """Gives each call an assistant message of its own, followed by its result."""
    split: list[Message] = []
    for message, results in _with_results(messages):
        pairs = _pair_calls(message, results) if message else []
        split += [message] if message and not pairs else []
        for position, (call, result) in enumerate(pairs):
            turn = message if message and not position else {"role": "assistant"}
            split += [{**turn, "tool_calls": [call]}, *([result] if result else [])]
        split += results[len(pairs) :]
    return split


def split_text_from_calls(messages: History) -> History:
    """Splits an assistant message that has both text and calls into two messages."""
    split: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and not is_blank(message.get("content")):
            split += [{"role": message["role"], "content": message["content"]}, {**message, "content": None}]
        else:
            split.append(message)
    return split


def move_text_before_calls(messages: History) -> History:
    """Moves what the assistant said before its calls into their first result."""
    moved: list[Message] = []
    for message in messages:
        said = moved[-2] if len(moved) > 1 and message["role"] == "tool" and moved[-1].get("tool_calls") else None
        if said and said["role"] == "assistant" and not said.get("tool_calls") and is_blank(moved[-1].get("content")):
            del moved[-2]
            told = join(["Before this call, the assistant said:", said.get("content")], " ")
            message = {**message, "content": join([told, message["content"]])}
        moved.append(message)
    return moved


def open_with_user(messages: History) -> History:
    """Adds an empty user message if the assistant speaks first.

    A chat of only system messages becomes one user message.
    """
    count = _count_first_systems(messages)
    if count == len(messages):
        return move_all_systems(messages)
    opening = [] if messages[count]["role"] == "user" else [{"role": "user", "content": ""}]
    return [*messages[:count], *opening, *messages[count:]]


def close_results(messages: History) -> History:
    """Adds an empty assistant message between a result and a user message that follows it."""
    closed: list[Message] = []
    for message in messages:
        if closed and closed[-1]["role"] == "tool" and message["role"] == "user":
            closed.append({"role": "assistant", "content": ""})
        closed.append(message)
    return closed


def fill_blanks(messages: History) -> History:
    """Gives each message that has neither content nor calls the text `BLANK`."""
    return [{**m, "content": BLANK} if is_blank(m.get("content")) and not m.get("tool_calls") else m for m in messages]


def write_calls_as_text(messages: History, note: str = "") -> History:
    """Writes calls into the assistant's text, and their results into a user message.

    `note` ends such a message, unless the user's own words do.
    """
    plain: list[Message] = []
    results: list[Content] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(wrap_result(message["content"]))
            continue
        if results and message["role"] == "user":  # many templates insist that turns alternate
            message = {**message, "content": join([*results, message["content"]], "\n")}
        elif results:
            plain.append({"role": "user", "content": join([*results, note], "\n")})
        if calls := [_call_as_text(call["function"]) for call in message.get("tool_calls") or ()]:
            message = {**message, "tool_calls": None, "content": join([message.get("content"), *calls], "\n")}
        plain.append(message)
        results = []
    return [*plain, {"role": "user", "content": join([*results, note], "\n")}] if results else plain


def wrap_result(content: Content) -> Content:
    """Wraps a result in `<tool_response>` tags, escaping any closing tag inside it."""
    inside = with_text(content, lambda text: text.replace("</tool_response>", r"<\/tool_response>"))
    return join(["<tool_response>", inside, "</tool_response>"], "\n")


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """Returns the message with `change` applied to the arguments of each of its calls."""
    calls = [
        {**call, "function": {**call["function"], "arguments": change(call["function"].get("arguments"))}}
        for call in message.get("tool_calls") or ()
    ]
    return {**message, "tool_calls": calls} if calls else message


def _count_first_systems(messages: History) -> int:
    return next((i for i, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), len(messages))


def _merge(run: History) -> Message:
    if len(run) == 1:
        return run[0]
    fields = {name: value for message in run for name, value in message.items() if value}
    calls = [call for message in run for call in message.get("tool_calls") or ()]
    return {**fields, "role": run[0]["role"], "content": join(m.get("content") for m in run), "tool_calls": calls}


def _merge_runs(messages: History, role: str) -> History:
    runs = groupby(messages, lambda message: message["role"] == role)
    return [message for is_role, run in runs for message in ([_merge(list(run))] if is_role else run)]


def _with_results(messages: History) -> list[tuple[Message | None, list[Message]]]:
    """Returns each message that isn't a result, with the results that follow it.

    The first entry is None, with any results that open the chat.
    """
    groups: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message["role"] == "tool":
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _pair_calls(message: Message, results: History) -> list[tuple[Message, Message | None]]:
    """Pairs each call with its result, by id or else by position. The pairs are in the order of the results."""
    calls = dict(enumerate(message.get("tool_calls") or ()))
    results = results[: len(calls)]
    positions: defaultdict[str, deque[int]] = defaultdict(deque)
    for position, call in calls.items():
        positions[ascii(call.get("id"))].append(position)
    named = [calls.pop(own.popleft()) if (own := positions[ascii(r.get("tool_call_id"))]) else None for r in results]
    others = iter(calls.values())
    answered = [(call or next(others), result) for call, result in zip(named, results, strict=True)]
    return [*answered, *((call, None) for call in others)]


def _call_as_text(function: Mapping[str, Any]) -> str:
    call = json.dumps({"name": function.get("name"), "arguments": function["arguments"]}, ensure_ascii=False)
    return "<tool_call>\n" + call.replace("</tool_call>", r"<\/tool_call>") + "\n</tool_call>"
