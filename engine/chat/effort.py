"""Turns a `reasoning_effort` into the variables that one chat template reads.

Templates have switches, levels, both or neither, and each knows its own few levels. None declares them, so they are
found by rendering a probe chat.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from engine.types.errors import InvalidRequest

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
VERBOSITIES = ("low", "medium", "high")

SWITCHES: dict[str, tuple[Any, Any]] = {  # each with its values for off and on
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("chat", "thinking"),
    "thinking_budget": (0, -1),
}
LEVELS = ("reasoning_effort", "reasoning_strength")  # variables that take an effort's name
SHORTENERS = {"low_effort": EFFORTS[1:3], "medium_effort": EFFORTS[1:4]}  # flags, each with the efforts that set it
HARMONY, HARMONY_LEVELS = "<|channel|>", ("low", "medium", "high")  # it writes any word, but its models know three
NO_LEVEL = "probelevel"
PROBE_CHAT = ({"role": "system", "content": "."}, {"role": "user", "content": "?"})

Render = Callable[[Sequence[Mapping[str, Any]], Mapping[str, Any]], str]


class EffortSettings:
    """One template's settings for thinking, which are probed at first use. Safe to share between threads."""

    def __init__(self, source: str, render: Render) -> None:
        """`render` raises `InvalidRequest` for what the template refuses."""
        self._source = source
        self._render = render

    def variables(self, effort: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the variables that ask for an effort, or none if the template can't be asked.

        `given` are the caller's own variables, and nothing that is returned works against them.
        """
        off, has_level = effort == "none", any(name in given for name in (*LEVELS, *SHORTENERS))
        chosen = [given[name] != SWITCHES[name][0] for name in self._switches if name in given]
        if off and (has_level or any(chosen)):
            return {}
        found = {} if chosen else {name: SWITCHES[name][not off] for name in self._switches}
        if has_level or (chosen and not any(chosen)):
            return {} if any(given.get(name) == "none" for name in LEVELS) else found
        for name, known in self._levels.items():
            if not off or effort in known or not self._switches:
                found[name] = _nearest(effort, known)
        return found | {name: True for name in self._shorteners if effort in SHORTENERS[name]}

    @cached_property
    def takes_verbosity(self) -> bool:
        return self._reads("verbosity", VERBOSITIES)

    @cached_property
    def _switches(self) -> list[str]:
        return [name for name, values in SWITCHES.items() if self._reads(name, values)]

    @cached_property
    def _shorteners(self) -> list[str]:
        return [name for name in SHORTENERS if self._reads(name, (False, True))]

    @cached_property
    def _levels(self) -> dict[str, Sequence[str]]:
        """The efforts that the template knows, for each variable that takes one."""
        on = {name: SWITCHES[name][1] for name in self._switches}
        return {name: self._known(name, on) for name in LEVELS if self._reads(name, (*EFFORTS, NO_LEVEL), on)}

    def _known(self, name: str, on: Mapping[str, Any]) -> Sequence[str]:
        texts = {effort: text for effort in EFFORTS if (text := self._probe({**on, name: effort})) is not None}
        if (fallback := self._probe({**on, name: NO_LEVEL})) is None:
            return list(texts)
        if NO_LEVEL in fallback.lower():
            return HARMONY_LEVELS if HARMONY in self._source else EFFORTS
        # GLM takes every word that it doesn't know for "max", so "minimal" must not reach it.
        own = [effort for effort, text in texts.items() if text != fallback]
        words = set(fallback.lower().replace("<", " ").split())
        default = [effort for effort in texts if effort not in own and effort in words]
        return own + default if default else list(texts)

    def _reads(self, name: str, values: Sequence[Any], others: Mapping[str, Any] | None = None) -> bool:
        """Returns whether the template takes some of a variable's values, and doesn't treat them all alike."""
        if name not in self._source:
            return False
        texts = [self._probe({**(others or {}), name: value}) for value in values]
        return len(set(texts) - {None}) > 1

    def _probe(self, variables: Mapping[str, Any]) -> str | None:
        for messages in (PROBE_CHAT, PROBE_CHAT[1:]):
            with suppress(InvalidRequest):
                return self._render(messages, variables)
        return None


def _nearest(effort: str, known: Sequence[str]) -> str:
    """Returns the closest of the known efforts, and the higher of two. Only "none" may become "none"."""
    place = EFFORTS.index(effort)
    places = [EFFORTS.index(one) for one in known if one != "none" or one == effort]
    return EFFORTS[min(places, key=lambda other: (abs(other - place), -other), default=place)]
