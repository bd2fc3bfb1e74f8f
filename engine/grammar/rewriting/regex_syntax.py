"""Parses a schema's pattern, as JavaScript or Python spells it, and writes it in the syntax of Rust's regexes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # of code points, in order, each with its last one included

LAST = 0x10FFFF
MAX_NESTING = 64
CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (
        *((9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A)),
        *((0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)),
    ),
}
CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0, "b": 8}
QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,9})\}|\{(\d{0,9}),(\d{0,9})\})\??")
OPENING = re.compile(r"\((?:\?(?::|P?<\w+>|(<?)([=!]))|(?!\?))")
CODE_POINT = re.compile(r"[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})")
PROPERTY = re.compile(r"\\[pP](\{[\w=]+\}|\w)")
RUST_CLASS = re.compile(r"\[:\^?[a-z]+:\]|&&\[")


class UnsupportedPattern(ValueError):
    """Raised for a pattern that can't be rewritten. Its message says why."""


@dataclass(frozen=True, eq=False)
class Characters:
    """Any one character of a set."""

    ranges: Ranges
    source: str = ""  # the set as it was written, if it has a Unicode property, whose ranges aren't known here


@dataclass(frozen=True, eq=False)
class Concatenation:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Repetition:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Lookaround:
    item: "Node"
    behind: bool
    negative: bool


Node = Characters | Concatenation | Alternation | Repetition | Lookaround | str  # a string is the anchor ^ or $

ANY = Characters(((0, LAST),))
WORD = Characters(CLASSES["w"])


def parse(pattern: str) -> Node:
    """Returns a pattern's tree, or raises `UnsupportedPattern`."""
    parser = _Parser(pattern)
    tree = parser.alternation(0)
    if parser.at < len(pattern):
        raise UnsupportedPattern("it closes a group that isn't open")
    return tree


def write(node: Node) -> str:
    """Returns the text of a tree that has no lookarounds."""
    match node:
        case Characters(ranges, source):
            return source or write_set(ranges)
        case Concatenation(items):
            return "".join(map(write, items))
        case Alternation(items):
            return f"(?:{'|'.join(map(write, items))})"
        case Repetition(item, least, most):
            inner = write(item) if isinstance(item, Characters | Alternation) else f"(?:{write(item)})"
            return f"{inner}{{{least},{'' if most is None else most}}}"
    assert isinstance(node, str)
    return node


