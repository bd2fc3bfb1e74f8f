"""A family's two halves for one checkpoint: its processor, and its tower with the tensors and memory that it needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.weights import Weights
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels
from engine.models.tensors import Shapes
from engine.models.vision.parts import Loader
from engine.models.vision.tower import Tower
from engine.multimodal.processor import Processor
from engine.types.errors import UnsupportedModel


class Survey(NamedTuple):
    shapes: Shapes
    working_values: int  # an estimate of the activations of the largest tile


class Vision:
    def __init__(self, checkpoint: Checkpoint, adapter: Any, limits: Mapping[str, int]) -> None:
        self._config = checkpoint.config
        self._tower_class: type[Tower] = adapter.TOWER
        with _blaming_the_checkpoint():
            self.processor: Processor = adapter.PROCESSOR(checkpoint, limits)

    def survey(self, width: int, context: int, stored: Shapes | None = None) -> Survey:
        """Builds the tower on the meta device, and notes what it reads. `width` is the decoder's."""
        shapes: dict[str, tuple[int, ...]] = {}

        def note(name: str, shape: tuple[int, ...]) -> Tensor:
            shapes[name] = shape
            return torch.empty(shape, device="meta")

        kernels = ReferenceKernels(torch.device("meta"), torch.float32)
        with _blaming_the_checkpoint():
            tower = self._tower_class(self._config, width, Loader(note, stored or {}, kernels))
        if not self.processor.limits:
            return Survey(shapes, 0)
        frames, (across, down) = self.processor.largest_tile(context)[:2]
        patches = frames * across * down // tower.patch**2 // tower.frames_per_patch
        return Survey(shapes, patches * tower.stack.width * tower.values_per_channel)

    def load(self, width: int, weights: Weights, kernels: Kernels, narrow_to: torch.dtype | None) -> Tower | None:
        """None if the operator has turned every modality off."""

        def read(name: str, shape: tuple[int, ...]) -> Tensor:
            return weights.read(name).to(dtype=narrow_to)

        loader = Loader(read, weights.shapes, kernels)
        return self._tower_class(self._config, width, loader) if self.processor.limits else None


@contextmanager
def _blaming_the_checkpoint() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UnsupportedModel(f"The checkpoint's vision or preprocessor config lacks {error}.") from error
    except (ValueError, TypeError, ArithmeticError, AttributeError) as error:
        raise UnsupportedModel(f"The checkpoint's vision or preprocessor config can't be used: {error}") from error
