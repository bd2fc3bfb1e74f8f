"""The angles of rotary position embeddings, under each scaling.

They are worked out in float32, as models are trained: at long positions the rounding is large enough to matter.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from engine.models.rope import Rope

Scaled = tuple[Tensor, float]  # each pair of channels' radians per position, and the length that rotation gives a pair


def rotation_axes(rope: Rope) -> Tensor:
    """Returns which of a token's time, row and column each column of the rotation table follows."""
    return torch.tensor(2 * [*rope.axes, *[0] * (rope.head_size // 2 - len(rope.axes))])


def rotation_table(rope: Rope, length: int) -> Tensor:
    """Returns a row of the head's size for each position: its cosines, then its sines. Pairs that don't turn come last.

    If the length passes the short context, that many rows for short sequences are followed by all those for long ones.
    """
    if not rope.short_context or length <= rope.short_context:
        return _rotations(rope, length)
    long = replace(rope, settings={**rope.settings, "short_factor": rope.settings["long_factor"]})
    return torch.cat([_rotations(rope, rope.short_context), _rotations(long, length)])


def _rotations(rope: Rope, length: int) -> Tensor:
    turning = 2 * len(rope.axes)
    spread = rope.head_size if rope.scaling == "proportional" else turning
    periods = rope.settings["rope_theta"] ** (torch.arange(0, turning, 2, dtype=torch.float32) / spread)
    frequencies, magnitude = _SCALINGS[rope.scaling](periods, rope)
    angles = torch.arange(length, dtype=torch.float32)[:, None] * frequencies
    still = torch.zeros(length, (rope.head_size - turning) // 2)
    return torch.cat([angles.cos() * magnitude, still + 1, angles.sin() * magnitude, still], dim=1)


def _unscaled(periods: Tensor, rope: Rope) -> Scaled:
    return 1 / periods, 1


def _linear(periods: Tensor, rope: Rope) -> Scaled:
    return 1 / periods / rope.settings["factor"], 1


def _llama3(periods: Tensor, rope: Rope) -> Scaled:
    """Scales slow channels, keeps fast ones, and blends those between by their turns in training."""
    frequencies, settings = 1 / periods, rope.settings
    turns = rope.trained / (2 * math.pi / frequencies)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / settings["factor"] + kept * frequencies, 1


def _yarn(periods: Tensor, rope: Rope) -> Scaled:
    """Scales like llama3, but blends by channel number, and sharpens attention."""
    settings, pairs, factor = rope.settings, len(periods), rope.settings["factor"]

    def channel(turns: float) -> float:
        return pairs * math.log(rope.trained / (turns * 2 * math.pi)) / math.log(settings["rope_theta"])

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
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept, settings.get("attention_factor") or magnitude


def _longrope(periods: Tensor, rope: Rope) -> Scaled:
    """Scales each pair of channels by a factor of its own, and sharpens attention."""
    settings = rope.settings
    magnitude = math.sqrt(1 + math.log(max(settings["factor"], 1)) / math.log(rope.trained))
    scaled = torch.tensor(settings["short_factor"], dtype=torch.float32) * periods
    return 1 / scaled, settings.get("attention_factor") or magnitude


_SCALINGS = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it scales only past the model's own context
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _linear,
}
