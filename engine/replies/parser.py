"""Takes a reply apart as it grows: thinking, content and tool calls. How the text is cut up changes nothing.

The grammar has made sure that calls are well formed, so this only has to find their parts.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from typing import NamedTuple, NoReturn, TypeVar

from engine.messages import CallPiece, Function, Reply
from engine.replies.formats import FORMATS, NAME, Pairs

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields when it needs more text

_NAME = re.compile(f"{NAME}*")
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates show them to their model


class Parts(NamedTuple):
    content: str
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()


class ReplyParser:
    def __init__(self, reply: Reply, *, structured: bool) -> None:
        self.is_thinking = reply.thinking_open
        self._reply = reply
        self._format = FORMATS[reply.call_format]
        self._structured = structured
        self._unread, self._final = "", False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[CallPiece] = []
        self._index = -1  # of the call being read
        self._reading = self._read()

    def feed(self, text: str, *, final: bool = False) -> Parts:
        """At the end, what was held back in case it began a mark is given out, except inside a call."""
        self._unread, self._final = self._unread + text, final
        next(self._reading)
        parts = Parts("".join(self._content), "".join(self._reasoning), tuple(self._calls))
        for taken in (self._content, self._reasoning, self._calls):
            taken.clear()
        return parts

    def _read(self) -> Reading[None]:
        reply, form = self._reply, self._format
        if reply.thinking:
            yield from self._read_thinking(*reply.thinking)
        if not reply.functions:
            calling = False
        elif not form.trigger:
            calling = yield from self._begins_with([head for f in reply.functions for head in form.heads(f.name)])
        elif self._structured or reply.must_call:
            calling = yield from self._begins_with([form.trigger])
        else:
            yield from self._pass_until([form.trigger], self._content.append, trim=" \n")
            calling, self._unread = True, form.trigger + self._unread
        while calling:
            yield from self._read_call()
        yield from self._pass_until([], self._content.append)

    def _read_thinking(self, opening: str, closing: str) -> Reading[None]:
        if not self.is_thinking:
            if not (yield from self._begins_with([opening, "\n" + opening])):
                return
            yield from self._pass_until([opening])
        self.is_thinking = True
        while (yield from self._begins_with(["\n"])):
            self._take(1)
        yield from self._pass_until([closing], self._reasoning.append, trim="\n")
        self.is_thinking = False
        for _ in range(2):
            self._take((yield from self._begins_with(["\n"])))

    def _read_call(self) -> Reading[None]:
        yield from self._pass_until([self._format.before_name])
        while (length := _NAME.match(self._unread).end()) == len(self._unread):  # type: ignore[union-attr]
            yield
        name, self._index = self._take(length), self._index + 1
        self._calls.append(CallPiece(self._index, name, ""))
        if self._format.pairs:
            unknown = Function(name, "", None)  # a caller's own grammar can spell a call of anything
            function = next((f for f in self._reply.functions if f.name == name), unknown)
            yield from self._read_pairs(self._format.pairs, function)
        else:
            yield from self._read_object()

    def _read_object(self) -> Reading[None]:
        yield from self._pass_until(["{"])
        self._add("{")
        depth, quoted, escaped = 1, False, False
        while True:
            for position, letter in enumerate(self._unread):
                if quoted:
                    quoted, escaped = escaped or letter != '"', not escaped and letter == "\\"
                    continue
                quoted, depth = letter == '"', depth + (letter == "{") - (letter == "}")
                if depth == 0:
                    self._add(self._take(position + 1))
                    return
            self._add(self._take(len(self._unread)))
            yield

    def _read_pairs(self, pairs: Pairs, function: Function) -> Reading[None]:
        self._add("{")
        separator = ""
        while (yield from self._pass_until([pairs.before_key, pairs.end])) == pairs.before_key:
            key = yield from self._collect(pairs.after_key)
            yield from self._pass_until([pairs.before_value])
            self._add(f"{separator}{_quoted(key)}: ")
            separator = ", "
            if key in function.text_keys:
                self._add('"')
                yield from self._pass_until([pairs.after_value], lambda text: self._add(_quoted(text)[1:-1]))
                self._add('"')
                continue
            value = yield from self._collect(pairs.after_value)
            while function.schema and not _is_json(value):  # the tag stood inside a JSON string
                value += pairs.after_value + (yield from self._collect(pairs.after_value))
            self._add(value if _is_json(value) else _PYTHON.get(value) or _quoted(value))
        self._add("}")

    def _add(self, arguments: str) -> None:
        if self._calls and self._calls[-1].index == self._index:
            last = self._calls.pop()
            self._calls.append(CallPiece(self._index, last.name, last.arguments + arguments))
        elif arguments:
            self._calls.append(CallPiece(self._index, None, arguments))

    def _begins_with(self, marks: Collection[str]) -> Reading[bool]:
        while not self._unread.startswith(tuple(marks)):
            if self._final or not any(mark.startswith(self._unread) for mark in marks):
                return False
            yield
        return True

    def _collect(self, mark: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._pass_until([mark], pieces.append)
        return "".join(pieces)

    def _pass_until(self, marks: list[str], give: Callable[[str], object] = len, trim: str = "") -> Reading[str]:
        """Give out all that precedes the first of the marks, less `trim` at its end. Skips and returns that mark."""
        while not (found := [(start, mark) for mark in marks if (start := self._unread.find(mark)) >= 0]):
            text = self._unread
            if not self._final or self._index >= 0:
                starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
                held = next((i for i in starts if any(mark.startswith(text[i:]) for mark in marks)), len(text))
                text = text[:held].rstrip(trim)
            give(self._take(len(text)))
            yield
        start, mark = min(found)
        give(self._take(start).rstrip(trim))
        self._take(len(mark))
        return mark

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_json(text: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    with suppress(ValueError, RecursionError):
        json.loads(text, parse_int=str, parse_constant=refuse)
        return True
    return False
