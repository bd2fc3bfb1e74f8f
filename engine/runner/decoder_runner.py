"""Steps of our own decoder, captured once for each shape and then replayed."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial

from torch import Tensor

from engine.kernels.interface import LayerCache
from engine.models.decoder import Activations, Decoder
from engine.models.model_config import ModelConfig
from engine.runner.buffers import Shape
from engine.runner.multimodal import lay_in, reaches_media, turn_by_grids
from engine.runner.runner import Runner, StepLimits
from engine.scheduling.sequence import Chunk

RECENT_CAPTURES = 128


class DecoderRunner(Runner):
    def __init__(
        self,
        decoder: Decoder,
        model_config: ModelConfig,
        limits: StepLimits,
        eos_token_ids: Collection[int],
        *,
        any_shape: bool,
    ) -> None:
        spec, kernels = decoder.spec, decoder.kernels
        sizes = kernels.span_rows(spec.heads), kernels.block_bytes(spec.layers, spec.heads)
        super().__init__(kernels, model_config, limits, eos_token_ids, *sizes)
        self._decoder = decoder
        self._activations = Activations.allocate(spec, kernels, limits.token_budget)
        self._captures_any_shape = any_shape
        self._captures: dict[int, Callable[[], None]] = {}
        self._recent: OrderedDict[Shape, Callable[[], None]] = OrderedDict()

    def capture(self, sizes: Collection[int]) -> None:
        """From now on, a step of one token for each sequence is padded to the next of these sizes and replayed."""
        for size in sorted(sizes, reverse=True):  # the smaller ones then fit in the memory of the largest
            shape = Shape(size, size, size)
            self._buffer.fill([], shape, self._sampler.tokens, {})
            self._captures[size] = self.kernels.capture(self._forward(shape))

    def run(self, chunks: list[Chunk]) -> None:
        shape = self._buffer.shape_of(chunks)
        sizes = [size for size in self._captures if size >= shape.rows == len(chunks)]
        if any(map(reaches_media, chunks)):
            work: Callable[[], None] = partial(self._forward_with_media, shape, chunks)
        elif sizes:
            shape, work = Shape(*[min(sizes)] * 3), self._captures[min(sizes)]
        else:
            work = self._captured(shape) if self._captures_any_shape else self._forward(shape)
        self._buffer.fill(chunks, shape, self._sampler.tokens, self._sampler.rows)
        work()

    def _new_cache(self, blocks: int) -> list[LayerCache]:
        spec = self._decoder.spec
        self._captures.clear()  # captures point into the old cache
        self._recent.clear()
        return list(self.kernels.new_cache(spec.layers, spec.heads, blocks))

    def _project(self, rows: slice, logits: Tensor) -> None:
        self._decoder.project(self._activations.normed[rows], logits)

    def _forward(self, shape: Shape) -> Callable[[], None]:
        return partial(self._decoder.forward, self._buffer.view(shape), self._cache, self._activations, self._logits)

    def _forward_with_media(self, shape: Shape, chunks: list[Chunk]) -> None:
        decoder, step, x = self._decoder, self._buffer.view(shape), self._activations.first(shape.rows)
        decoder.embed(step, x)
        turn_by_grids(chunks, decoder, x.rotations)
        work = partial(decoder.run_layers, step, self._cache, x, self._logits, lay_in(chunks, x.residual))
        (self.kernels.capture(work) if self._captures_any_shape else work)()

    def _captured(self, shape: Shape) -> Callable[[], None]:
        if shape not in self._recent:
            self._recent[shape] = self.kernels.capture(self._forward(shape))
            if len(self._recent) > RECENT_CAPTURES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(shape)
        return self._recent[shape]
