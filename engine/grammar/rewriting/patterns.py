"""Turns a schema's pattern into patterns that llguidance takes, which have no lookarounds or word boundaries."""

from functools import lru_cache
from itertools import takewhile

from engine.grammar.rewriting.automata import without_lookarounds
from engine.grammar.rewriting.regex_syntax import (
    Alternation,
    Characters,
    Concatenation,
    Lookaround,
    Node,
    Repetition,
    UnsupportedPattern,
    complement,
    parse,
    walk,
    write,
)

MAX_CHARACTERS = 4096  # a longer pattern goes to the compiler as it is


def plain_patterns(pattern: str) -> tuple[str, ...]:
    """Returns patterns that a text matches all of only if it matches this one. Raises `UnsupportedPattern`."""
    if isinstance(found := _rewritten(pattern) if len(pattern) <= MAX_CHARACTERS else (pattern,), str):
        raise UnsupportedPattern(found)
    return found


@lru_cache(maxsize=128)
def count_automata(pattern: str) -> int:
    """Returns how many automata `plain_patterns` would build, which is where its time goes."""
    try:
        trees = _conjuncts(parse(pattern)) if len(pattern) <= MAX_CHARACTERS else []
    except UnsupportedPattern:
        return 0
    return sum(not _is_plain(_folded(tree)) for tree in trees)


def one_pattern(patterns: list[str]) -> str:
    """Returns one plain pattern for the texts that match all of these. Raises `UnsupportedPattern`."""
    if len(patterns) == 1 and len(plain := plain_patterns(patterns[0])) == 1:
        return plain[0]
    if len(joined := "^" + "".join(rf"(?=[\s\S]*(?:{pattern}))" for pattern in patterns)) > MAX_CHARACTERS:
        raise UnsupportedPattern(f"it is longer than {MAX_CHARACTERS} characters")
    return without_lookarounds(parse(joined))


@lru_cache(maxsize=128)
def _rewritten(pattern: str) -> tuple[str, ...] | str:
    """Returns the plain patterns, or the reason why there are none, so that it is cached too."""
    try:
        trees = _conjuncts(parse(pattern))
        return tuple(write(tree) if _is_plain(tree) else without_lookarounds(tree) for tree in map(_folded, trees))
    except UnsupportedPattern as error:
        return str(error)


def _conjuncts(tree: Node) -> list[Node]:
    """Splits off the lookarounds at a text's two ends. Apart they stay small, where together they would multiply."""
    items: list[Node] = list(tree.items) if isinstance(tree, Concatenation) else [tree]
    first = list(takewhile(lambda item: item == "^" or (isinstance(item, Lookaround) and not item.behind), items))
    rest = items[len(first) :]
    last = list(takewhile(lambda item: item == "$" or (isinstance(item, Lookaround) and item.behind), rest[::-1]))
    found: list[tuple[Node, ...]] = []
    if "^" in first or len(first) > 1:  # several lookaheads are a list of rules for the whole text, anchored or not
        found += [("^", *_sought(look)) for look in first if isinstance(look, Lookaround)]
        items[: len(first)] = ["^"]
    if "$" in last:
        found += [(*_sought(look), "$") for look in last if isinstance(look, Lookaround)]
        items[-len(last) :] = ["$"]
    return [Concatenation(tuple(nodes)) for nodes in (items, *found)]


def _sought(look: Lookaround) -> tuple[Node, ...]:
    """Returns what a lookaround asks for, where nothing else is to match."""
    return (look,) if look.negative else look.item.items if isinstance(look.item, Concatenation) else (look.item,)


def _folded(node: Node) -> Node:
    """Folds a lookaround of one character into the run of characters beside it, as in `(?!-)[a-z-]{1,63}(?<!-)`."""
    match node:
        case Alternation(items):
            return Alternation(tuple(map(_folded, items)))
        case Repetition(item, least, most):
            return Repetition(_folded(item), least, most)
        case Concatenation(items):
            done: list[Node] = []
            for item in map(_folded, items):
                done.append(item)
                match done[-3:]:
                    case [
                        Lookaround(Characters(first, ""), False, True),
                        Repetition(Characters(ranges, "") as middle, least, most),
                        Lookaround(Characters(last, ""), True, True),
                    ] if least >= 1 and (most is None or most >= 2):
                        start, end, only = (
                            Characters(complement((*complement(ranges), *out))) for out in (first, last, first + last)
                        )
                        longer = Concatenation((start, Repetition(middle, max(least - 2, 0), most and most - 2), end))
                        done[-3:] = [Alternation((only, longer)) if least == 1 else longer]
            return Concatenation(tuple(done))
    return node


def _is_plain(tree: Node) -> bool:
    """Returns whether a tree has no lookaround, and anchors only at the two ends of its cases."""
    cases = tree.items if isinstance(tree, Concatenation) else (tree,)
    if len(cases) == 1 and isinstance(cases[0], Alternation):
        return all(_is_plain(case) and not isinstance(case, Alternation) for case in cases[0].items)
    inner = cases[cases[:1] == ("^",) : len(cases) - (cases[-1:] == ("$",))]
    return not any(isinstance(node, Lookaround | str) for item in inner for node in walk(item))
