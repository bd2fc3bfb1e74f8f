"""Removes a pattern's lookarounds, by building its deterministic automaton and writing that as a pattern again.

A thread is the nodes that are still to match, with the lookaheads that it has passed and that aren't decided yet.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from engine.grammar.rewriting.regex_syntax import (
    ANY,
    LAST,
    Alternation,
    Characters,
    Concatenation,
    Lookaround,
    Node,
    Ranges,
    Repetition,
    UnsupportedPattern,
    complement,
    walk,
    write_set,
)

Threads = frozenset[tuple[tuple[Node, ...], "Pending"]]
Pending = frozenset[tuple[bool, Threads]]  # each lookahead's threads, after whether it is negative

END = -1  # stands for a character after the last
MATCHED: Threads = frozenset([((), frozenset())])
MAX_STEPS = 200_000
MAX_STATES = 400
MAX_CHARACTERS = 50_000
TOO_COMPLEX = "its lookarounds are too complex"


class State(NamedTuple):
    threads: Threads
    behind: tuple[Threads, ...]  # for each lookbehind, the threads that look for its match
    at_start: bool


def without_lookarounds(tree: Node) -> str:
    """Returns an anchored pattern for the texts in which the tree finds a match. Raises `UnsupportedPattern`."""
    automaton = _Automaton(tree)
    alphabet = _alphabet(tree)
    states, numbers, moves = [automaton.start], {automaton.start: 0}, []
    for state in states:  # which grows
        targets = [automaton.after(state, ranges[0][0]) for ranges in alphabet]
        for target in targets:
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
        if len(states) > MAX_STATES:
            raise UnsupportedPattern(TOO_COMPLEX)
        moves.append([numbers[target] for target in targets])
    accepting = [automaton.after(state, END).threads == MATCHED for state in states]
    return f"^{_as_pattern(moves, accepting, alphabet)}$"


class _Automaton:
    def __init__(self, tree: Node) -> None:
        self._behind = [node for node in dict.fromkeys(walk(tree)) if isinstance(node, Lookaround) and node.behind]
        self._steps = 0
        if any(isinstance(node, Lookaround) or node == "$" for look in self._behind for node in walk(look.item)):
            raise UnsupportedPattern(TOO_COMPLEX)
        skip = Repetition(ANY, 0, None)
        self.start = State(_begin(skip, tree), tuple(_begin(skip, look.item, "$") for look in self._behind), True)

    def after(self, state: State, code: int) -> State:
        """Returns the state after one more character."""
        behind = tuple(self._step(threads, state, code) for threads in state.behind)
        return State(self._step(state.threads, state, code), behind, False)

    def _step(self, threads: Threads, state: State, code: int) -> Threads:
        def passed(pending: Pending | None, negative: bool, ahead: Threads) -> Pending | None:
            """Adds a lookahead to those that are pending. Returns None if it has failed."""
            ahead = self._step(ahead, state, code)
            if pending is None or ahead == (MATCHED if negative else frozenset()):
                return None
            return pending | {(negative, ahead)} if ahead and ahead != MATCHED else pending

        stack: list[tuple[tuple[Node, ...], Pending | None]] = []
        for nodes, earlier in threads:
            pending: Pending | None = frozenset()
            for negative, ahead in earlier:
                pending = passed(pending, negative, ahead)
            stack.append((nodes, pending))
        moved, seen = set(), set()
        while stack:
            nodes, pending = thread = stack.pop()
            if pending is None or thread in seen:
                continue
            seen.add(thread)
            self._steps += 1 + len(nodes) // 16
            if self._steps > MAX_STEPS:
                raise UnsupportedPattern(TOO_COMPLEX)
            rest = nodes[1:]
            match nodes[0] if nodes else None:
                case None:
                    moved.add((nodes, pending))
                case Characters(ranges) if any(low <= code <= high for low, high in ranges):
                    moved.add((rest, pending))
                case Concatenation(items):
                    stack.append((items + rest, pending))
                case Alternation(items):
                    stack += [((item, *rest), pending) for item in items]
                case Repetition(item, least, most):
                    again = Repetition(item, max(least - 1, 0), most and most - 1)
                    stack += [(rest, pending)] * (least == 0) + [((item, again, *rest), pending)] * (most != 0)
                case Lookaround(item, False, negative):
                    stack.append((rest, passed(pending, negative, _begin(item))))
                case Lookaround(_, True, negative) as look:
                    ends_here = self._step(state.behind[self._behind.index(look)], state, END) == MATCHED
                    stack += [(rest, pending)] * (ends_here != negative)
                case str(anchor) if state.at_start if anchor == "^" else code == END:
                    stack.append((rest, pending))
        return MATCHED if moved >= MATCHED else frozenset(moved)


def _begin(*nodes: Node) -> Threads:
    return frozenset([(nodes, frozenset())])


def _alphabet(tree: Node) -> list[Ranges]:
    """Splits all characters into groups that the tree can't tell apart."""
    sets = [node for node in walk(tree) if isinstance(node, Characters)]
    if any(node.source for node in sets):
        raise UnsupportedPattern("it has both a lookaround and a Unicode property")
    distinct = list(dict.fromkeys(node.ranges for node in sets))
    starts = sorted({0, LAST + 1, *(code for ranges in distinct for low, high in ranges for code in (low, high + 1))})
    if len(starts) * sum(map(len, distinct)) > MAX_STEPS:
        raise UnsupportedPattern(TOO_COMPLEX)
    groups = defaultdict(list)
    for start, stop in pairwise(starts):
        groups[tuple(any(low <= start <= high for low, high in ranges) for ranges in distinct)].append(
            (start, stop - 1)
        )
    return list(map(tuple, groups.values()))


