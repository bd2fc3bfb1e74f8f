"""A config's rope settings in one spelling, and the context that they are right for. Needs no torch."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.models.families import Family
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

logger = logging.getLogger(__name__)

# Each scaling, with the numbers that it can't do without.
SCALINGS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("factor",),
}

_check = Validator(InvalidValue)


@dataclass(frozen=True)
class Rope:
    """The checked settings of a model's rotary position embeddings."""

    scaling: str
    settings: Mapping[str, Any]  # always with rope_theta
    trained: int  # the context before scaling
    context: int
    axes: tuple[int, ...]  # for each pair of channels that turns, whether it follows a token's time, row or column


def read_rope(config: Mapping[str, Any], family: Family, head_size: int, context: int) -> Rope:
    """Reads rope's settings in any of transformers' spellings. Raises `InvalidValue` for what we don't implement."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
        _check.refuse("rope_parameters", given, "one set of settings for all layers")
    scaling = given.get("rope_type", given.get("type", "default"))
    scaling = "default" if scaling == "mrope" and family.rope_sections else scaling
    _check.choice("rope_type", scaling, SCALINGS)
    partial = given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if partial != 1 and not (partial == 0.5 and family.half_rotary):
        _check.refuse("partial_rotary_factor", partial, "1")
    axes = _axes(given.get("mrope_section"), family, pairs=int(head_size * partial) // 2)
    original = "original_max_position_embeddings"
    _check.integer(original, trained := config.get(original) or given.get(original) or context, 2, 2**24)
    settings = {"rope_theta": config.get("rope_theta", 10000.0), **given}
    if scaling in ("yarn", "longrope") and settings.get("factor") is None:
        settings["factor"] = context / trained
    for name in ("rope_theta", *SCALINGS[scaling]):
        _check.number(name, settings.get(name), 0, 1e30, above_low=True)

    if scaling == "yarn":
        context = max(context, int(trained * settings["factor"]))
    if scaling == "longrope":
        if not isinstance(short := settings.get("short_factor"), list) or len(short) != head_size // 2:
            _check.refuse("short_factor", short, f"a list of {head_size // 2} numbers")
        if settings.get("long_factor") != short and context > trained:
            # Past that length the model changes the angles of tokens that are already cached.
            logger.warning("This model's longrope changes with the length, so its context is %d tokens.", trained)
            context = trained
    return Rope(scaling, settings, trained, context, axes)


def _axes(given: Any, family: Family, pairs: int) -> tuple[int, ...]:
    """Returns `Rope.axes`, from the config's `mrope_section` or else the family's."""
    if not family.rope_sections:
        return (0,) * pairs
    sections = given or list(family.rope_sections)
    if not isinstance(sections, list) or list(map(type, sections)) != [int] * 3 or sum(sections) != pairs:
        _check.refuse("mrope_section", sections, f"three integers that add up to {pairs}")
    if family.interleaved_rope:
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