def write_set(ranges: Ranges) -> str:
    """Returns the text that matches one character of these ranges."""

    def one(code: int) -> str:
        return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"

    ranges = complement((*complement(ranges), (0xD800, 0xDFFF)))  # Rust has no surrogates
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return one(ranges[0][0])
    listed = "".join(one(low) if low == high else f"{one(low)}-{one(high)}" for low, high in ranges)
    return f"[{listed}]" if listed else r"[^\s\S]"


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Returns the code points outside these ranges, which may overlap and come in any order."""
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (LAST + 1, LAST + 1)]:
        gaps += [(start, low - 1)] if low > start else []
        start = max(start, high + 1)
    return tuple(gaps)


def walk(node: Node) -> Iterator[Node]:
    """Yields a node and all those inside it."""
    yield node
    for inner in [node.item] if isinstance(node, Repetition | Lookaround) else getattr(node, "items", ()):
        yield from walk(inner)


class _Parser:
    def __init__(self, text: str) -> None:
        self.at = 0
        self._text = text

    def alternation(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise UnsupportedPattern(f"its groups are nested more than {MAX_NESTING} deep")
        cases: list[list[Node]] = [[]]
        while self.at < len(self._text) and self._text[self.at] != ")":
            if self._take("|"):
                cases.append([])
                continue
            item = self._atom(depth)
            if found := self._match(QUANTIFIER):
                item = Repetition(item, *_counts(found))
            cases[-1] += item.items if isinstance(item, Concatenation) else [item]
        joined = tuple(case[0] if len(case) == 1 else Concatenation(tuple(case)) for case in cases)
        return joined[0] if len(joined) == 1 else Alternation(joined)

    def _atom(self, depth: int) -> Node:
        start = self.at
        if opening := self._match(OPENING):
            inner = self.alternation(depth + 1)
            if not self._take(")"):
                raise UnsupportedPattern("it has an unclosed group")
            return Lookaround(inner, bool(opening[1]), opening[2] == "!") if opening[2] else inner
        if self._text[start] in "(*+?":
            raise UnsupportedPattern(f"it has a flag or a misplaced sign at character {start + 1}")
        if self._take("^", r"\A"):
            return "^"
        if self._take("$", r"\z", r"\Z"):
            return "$"
        if self._take(r"\b", r"\B"):
            return _word_boundary(negated=self._text[start + 1] == "B")
        if self._take("."):
            return Characters(complement([(10, 10), (13, 13), (0x2028, 0x2029)]))
        ranges = self._set() if self._take("[") else self._member()
        return Characters((), self._text[start : self.at]) if ranges is None else Characters(ranges)

    def _set(self) -> Ranges | None:
        negated, members = self._take("^"), []
        # To JavaScript, "[^]" is any character. To Python, it begins a set that has "]".
        literal = re.compile(r"\][^\[\]]*\]").match(self._text, self.at)
        while literal or not self._take("]"):
            if self._match(RUST_CLASS):
                raise UnsupportedPattern("it has a set inside a set")
            literal, low = None, self._member()
            members.append(low)
            if _is_single(low) and not self._text.startswith("-]", self.at) and self._take("-"):
                high = self._member()
                is_range = low and high and _is_single(high)
                members += [((low[0][0], high[0][0]),)] if low and high and is_range else [((45, 45),), high]
        if None in members:
            return None
        ranges = [pair for member in members for pair in member or ()]
        if any(low > high for low, high in ranges):
            raise UnsupportedPattern("it has a range that runs backwards")
        return complement(ranges) if negated else complement(complement(ranges))

    def _member(self) -> Ranges | None:
        """Reads a character or an escape. Returns None for a Unicode property."""
        if self._match(PROPERTY):
            return None
        escaped = self._take("\\")
        if escaped and (found := self._match(CODE_POINT)):
            return ((code := min(int(found[found.lastindex or 0], 16), LAST), code),)
        if self.at == len(self._text):
            raise UnsupportedPattern("it has an unclosed set or escape")
        sign, self.at = self._text[self.at], self.at + 1
        if not (escaped and sign.isascii() and sign.isalnum()):
            return ((ord(sign), ord(sign)),)
        if sign.lower() in CLASSES:
            return CLASSES[sign] if sign.islower() else complement(CLASSES[sign.lower()])
        if sign not in CONTROLS:
            raise UnsupportedPattern(f"it has {'a backreference' if sign in '123456789k' else 'an unknown escape'}")
        return ((CONTROLS[sign], CONTROLS[sign]),)

    def _take(self, *texts: str) -> bool:
        found = next((text for text in texts if self._text.startswith(text, self.at)), "")
        self.at += len(found)
        return bool(found)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self.at):
            self.at = found.end()
        return found


def _counts(quantifier: re.Match[str]) -> tuple[int, int | None]:
    sign, exact, least, most = quantifier.groups()
    if sign:
        return int(sign == "+"), 1 if sign == "?" else None
    if least and most and int(least) > int(most):
        raise UnsupportedPattern("it has a count that runs backwards")
    return int(exact or least or 0), int(exact or most) if exact or most else None


def _is_single(ranges: Ranges | None) -> bool:
    return ranges is not None and len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _word_boundary(*, negated: bool) -> Node:
    sides = ((Lookaround(WORD, True, before), Lookaround(WORD, False, before == negated)) for before in (False, True))
    return Alternation(tuple(map(Concatenation, sides)))
