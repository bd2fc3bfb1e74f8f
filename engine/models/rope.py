"""A config's rope settings in one spelling, and the context that they are right for. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.types.checks import Validator
from engine.types.errors import InvalidValue

# Each scaling, with the numbers that it can't do without.
SCALINGS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("factor",),
    "proportional": ("factor",),
}

_check = Validator(InvalidValue)


@dataclass(frozen=True, kw_only=True)
class RopeStyle:
    """How a family's rope departs from Llama's."""

    partial: bool = False  # whether the config may have it turn only some of a head's channels
    pairs_adjacent: bool = False  # whether neighbouring channels turn together
    by_layer_kind: bool = False  # whether the config has settings for each of its `layer_types`
    sections: tuple[int, ...] = ()  # unless the config says: the pairs that follow a token's time, row and column
    interleaved: bool = False  # whether those three take turns, pair by pair


@dataclass(frozen=True, kw_only=True)
class Rope:
    """The checked settings of a layer's rotary position embeddings."""

    head_size: int
    scaling: str
    settings: Mapping[str, Any]  # always with rope_theta
    trained: int  # the context before scaling
    context: int
    short_context: int | None  # all the tokens of a longer sequence take longrope's long factors, if those differ
    axes: tuple[int, ...]  # for each pair of channels that turns, whether it follows a token's time, row or column
    # A head's channels in the order that the kernels know, in which channel i turns with channel i + head_size / 2, and
    # pairs that stay still come last. It changes no score. None if they are stored in that order.
    channel_order: tuple[int, ...] | None


def read_rope(config: Mapping[str, Any], style: RopeStyle, head_size: int, context: int) -> Rope:
    """Reads rope's settings in any of transformers' spellings. Raises `InvalidValue` for what we don't implement."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, Mapping) or any(isinstance(value, Mapping) for value in given.values()):
        _check.refuse("rope_parameters", given, "one set of settings for all layers")
    scaling = given.get("rope_type", given.get("type", "default"))
    scaling = "default" if scaling == "mrope" and style.sections else scaling
    _check.choice("rope_type", scaling, SCALINGS)
    partial = given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if partial != 1 and not style.partial:
        _check.refuse("partial_rotary_factor", partial, "1")
    _check.number("partial_rotary_factor", partial, 2 / head_size, 1)
    if (turning := int(head_size * partial)) % 2 and scaling != "proportional":
        _check.refuse("partial_rotary_factor", partial, "a share that is an even number of channels")
    axes = _axes(given.get("mrope_section"), style, pairs=turning // 2)
    original = "original_max_position_embeddings"
    _check.integer(original, trained := config.get(original) or given.get(original) or context, 2, 2**24)
    settings = {"rope_theta": config.get("rope_theta", 10000.0), **given}
    if scaling in ("yarn", "longrope") and settings.get("factor") is None:
        settings["factor"] = context / trained
    if scaling == "proportional":
        settings.setdefault("factor", 1)
    for name in ("rope_theta", *SCALINGS[scaling]):
        _check.number(name, settings.get(name), 0, 1e30, above_low=True)

    if scaling == "yarn":
        context = max(context, int(trained * settings["factor"]))
    if scaling == "longrope":
        for name in ("short_factor", "long_factor"):
            if not isinstance(factors := settings.get(name), list) or len(factors) != len(axes):
                _check.refuse(name, factors, f"a list of {len(axes)} numbers")
            for factor in factors:
                _check.number(name, factor, 0, 1e30, above_low=True)
    changes = scaling == "longrope" and settings["long_factor"] != settings["short_factor"] and context > trained
    order = _channel_order(style, head_size, head_size if scaling == "proportional" else turning)
    return Rope(
        head_size=head_size,
        scaling=scaling,
        settings=settings,
        trained=trained,
        context=context,
        short_context=trained if changes else None,
        axes=axes,
        channel_order=order,
    )


def _channel_order(style: RopeStyle, size: int, turning: int) -> tuple[int, ...] | None:
    """Returns `Rope.channel_order`, for heads whose pairs lie within their first `turning` channels."""
    if style.pairs_adjacent:
        return (*range(0, size, 2), *range(1, size, 2))
    half, middle = turning // 2, (turning + size) // 2
    return (
        (*range(half), *range(turning, middle), *range(half, turning), *range(middle, size)) if turning < size else None
    )


def _axes(given: Any, style: RopeStyle, pairs: int) -> tuple[int, ...]:
    """Returns `Rope.axes`, from the config's `mrope_section` or else the family's."""
    if not style.sections:
        return (0,) * pairs
    sections = given or list(style.sections)
    if not isinstance(sections, list) or list(map(type, sections)) != [int] * 3 or min(sections) < 0:
        _check.refuse("mrope_section", sections, "three counts")
    if style.interleaved:  # the time takes whatever is left, so any counts will do
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    if sum(sections) != pairs:
        _check.refuse("mrope_section", sections, f"three integers that add up to {pairs}")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
