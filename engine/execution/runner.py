"""Runs steps on a device, in order. Launching one returns a handle, and only reading that waits for the device."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from engine.execution.buffers import Shape, StepBuffer
from engine.execution.inlays import lay_in, reaches_media
from engine.kernels.interface import BLOCK_SIZE, LayerCache
from engine.models.decoder import Activations, Decoder
from engine.models.tensors import count_values, tensor_shapes
from engine.sampling.sampler import Sampler, Samples
from engine.sampling.scores import score
from engine.scheduling.sequence import Chunk, Sequence
from engine.transfer import Download, upload

RECENT_CAPTURES = 128
FEWEST_LOGIT_ROWS = 16  # for guesses, and for scoring a prompt, when there are few seats


@dataclass(frozen=True)
class Limits:
    token_budget: int
    max_sequences: int  # at most the budget
    context: int


class Runner:
    def __init__(
        self, decoder: Decoder, limits: Limits, eos_token_ids: Collection[int], *, captures_any_shape: bool
    ) -> None:
        spec, kernels, seats = decoder.spec, decoder.kernels, limits.max_sequences
        span_rows = kernels.span_rows(spec.heads)
        self.decoder = decoder
        self.limits = limits
        self.step_flops = 2 * count_values(tensor_shapes(spec)) * limits.token_budget  # roughly, of a full step
        self.logit_rows = max(seats, FEWEST_LOGIT_ROWS)
        self.blocks = 0
        self._cache: list[LayerCache] = []
        self._buffer = StepBuffer(
            kernels.device,
            largest=Shape(limits.token_budget, self.logit_rows, seats + limits.token_budget // span_rows),
            max_blocks=seats * -(-limits.context // BLOCK_SIZE),
            span_rows=span_rows,
        )
        self._activations = Activations.allocate(spec, kernels, limits.token_budget)
        self._logits = torch.empty(self.logit_rows, spec.vocab_size, dtype=kernels.dtype, device=kernels.device)
        self._sampler = Sampler(kernels, self.logit_rows, spec.vocab_size, eos_token_ids)
        self._captures_any_shape = captures_any_shape
        self._ladder: dict[int, Callable[[], None]] = {}
        self._recent: OrderedDict[Shape, Callable[[], None]] = OrderedDict()

    def allocate_cache(self, blocks: int) -> None:
        spec = self.decoder.spec
        self._ladder.clear()  # captures point into the old cache
        self._recent.clear()
        self._cache = list(self.decoder.kernels.new_cache(spec.layers, spec.heads, blocks))
        self.blocks = blocks

    def capture_ladder(self, sizes: Collection[int]) -> None:
        """From now on, a step of one token for each sequence is padded to the next of these sizes and replayed."""
        for size in sorted(sizes, reverse=True):  # the smaller ones then fit in the memory of the largest
            shape = Shape(size, size, size)
            self._buffer.fill([], shape, self._sampler.tokens, {})
            self._ladder[size] = self.decoder.kernels.capture(self._forward(shape))

    def launch(self, chunks: list[Chunk]) -> Samples:
        self.run(chunks)
        return self.sample(chunks)

    def run(self, chunks: list[Chunk]) -> None:
        """Start the forward pass. `sample` must follow before the next one."""
        shape = self._buffer.shape_of(chunks)
        rungs = [size for size in self._ladder if size >= shape.rows == len(chunks)]
        if any(map(reaches_media, chunks)):
            work: Callable[[], None] = partial(self._forward_with_media, shape, chunks)
        elif rungs:
            shape, work = Shape(*[min(rungs)] * 3), self._ladder[min(rungs)]
        else:
            work = self._captured(shape) if self._captures_any_shape else self._forward(shape)
        self._buffer.fill(chunks, shape, self._sampler.tokens, self._sampler.rows)
        work()

    def sample(self, chunks: list[Chunk]) -> Samples:
        sampling = [one for chunk in chunks if chunk.samples for one in (chunk.sequence, *chunk.guesses)]
        samples = self._sampler.launch(self._logits[: len(sampling)].float(), sampling)
        return replace(samples, prompt_scores=tuple(self._score_prompts(chunks)))

    def _score_prompts(self, chunks: list[Chunk]) -> Iterator[tuple[Sequence, Download]]:
        """In the buffer that sampling has just finished with."""
        kernels, row = self.decoder.kernels, 0
        for chunk in chunks:
            sequence = chunk.sequence
            while sequence.unscored and (start := sequence.unscored.start) < chunk.end:
                count = min(len(sequence.unscored), chunk.end - start, len(self._logits))
                first, logits = row + start - chunk.start, self._logits[:count]
                self.decoder.project(self._activations.normed[first : first + count], logits)
                kernels.log_softmax(logprobs := logits.float(), logprobs)
                tokens = upload(sequence.tokens[start + 1 : start + 1 + count], torch.int64, kernels.device)
                sequence.unscored = sequence.unscored[count:]
                yield sequence, Download(score(logprobs, tokens))
            row += chunk.end - chunk.start

    def _forward(self, shape: Shape) -> Callable[[], None]:
        return partial(self.decoder.forward, self._buffer.view(shape), self._cache, self._activations, self._logits)

    def _forward_with_media(self, shape: Shape, chunks: list[Chunk]) -> None:
        step, x = self._buffer.view(shape), self._activations.first(shape.rows)
        self.decoder.embed(step, x)
        extras = lay_in(chunks, self.decoder, x)
        work = partial(self.decoder.run_layers, step, self._cache, x, self._logits, extras)
        (self.decoder.kernels.capture(work) if self._captures_any_shape else work)()

    def _captured(self, shape: Shape) -> Callable[[], None]:
        if shape not in self._recent:
            self._recent[shape] = self.decoder.kernels.capture(self._forward(shape))
            if len(self._recent) > RECENT_CAPTURES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(shape)
        return self._recent[shape]
