"""Vision models: a processor and a tower for each family, over one input pipeline, one transformer and our decoder.

This package loads torch only once a vision model is opened.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from engine.checkpoints.checkpoint import Checkpoint
from engine.models.vision.families import VISION_FAMILIES

if TYPE_CHECKING:
    from engine.models.vision.model import Vision


def open_vision(checkpoint: Checkpoint, family: str, limits: Mapping[str, int] | None) -> "Vision | None":
    """Returns a checkpoint's `Vision`, or None for a text model. `limits` are the operator's, by modality."""
    entry, limits = VISION_FAMILIES.get(family), limits or {}
    if entry is None or (entry.is_optional and limits.get("image") == limits.get("video") == 0):
        return None
    from engine.models.vision.model import Vision  # it loads torch

    return Vision(checkpoint, import_module(f"{__name__}.families.{entry.module}"), limits)
