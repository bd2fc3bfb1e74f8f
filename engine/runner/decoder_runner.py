"""Steps of our own decoder, captured once for each shape and then replayed."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from engine.kernels.interface import Step
from engine.kernels.transfer import upload
from engine.models.decoder import Decoder
from engine.models.layers.parts import Activations
from engine.models.model_config import ModelConfig
from engine.models.rotations import rotation_axes, rotation_table
from engine.runner.buffers import StepShape
from engine.runner.limits import StepLimits
from engine.runner.multimodal import MediaChunk, group_ends, media_chunks, merge_embeddings
from engine.runner.runner import Runner
from engine.scheduling.sequence import Chunk

RECENT_CAPTURES = 128


class DecoderRunner(Runner):
    """Runs our own decoder."""

    def __init__(self, decoder: Decoder, model: ModelConfig, limits: StepLimits, eos_ids: Collection[int]) -> None:
        super().__init__(kernels := decoder.kernels, model, limits, eos_ids)
        self._decoder = decoder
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
        self._captures: dict[int, Callable[[], None]] = {}  # of decode steps, by batch size
        self._recent: OrderedDict[StepShape, Callable[[], None]] = OrderedDict()

    def allocate_cache(self, blocks: int) -> None:
        self._captures.clear()  # they point into the old cache
        self._recent.clear()
        super().allocate_cache(blocks)

    def capture(self, sizes: Collection[int]) -> None:
        """Captures a decode step at each batch size. Later ones are padded to the next of these sizes, and replayed."""
        for size in sorted(sizes, reverse=True):  # the smaller ones then fit in the memory of the largest
            shape = self._buffer.decode_shape(size)
            self._buffer.fill([], shape, self.sampler.tokens, {})
            self._captures[size] = self.kernels.capture(partial(self._forward, shape))

    def run(self, chunks: list[Chunk]) -> None:
        shape = self._buffer.shape_of(chunks)
        size = min((size for size in self._captures if size >= shape.rows == len(chunks)), default=0)
        if media := media_chunks(chunks, self.embeddings):
            work: Callable[[], None] = partial(self._forward_with_media, shape, media)
        elif size:
            shape, work = self._buffer.decode_shape(size), self._captures[size]
        else:
            work = self._captured(shape) if self._captures_any_shape else partial(self._forward, shape)
        self._buffer.fill(chunks, shape, self.sampler.tokens, self.sampler.rows)
        work()

    def _project(self, rows: slice, logits: Tensor) -> None:
        self._decoder.project(self._activations.normed[rows], logits)

    def _embed(self, shape: StepShape) -> tuple[Step, Activations]:
        """Looks up the embeddings and rotations of the step that is in the buffer."""
        step, x = self._buffer.view(shape), self._activations.first(shape.rows)
        self._decoder.embed(step, x)
        for name, table in self._rotations.items():
            self.kernels.gather(table, step.positions, x[name])
        return step, x

    def _forward(self, shape: StepShape) -> None:
        step, x = self._embed(shape)
        self._decoder.run_layers(step, self._cache, x, self.logits)

    def _forward_with_media(self, shape: StepShape, media: list[MediaChunk]) -> None:
        """Runs a step whose media replace some embeddings, and may see later tokens or have positions on three axes."""
        step, x = self._embed(shape)
        for row, chunk, embeddings in media:
            if embeddings.grids:
                positions = upload(embeddings.positions(chunk.start, chunk.end), torch.int64, self.kernels.device)
                for name, table in self._rotations.items():
                    torch.gather(table, 0, positions[:, self._axes[name]], out=x[name][row : row + chunk.rows])
        extras = merge_embeddings(media, x.residual)
        step = replace(step, group_ends=group_ends(media, shape.rows, self.kernels.device))
        work = partial(self._decoder.run_layers, step, self._cache, x, self.logits, extras)
        (self.kernels.capture(work) if self._captures_any_shape else work)()

    def _captured(self, shape: StepShape) -> Callable[[], None]:
        """Returns the capture of a step of this shape, and makes it unless it is among the recent ones."""
        if shape not in self._recent:
            self._recent[shape] = self.kernels.capture(partial(self._forward, shape))
            if len(self._recent) > RECENT_CAPTURES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(shape)
        return self._recent[shape]
