"""Rotary position embeddings and their scalings.

Angles are worked out in float32, as models are trained: at long positions the rounding is large enough to matter.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.errors import UnsupportedModel

logger = logging.getLogger(__name__)

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [head size / 2], radians per position
    context: int  # the positions that these frequencies are right for
    magnitude: float = 1.0

    def table(self, length: int) -> Tensor:
        """[length, head size]: each position's cosines, then its sines."""
        angles = torch.arange(length, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude


def read_rope(config: Settings, head_size: int, context: int) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    try:
        kind = given.get("rope_type", given.get("type", "default"))
        if kind not in SCALINGS:
            raise UnsupportedModel(f"The rope scaling {kind!r} is not supported. These are: {', '.join(SCALINGS)}.")
        if (given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
            raise UnsupportedModel("A partial_rotary_factor other than 1 is not supported.")
        if any(isinstance(value, Mapping) for value in given.values()):
            raise UnsupportedModel("rope_parameters that differ between layers are not supported.")
        trained = config.get("original_max_position_embeddings") or given.get("original_max_position_embeddings")
        settings = {"rope_theta": config.get("rope_theta", 10000.0), **given, "trained": trained or context}
        periods = settings["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
        return SCALINGS[kind](periods, context, settings)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise UnsupportedModel(f"config.json has incomplete or wrong rope settings: {error!r}") from error


def _unscaled(periods: Tensor, context: int, settings: Settings) -> Rope:
    return Rope(1 / periods, context)


def _linear(periods: Tensor, context: int, settings: Settings) -> Rope:
    return Rope(1 / periods / settings["factor"], context)


def _llama3(periods: Tensor, context: int, settings: Settings) -> Rope:
    """Slow channels are stretched, fast ones kept, and those between are blended by their turns in training."""
    frequencies = 1 / periods
    turns = settings["trained"] / (2 * math.pi / frequencies)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return Rope((1 - kept) * frequencies / settings["factor"] + kept * frequencies, context)


def _yarn(periods: Tensor, context: int, settings: Settings) -> Rope:
    """Like llama3, but blended by channel number, and with sharper attention."""
    trained, pairs = settings["trained"], len(periods)
    factor = settings["factor"] or context / trained

    def channel(turns: float) -> float:
        return pairs * math.log(trained / (turns * 2 * math.pi)) / math.log(settings["rope_theta"])

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = channel(settings.get("beta_fast") or 32), channel(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    magnitude = sharpening(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        magnitude = sharpening(settings["mscale"]) / sharpening(settings["mscale_all_dim"])
    frequencies = 1 / (factor * periods) * (1 - kept) + 1 / periods * kept
    return Rope(frequencies, max(context, int(trained * factor)), settings.get("attention_factor") or magnitude)


def _longrope(periods: Tensor, context: int, settings: Settings) -> Rope:
    trained = settings["trained"]
    factor = settings.get("factor") or context / trained
    magnitude = settings.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    if settings["long_factor"] != settings["short_factor"] and context > trained:
        # Past that length the model changes the angles of tokens that are already cached.
        logger.warning("This model's longrope changes with the length, so its context is %d tokens.", trained)
        context = trained
    return Rope(1 / (torch.tensor(settings["short_factor"], dtype=torch.float32) * periods), context, magnitude)


SCALINGS: Mapping[str, Callable[[Tensor, int, Settings], Rope]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it scales only past the model's own context
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
