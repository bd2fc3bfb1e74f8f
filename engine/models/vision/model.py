"""Joins a vision family's processor and tower to one checkpoint, and measures the tower without its weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.weights import Shapes
from engine.models.layers.loader import Loader
from engine.models.layers.shape_source import ShapeSource
from engine.models.vision.tower import Tower
from engine.multimodal.processor import Processor
from engine.types.checks import Validator
from engine.types.errors import InvalidValue, UnsupportedModel


class MetaSource(ShapeSource):
    """A `ShapeSource` that returns tensors on the meta device, since some towers rearrange what they read."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        for size in shape:  # they come straight from the config
            Validator(InvalidValue).integer(f"each size of {name}", size, 1, 2**24)
        super().read(name, shape)
        return torch.empty(shape, device="meta")


class Vision:
    """A vision family's processor and tower, for one checkpoint. Each `width` is the decoder's."""

    def __init__(self, checkpoint: Checkpoint, family: Any, limits: Mapping[str, int]) -> None:
        self._config = checkpoint.config
        self._tower_class: type[Tower] = family.TOWER
        with _as_unsupported_config():
            self.processor: Processor = family.PROCESSOR(checkpoint, limits)

    def measure(self, width: int, stored: Shapes) -> tuple[Shapes, float]:
        """Builds the tower without weights. Returns its tensors' shapes, and its activations for each pixel of a tile.

        `stored` has the checkpoint's own shapes, and is empty while the weights aren't at hand.
        """
        with _as_unsupported_config():
            tower = self._tower_class(self._config, width, Loader(source := MetaSource(stored)))
        return source.shapes, tower.stack.width * tower.values_per_channel / tower.patch**2 / tower.frames_per_patch

    def load(self, width: int, load: Loader) -> Tower | None:
        """Returns the loaded tower, or None if the operator has turned every modality off."""
        return self._tower_class(self._config, width, load) if self.processor.limits else None


@contextmanager
def _as_unsupported_config() -> Iterator[None]:
    """Turns the errors that a malformed config causes into `UnsupportedModel`."""
    try:
        yield
    except KeyError as error:
        raise UnsupportedModel(f"The checkpoint's vision or preprocessor config lacks {error}.") from error
    except (ValueError, TypeError, ArithmeticError, AttributeError) as error:
        raise UnsupportedModel(f"The checkpoint's vision or preprocessor config can't be used: {error}") from error
