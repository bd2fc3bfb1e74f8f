"""Runs steps on a device, in order. Launching one returns a handle, and only reading that waits for the device."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import partial

import torch

from engine.execution.buffers import Shape, StepBuffer
from engine.kernels.interface import BLOCK_SIZE, LayerCache
from engine.models.decoder import Activations, Decoder
from engine.sampling.sampler import Sampler, Samples
from engine.scheduling.sequence import Chunk, Sequence

MAX_CAPTURES = 128


class Runner:
    def __init__(
        self, decoder: Decoder, *, token_budget: int, max_sequences: int, context: int, eos_token_ids: Collection[int]
    ) -> None:
        spec, kernels = decoder.spec, decoder.kernels
        span_rows = kernels.span_rows(spec.heads)
        self.decoder = decoder
        self.blocks = 0
        self._cache: list[LayerCache] = []
        self._buffer = StepBuffer(
            kernels.device,
            largest=Shape(token_budget, max_sequences, max_sequences + token_budget // span_rows),
            max_blocks=max_sequences * -(-context // BLOCK_SIZE),
            span_rows=span_rows,
        )
        self._activations = Activations.allocate(spec, kernels, token_budget)
        self._logits = torch.empty(max_sequences, spec.vocab_size, dtype=kernels.dtype, device=kernels.device)
        self._sampler = Sampler(kernels, max_sequences, spec.vocab_size, eos_token_ids)
        self._captures: OrderedDict[Shape, Callable[[], None]] = OrderedDict()

    def allocate_cache(self, blocks: int) -> None:
        spec = self.decoder.spec
        self._captures.clear()
        self._cache = list(self.decoder.kernels.new_cache(spec.layers, spec.heads, blocks))
        self.blocks = blocks

    def launch(self, chunks: list[Chunk]) -> Samples:
        shape = self._buffer.shape_of(chunks)
        self._buffer.fill(chunks, shape, self._sampler.tokens, self._sampler.rows)
        self._captured(shape)()
        sampling: list[Sequence] = [chunk.sequence for chunk in chunks if chunk.samples]
        return self._sampler.launch(self._logits[: len(sampling)].float(), sampling)

    def _captured(self, shape: Shape) -> Callable[[], None]:
        if shape not in self._captures:
            forward = partial(
                self.decoder.forward, self._buffer.view(shape), self._cache, self._activations, self._logits
            )
            self._captures[shape] = self.decoder.kernels.capture(forward)
            if len(self._captures) > MAX_CAPTURES:
                self._captures.popitem(last=False)
        self._captures.move_to_end(shape)
        return self._captures[shape]
