"""Parses a reply into thinking, content and tool calls as it streams. How the text is chunked changes nothing.

The grammar has made sure that calls are well formed, so the parser only has to find their parts.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from typing import NamedTuple, TypeVar

from engine.grammar.argument_types import NULLS, PYTHON_CONSTANTS, is_json, to_json
from engine.grammar.formats import FORMATS, NAME, ArgumentTags, Channels, Notation
from engine.types.messages import Argument, CallPiece, Function, ReplyFormat

T = TypeVar("T")
Parsing = Generator[None, None, T]  # yields when it needs more text, and returns a T

_NAME = re.compile(f"{NAME}*")
_PUNCTUATION = {"{": "{", "(": "{", "[": "[", "}": "}", ")": "}", "]": "]", ",": ", ", ":": ": ", "=": ": ", " ": ""}


class ParsedText(NamedTuple):
    """What one chunk of text added to the reply."""

    content: str
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()


class ReplyParser:
    """An incremental parser for every format in `FORMATS`. It gives a call's arguments as JSON, whatever the format.

    Its `_read` methods are generators that yield when they need more text, and `feed` resumes them.
    """

    def __init__(self, reply: ReplyFormat, *, structured: bool) -> None:
        self.is_thinking = reply.thinking_open
        self._reply = reply
        self._format = FORMATS[reply.call_format]
        self._structured = structured
        self._unread, self._final = "", False
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[CallPiece] = []
        self._index = -1  # of the call being read
        self._parsing = self._read()

    def feed(self, text: str, *, final: bool = False) -> ParsedText:
        """Parses the next chunk, holding back an ending that could begin a delimiter.

        With `final`, what was held back is returned too, except inside a call.
        """
        self._unread, self._final = self._unread + text, final
        next(self._parsing)
        parts = ParsedText("".join(self._content), "".join(self._reasoning), tuple(self._calls))
        for taken in (self._content, self._reasoning, self._calls):
            taken.clear()
        return parts

    def _read(self) -> Parsing[None]:
        reply, form = self._reply, self._format
        if form.channels:
            yield from self._read_messages(form.channels)
        if reply.thinking:
            yield from self._read_thinking(*reply.thinking)
        if not reply.functions:
            calling = False
        elif not form.trigger:
            calling = yield from self._begins_with([text for f in reply.functions for text in form.prefixes(f.name)])
        elif self._structured or reply.must_call:
            calling = yield from self._begins_with([form.trigger])
        else:
            yield from self._read_until([form.trigger], self._content.append, trim=" \n")
            calling, self._unread = True, form.trigger + self._unread
        while calling:
            yield from self._read_until([(self._index >= 0 and form.before_later_name) or form.before_name])
            while (length := _NAME.match(self._unread).end()) == len(self._unread):  # type: ignore[union-attr]
                yield
            yield from self._read_call(self._take(length))
        yield from self._read_until([], self._content.append)

    def _read_thinking(self, opening: str, closing: str) -> Parsing[None]:
        if not self.is_thinking:
            if not (yield from self._begins_with([opening, "\n" + opening])):
                return
            yield from self._read_until([opening])
        self.is_thinking = True
        while (yield from self._begins_with(["\n"])):
            self._take(1)
        yield from self._read_until([closing], self._reasoning.append, trim="\n")
        self.is_thinking = False
        for _ in range(2):
            self._take((yield from self._begins_with(["\n"])))

    def _read_messages(self, channels: Channels) -> Parsing[None]:
        """Reads a reply that is a series of messages with headers, and never returns.

        Text without a header is content, and a structured answer runs to the end of the reply.
        """
        reply = self._reply
        names = {function.name for function in reply.functions}
        starts = [*channels.header_starts, *(f"{name}<|" for name in names)]
        call = re.compile(channels.call.replace("@", f"({NAME}+)"))
        header = channels.thinking if reply.thinking_open else "" if reply.thinking is None else None
        while True:
            if header is None:
                self._take(len(channels.start) * (yield from self._begins_with([channels.start])))
                has_header = yield from self._begins_with(starts)
                header = "".join((yield from self._collect(*channels.header_ends))) if has_header else ""
            called = call.fullmatch(header)
            if called and (name := next(filter(None, called.groups()))) in names:
                yield from self._read_call(name)
                yield from self._read_until([channels.end])
            elif _channel(header) == _channel(channels.thinking):
                self.is_thinking = True
                yield from self._read_until([channels.end], self._reasoning.append)
                self.is_thinking = False
            else:
                yield from self._read_until([] if self._structured else [channels.end], self._content.append)
            header = None

    def _read_call(self, name: str) -> Parsing[None]:
        form, self._index = self._format, self._index + 1
        self._calls.append(CallPiece(self._index, name, ""))
        if form.tags:
            unknown = Function(name, "", None)  # a caller's own grammar can spell a call of anything
            yield from self._read_tagged(form.tags, next((f for f in self._reply.functions if f.name == name), unknown))
        elif form.notation and not (yield from self._begins_with(["(**"])):
            yield from self._read_notation(form.notation)
        else:
            yield from self._read_until([form.before_arguments])
            yield from self._read_object()

    def _read_object(self) -> Parsing[None]:
        """Reads arguments that are a JSON object, up to its closing brace."""
        yield from self._read_until(["{"])
        self._add("{")
        depth, quoted, escaped = 1, False, False
        while True:
            for position, char in enumerate(self._unread):
                if quoted:
                    quoted, escaped = escaped or char != '"', not escaped and char == "\\"
                    continue
                quoted, depth = char == '"', depth + (char == "{") - (char == "}")
                if depth == 0:
                    self._add(self._take(position + 1))
                    return
            self._add(self._take(len(self._unread)))
            yield

    def _read_tagged(self, tags: ArgumentTags, function: Function) -> Parsing[None]:
        """Reads arguments that are tagged keys and values."""
        self._add("{")
        arguments = {one.key: one for one in (*function.typed, *(Argument(k, ("string",)) for k in function.text_keys))}
        separator = ""
        while (yield from self._read_until([tags.before_key, tags.end])) == tags.before_key:
            key, _ = yield from self._collect(tags.after_key)
            gap, _ = yield from self._collect(tags.before_value)
            self._add(f"{separator}{_quoted(key)}: ")
            separator, argument = ", ", arguments.get(key) or arguments.get(None) or Argument(key)
            may_be_text = "string" in argument.types or not argument.types
            if tags.string_flag and tags.string_flag in gap and may_be_text and not function.schema:
                argument = Argument(key, ("string",))
            yield from self._read_value(tags.after_value, argument, enforced=bool(function.schema))
        self._add("}")

    def _read_value(self, end: str, argument: Argument, *, enforced: bool) -> Parsing[None]:
        """Reads one tagged value. A string is streamed, and any other value is converted once it is whole."""
        nulls = [null + end for null in NULLS if "null" in argument.types]
        if set(argument.types) - {"null"} == {"string"} and not (yield from self._begins_with(nulls)):
            yield from self._read_text(end)
            return
        value, _ = yield from self._collect(end)
        while enforced and not argument.types and not is_json(value):  # the tag stood inside a JSON string
            value += end + (yield from self._collect(end))[0]
        self._add(to_json(value, argument))

    def _read_text(self, end: str) -> Parsing[None]:
        self._add('"')
        yield from self._read_until([end], lambda text: self._add(_quoted(text)[1:-1]))
        self._add('"')

    def _read_notation(self, notation: Notation) -> Parsing[None]:
        """Reads arguments that are nearly JSON, translating their keys, strings and punctuation."""
        depth = 0
        while True:
            while not self._unread:
                yield
            if notation.quote and (yield from self._begins_with([notation.quote])):
                self._take(len(notation.quote))
                yield from self._read_text(notation.quote)
            elif self._unread[0] in "'\"":
                yield from self._read_escaped(self._take(1))
            elif self._unread[0] in _PUNCTUATION:
                self._add(_PUNCTUATION[sign := self._take(1)])
                if (depth := depth + (sign in "{[(") - (sign in "}])")) == 0:
                    return
            else:
                word, end = yield from self._collect(*":=,}])")
                self._unread = end + self._unread
                self._add(_quoted(word) if end in ":=" else PYTHON_CONSTANTS.get(word, word))

    def _read_escaped(self, quote: str) -> Parsing[None]:
        """Reads the rest of a Python or JSON string, after its opening quote."""
        self._add('"')
        while (yield from self._read_until([quote, "\\"], lambda text: self._add(_quoted(text)[1:-1]))) != quote:
            while not self._unread:
                yield
            self._add("'" if (char := self._take(1)) == "'" else "\\" + char)
        self._add('"')

    def _add(self, arguments: str) -> None:
        """Adds JSON text to the arguments of the call being read."""
        if self._calls and self._calls[-1].index == self._index:
            last = self._calls.pop()
            self._calls.append(CallPiece(self._index, last.name, last.arguments + arguments))
        elif arguments:
            self._calls.append(CallPiece(self._index, None, arguments))

    def _begins_with(self, delimiters: Collection[str]) -> Parsing[bool]:
        """Waits until it can tell whether the unread text starts with one of the delimiters. Consumes nothing."""
        while not self._unread.startswith(tuple(delimiters)):
            if self._final or not any(delimiter.startswith(self._unread) for delimiter in delimiters):
                return False
            yield
        return True

    def _collect(self, *delimiters: str) -> Parsing[tuple[str, str]]:
        """Reads through the first of the delimiters, and returns the text before it and that delimiter."""
        pieces: list[str] = []
        delimiter = yield from self._read_until(delimiters, pieces.append)
        return "".join(pieces), delimiter

    def _read_until(self, ends: Collection[str], emit: Callable[[str], object] = len, trim: str = "") -> Parsing[str]:
        """Emits all the text before the first of `ends`, less `trim` at its end, then consumes and returns that end.

        By default the text is dropped.
        """
        initials = {end[:1] for end in ends}
        while not (found := [(start, end) for end in ends if (start := self._unread.find(end)) >= 0]):
            text = self._unread
            if not self._final or self._index >= 0:
                if not initials.isdisjoint(text):
                    starts = range(max(0, len(text) - max(map(len, ends))), len(text))
                    text = text[: next((i for i in starts if any(end.startswith(text[i:]) for end in ends)), None)]
                text = text.rstrip(trim)
            emit(self._take(len(text)))
            yield
        start, end = min(found)
        emit(self._take(start).rstrip(trim))
        self._take(len(end))
        return end

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken


def _channel(header: str) -> str:
    """Returns a header up to the end of its first word, which names its channel."""
    return re.split(r"(?<=\w)(?= |<\|)", header)[0]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
