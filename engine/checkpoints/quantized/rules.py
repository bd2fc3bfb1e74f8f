"""Which modules a quantized checkpoint's config gives which layout.

A config's lists of modules are spelled for the library that wrote it, so they only predict: for the memory estimate,
and for the layout to try first. The stored tensors decide whether a matrix is quantized, and how.
"""

import fnmatch
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex

from engine.checkpoints.quantized.layouts import Layout
from engine.types.checks import Validator
from engine.types.errors import InvalidValue, UnsupportedModel

NameTest = Callable[[str], bool]

MAX_PATTERN = 4096  # characters, and likewise the product of its counts of repeats, which compiling writes out
MATCH_SECONDS = 0.5  # for one pattern on one module's name
EMBEDDING = re.compile(r"(.*\.)?(embed_(tokens|positions|in)\w*|\w*embeddings?|w[tp]e)")
ROUTER = re.compile(r".*\.(mlp\.gate|router(\.proj)?|shared_expert_gate)")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)")

_check = Validator(InvalidValue)


class Rule(NamedTuple):
    """The layout of the modules whose names match. None leaves them as floats."""

    matches: NameTest
    layout: Layout | None


def left_as_floats(names: Sequence[str], *, head: bool) -> Rule:
    """Returns the rule that leaves out embeddings, maybe the head, and the modules that these names are parts of."""
    wildcards = [
        pattern_test(fnmatch.translate(name + inside)) for name in names if "*" in name for inside in ("", ".*")
    ]
    parts = [f".{name.strip('.')}." for name in names]

    def matches(module: str) -> bool:
        if EMBEDDING.fullmatch(module) or (head and HEAD.fullmatch(module)):
            return True
        dotted = f".{module}."
        return any(part in dotted for part in parts) or any(test(module) for test in wildcards)

    return Rule(matches, None)


def target_test(target: str) -> tuple[int, NameTest]:
    """Returns the rank and the test of one of compressed-tensors' targets: a name, a pattern or a class."""
    if target in ("Linear", "Embedding"):
        return 2, lambda module: bool(EMBEDDING.fullmatch(module)) == (target == "Embedding")
    return (1, pattern_test(target.removeprefix("re:"))) if target.startswith("re:") else (0, target.__eq__)


def pattern_test(pattern: str) -> NameTest:
    """Returns the test of a config's regular expression, which may take only so long. Raises `InvalidValue`."""
    _check.integer("the length of a pattern", len(pattern), 0, MAX_PATTERN)
    if math.prod(int(count) or 1 for count in re.findall(r"\{\s*(\d+)", pattern)) > MAX_PATTERN:
        _check.refuse("a pattern of modules", pattern, f"one with at most {MAX_PATTERN} repeats")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, ValueError, OverflowError):
        _check.refuse("a pattern of modules", pattern, "a regular expression")

    def matches(module: str) -> bool:
        try:
            return bool(compiled.match(module, timeout=MATCH_SECONDS))
        except TimeoutError:
            raise UnsupportedModel(f"The quantization_config's pattern {pattern[:80]!r} takes too long.") from None

    return matches