def _as_pattern(moves: list[list[int]], accepting: list[bool], alphabet: list[Ranges]) -> str:
    """Merges states that behave alike, then removes one at a time, and labels the paths through it with patterns."""
    groups, count = list(map(int, accepting)), 0
    while count < (count := len(set(groups))):
        names: dict[tuple[int, ...], int] = {}
        signatures = ((group, *(groups[target] for target in row)) for group, row in zip(groups, moves, strict=True))
        groups = [names.setdefault(signature, len(names)) for signature in signatures]
    source, sink = -1, -2
    edges = {(source, groups[0]): ""}
    for group, state in {group: state for state, group in enumerate(groups)}.items():
        labels: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for target, ranges in zip(moves[state], alphabet, strict=True):
            labels[groups[target]] += ranges
        edges |= {(group, target): write_set(complement(complement(ranges))) for target, ranges in labels.items()}
        edges |= {(group, sink): ""} if accepting[state] else {}
    left = set(groups)
    while left:
        into, out = defaultdict(list), defaultdict(list)
        for start, stop in edges:
            if start != stop:
                into[stop].append(start)
                out[start].append(stop)
        left.remove(state := min(left, key=lambda one: (_growth(edges, one, into[one], out[one]), one)))
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        before = {start: edges.pop((start, state)) for start in into[state]}
        for stop in out[state]:
            last = edges.pop((state, stop))
            for start, first in before.items():
                path = first + loop + last
                edges[start, stop] = f"(?:{edges[start, stop]}|{path})" if (start, stop) in edges else path
        if sum(map(len, edges.values())) > MAX_CHARACTERS:
            raise UnsupportedPattern(TOO_COMPLEX)
    return edges.get((source, sink), write_set(()))


def _growth(edges: dict[tuple[int, int], str], state: int, into: list[int], out: list[int]) -> int:
    """Returns how much longer the labels would be without this state."""
    entering = sum(len(edges[start, state]) for start in into) * (len(out) - 1)
    leaving = sum(len(edges[state, stop]) for stop in out) * (len(into) - 1)
    return entering + leaving + len(edges.get((state, state), "")) * (len(into) * len(out) - 1)
