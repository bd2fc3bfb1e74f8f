"""Runs steps on a device, in order. Launching one returns a handle, and only reading that waits for the device."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from engine.kernels.interface import BLOCK_SIZE, Kernels, KvScales, LayerCache
from engine.kernels.transfer import Download, upload
from engine.models.cache_spec import CacheSize
from engine.models.model_config import ModelConfig
from engine.runner.buffers import StepBuffer, StepShape
from engine.runner.limits import StepLimits, logit_rows
from engine.runner.multimodal import MultimodalEmbeddings
from engine.sampling.sampler import Sampler, Samples
from engine.sampling.scores import score
from engine.scheduling.cache import CacheManager
from engine.scheduling.sequence import Chunk, Sequence, with_first_rows


class Runner(ABC):
    """What both backends share: the KV cache, the step's buffers, sampling, and the tensors kept for each sequence."""

    keeps_own_states = False  # recurrent ones, outside the cache, so that no prefix can be reused

    def __init__(
        self, kernels: Kernels, model_config: ModelConfig, limits: StepLimits, eos_token_ids: Collection[int]
    ) -> None:
        rows, span_rows = limits.token_budget + limits.unsplit, model_config.cache.span_rows(kernels)
        self.kernels = kernels
        self.limits = limits
        self.step_flops = model_config.token_flops * limits.token_budget  # roughly, of a full step
        self.logit_rows = logit_rows(limits.max_sequences)
        self.cache_spec, self.cache_size = model_config.cache, model_config.cache.smallest
        self.embeddings: dict[Sequence, MultimodalEmbeddings] = {}  # from before each is first scheduled until it ends
        self.sampler = Sampler(kernels, self.logit_rows, model_config.vocab_size, eos_token_ids)
        self.kv_scales: dict[int, KvScales] = {}  # of an FP8 cache's layers. The others' are 1
        self._short_context = model_config.short_context
        self._cache: list[Any] = []
        states = limits.max_sequences if model_config.cache.states else 0
        self._buffer = StepBuffer(
            kernels.device,
            largest=StepShape(rows, self.logit_rows, limits.max_sequences + rows // span_rows, states),
            sequences=limits.max_sequences,
            context=limits.context,
            span_rows=span_rows,
            tables=len(self.cache_spec.tables),
        )
        self.logits = torch.empty(self.logit_rows, model_config.vocab_size, dtype=kernels.dtype, device=kernels.device)

    def allocate_cache(self, size: CacheSize) -> None:
        """Replaces the KV cache and the recurrent states with empty ones of this size."""
        self._cache, self.cache_size = self.cache_spec.allocate(self.kernels, size), size
        for layer, scales in self.kv_scales.items():
            self._cache[layer] = replace(cast(LayerCache, self._cache[layer]), scales=scales)

    def new_cache_manager(self, *, caching: bool) -> CacheManager:
        """Returns a manager for its cache, to which that is empty. `caching` turns the prefix cache on."""
        return CacheManager(
            self.cache_size,
            BLOCK_SIZE,
            tables=self.cache_spec.tables,
            longest_chunk=self.limits.token_budget + self.limits.unsplit,
            short_context=self._short_context,
            caching=caching and not self.keeps_own_states,
        )

    def free(self, sequence: Sequence) -> None:
        """Drops all that is kept for a sequence that has ended."""
        self.embeddings.pop(sequence, None)
        self.sampler.free(sequence)
        self._buffer.block_tables.free(sequence)

    def launch(self, chunks: list[Chunk]) -> Samples:
        """Runs and samples in one call, for steps with no grammar to wait for, such as the profile run's."""
        self.run(chunks)
        return self.sample(chunks)

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> None:
        """Starts the forward pass, up to the logits of the rows that sample. `sample` must come before the next."""

    def sample(self, chunks: list[Chunk]) -> Samples:
        """Starts to sample from the last forward pass, and to score the prompts that want it."""
        sampling = []
        for chunk in chunks:
            if chunk.samples:
                sampling.append(chunk.sequence)
                sampling += chunk.drafts
        samples = self.sampler.launch(self.logits[: len(sampling)].float(), sampling)
        if any(chunk.sequence.unscored for chunk in chunks):
            return replace(samples, prompt_scores=tuple(self._score_prompts(chunks)))
        return samples

    @abstractmethod
    def _project(self, rows: slice, logits: Tensor) -> None:
        """Writes the logits of these rows of the last step."""

    def _score_prompts(self, chunks: list[Chunk]) -> Iterator[tuple[Sequence, Download]]:
        """Yields the logprobs of prompts' tokens, worked out in the buffer that sampling has just finished with."""
        for row, chunk in with_first_rows(chunks):
            sequence = chunk.sequence
            while sequence.unscored and (start := sequence.unscored.start) < chunk.end:
                count = min(len(sequence.unscored), chunk.end - start, len(self.logits))
                first, logits = row + start - chunk.start, self.logits[:count]
                self._project(slice(first, first + count), logits)
                self.kernels.log_softmax(logprobs := logits.float(), logprobs)
                tokens = upload(sequence.tokens[start + 1 : start + 1 + count], torch.int64, self.kernels.device)
                sequence.unscored = sequence.unscored[count:]
                yield sequence, Download(score(logprobs, tokens, sequence.params.prompt_logprobs or 0))
