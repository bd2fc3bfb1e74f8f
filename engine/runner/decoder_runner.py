"""Steps of our own decoder, captured once for each shape and then replayed."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.interface import Step
from engine.kernels.transfer import upload
from engine.models.cache_spec import CacheSize
from engine.models.decoder import Decoder
from engine.models.layers.parts import Activations
from engine.models.model_config import ModelConfig
from engine.models.rotations import rotation_axes, rotation_table
from engine.runner.buffers import StepShape
from engine.runner.limits import StepLimits
from engine.runner.lora import LoraSlots
from engine.runner.multimodal import MediaChunk, group_ends, media_chunks, merge_embeddings
from engine.runner.padding import CaptureSizes, PaddedShapes
from engine.runner.runner import Runner
from engine.scheduling.sequence import Chunk

RECENT_CAPTURES = 128


class Launch(NamedTuple):
    """How a step is run. It is all that the other ranks of a split model are told of it, beside its inputs."""

    shape: StepShape
    is_padded: bool  # to a captured shape
    has_lora: bool
    has_media: bool


class PlacedMedia(NamedTuple):
    """What a step's media give its layers, beside embeddings and rotations."""

    extras: list[Tensor]
    group_ends: Tensor | None


class DecoderRunner(Runner):
    """Runs our own decoder."""

    def __init__(
        self,
        decoder: Decoder,
        model: ModelConfig,
        limits: StepLimits,
        eos_ids: Collection[int],
        *,
        new_lora: Callable[..., LoraSlots] = LoraSlots,
    ) -> None:
        super().__init__(kernels := decoder.kernels, model, limits, eos_ids)
        self._decoder, self.kv_scales = decoder, decoder.kv_scales
        ropes = decoder.spec.ropes
        self._rotations = {name: rotation_table(one, limits.context).to(kernels.device) for name, one in ropes.items()}
        self._axes = {name: rotation_axes(one).to(kernels.device) for name, one in ropes.items()}

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            buffer = torch.empty(limits.token_budget + limits.unsplit, width, dtype=dtype, device=kernels.device)
            buffer[: limits.token_budget] = 0  # the others never pad a step, and take no RAM until they are used
            return buffer

        buffers = {name: zeros(width, dtype=kernels.dtype) for name, width in decoder.buffers.items()}
        buffers |= {name: zeros(rope.head_size, dtype=torch.float32) for name, rope in ropes.items()}
        self._activations = Activations(**buffers)
        self._captures_any_shape = kernels.device.type == "cpu"  # where a capture is only a list of operations
        self._padded = self._padded_shapes(CaptureSizes())
        self._captures: dict[StepShape, Callable[[], None]] = {}  # of those shapes
        self._lora_captures: dict[StepShape, Callable[[], None]] = {}  # with adapters, made when first needed
        self._recent: OrderedDict[tuple[StepShape, bool], Callable[[], None]] = OrderedDict()
        rows = limits.token_budget + limits.unsplit
        self.lora = new_lora(decoder, limits.lora, rows, [self._lora_captures, self._recent])

    def allocate_cache(self, size: CacheSize) -> None:
        self._captures.clear()  # they point into the old cache
        self._lora_captures.clear()
        self._recent.clear()
        super().allocate_cache(size)

    def capture(self, sizes: CaptureSizes) -> None:
        """Captures a step at each size that the limits allow. Later ones are padded to the next size, and replayed."""
        self._padded = padded = self._padded_shapes(sizes)
        for shape in sorted([*padded.decode, *padded.mixed], reverse=True):  # the smaller fit in the largest's memory
            self._captured_padded(shape, has_lora=False)
            if self.lora.count:
                self._captured_padded(shape, has_lora=True)

    def run(self, chunks: list[Chunk]) -> None:
        shape, media = self._buffer.shape_of(chunks), media_chunks(chunks, self.embeddings)
        padded = None if media else self._padded.find(shape, len(chunks))
        has_lora = self.lora.fill(chunks, (padded or shape).rows)
        launch = Launch(padded or shape, padded is not None, has_lora, bool(media))
        work = self._prepare(launch, media)
        self._buffer.fill(chunks, launch.shape, self.sampler.tokens, self.sampler.rows)
        work()

    def _prepare(self, launch: Launch, media: list[MediaChunk]) -> Callable[[], None]:
        """Returns what runs a step once it is in the buffer. Making a capture overwrites that."""
        shape, is_padded, has_lora, has_media = launch
        if has_media:
            return partial(self._forward_with_media, shape, has_lora, media)
        if is_padded:
            return self._captured_padded(shape, has_lora)
        return self._captured(shape, has_lora) if self._captures_any_shape else partial(self._forward, shape, has_lora)

    def _project(self, rows: slice, logits: Tensor) -> None:
        self._decoder.project(self._activations.normed[rows], logits)

    def _padded_shapes(self, sizes: CaptureSizes) -> PaddedShapes:
        cache = self.cache_spec
        return PaddedShapes(sizes, self.limits, cache.span_rows(self.kernels), has_states=bool(cache.states))

    def _captured_padded(self, shape: StepShape, has_lora: bool) -> Callable[[], None]:
        """Returns the capture of one of the padded shapes. If it has none, it makes one from a step of only padding."""
        if shape not in (captures := self._lora_captures if has_lora else self._captures):
            self._buffer.fill([], shape, self.sampler.tokens, {})
            captures[shape] = self.kernels.capture(partial(self._forward, shape, has_lora))
        return captures[shape]

    def _embed(self, shape: StepShape, has_lora: bool) -> tuple[Step, Activations]:
        """Looks up the embeddings and rotations of the step that is in the buffer."""
        step, x = self._buffer.view(shape), self._activations.first(shape.rows)
        if has_lora:
            step = replace(step, adapters=self.lora.rows[: shape.rows])
        self._decoder.embed(step, x)
        for name, table in self._rotations.items():
            self.kernels.gather(table, step.positions, x[name])
        return step, x

    def _forward(self, shape: StepShape, has_lora: bool) -> None:
        step, x = self._embed(shape, has_lora)
        self._decoder.run_layers(step, self._cache, x, self.logits)

    def _forward_with_media(self, shape: StepShape, has_lora: bool, media: list[MediaChunk]) -> None:
        """Runs a step whose media replace some embeddings, and may see later tokens or have positions on three axes."""
        step, x = self._embed(shape, has_lora)
        extras, ends = self._place_media(media, x)
        work = partial(self._decoder.run_layers, replace(step, group_ends=ends), self._cache, x, self.logits, extras)
        (self.kernels.capture(work) if self._captures_any_shape else work)()

    def _place_media(self, media: list[MediaChunk], x: Activations) -> PlacedMedia:
        """Writes the media's embeddings and rotations over those of an embedded step."""
        for row, chunk, embeddings in media:
            if embeddings.grids:
                on_axes = embeddings.positions(chunk.start, chunk.end) + chunk.sequence.rope_offset
                positions = upload(on_axes, torch.int64, self.kernels.device)
                for name, table in self._rotations.items():
                    torch.gather(table, 0, positions[:, self._axes[name]], out=x[name][row : row + chunk.rows])
        return PlacedMedia(merge_embeddings(media, x.residual), group_ends(media, len(x.residual), self.kernels.device))

    def _captured(self, shape: StepShape, has_lora: bool) -> Callable[[], None]:
        """Returns the capture of a step of this shape, and makes it unless it is among the recent ones."""
        if (key := (shape, has_lora)) not in self._recent:
            self._recent[key] = self.kernels.capture(partial(self._forward, *key))
            if len(self._recent) > RECENT_CAPTURES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]
