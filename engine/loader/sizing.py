"""Arithmetic on a memory estimate: how much of a device a model takes, and the context and sequences that fit in it."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from engine.kernels.interface import BLOCK_SIZE
from engine.runner.limits import logit_rows
from engine.types.config import EngineConfig
from engine.types.errors import LoadError
from engine.types.memory import MemoryNeeds

GIB = 2**30
SHORTEST_CONTEXT = 1024  # a model that has no room for this much is refused
MODEST_CONTEXT, MODEST_SEQUENCES = 4096, 8  # what a model gets before it, or any other, gets more of either
CONTEXT_STEP = 256  # a shortened context is a multiple of it
SEQUENCES_SHARE = 1 / 4  # of the spare memory, which sequences may take from a context that doesn't fit
USUAL_GPU_SHARE = 0.9
SPARE_GPU_CACHE = 4  # beyond one context, in multiples of the weights: large models take the card, small ones share it
USUAL_CPU_CACHE_BYTES = 3 * GIB // 4
SPARED_RAM = 0.2  # of the total, left to later models by one whose context is shortened anyway


@dataclass(frozen=True, kw_only=True)
class DeviceMemory:
    """A device's memory, as far as models may use it."""

    total_bytes: int
    free_bytes: int  # that nothing uses or has been promised
    is_gpu: bool = False


@dataclass(frozen=True, kw_only=True)
class MemoryEstimate:
    """What a model takes of one device, at a context and a number of sequences."""

    config: EngineConfig  # what it sets is never lowered
    context: int
    sequences: int
    token_budget: int
    weight_bytes: int
    step_bytes: int  # the activations of a full step, and CUDA or the process itself
    block_bytes: int  # of the KV cache; 0 for a pooled model, which has none
    logit_bytes: int  # for each row that samples
    state_bytes: int  # each sequence's recurrent state
    working_bytes: Callable[[int], int]  # by context: rope's table, the largest tile and bidirectional tokens
    savings: Mapping[str, int] = field(default_factory=dict)  # of weight bytes, by a value of `quantization`

    @property
    def cache_bytes(self) -> int:
        """The least KV cache: one whole context, or the size that was asked for."""
        return self.config.kv_cache_memory_bytes or -(-self.context // BLOCK_SIZE) * self.block_bytes

    @property
    def total_bytes(self) -> int:
        """All that it takes, with the least KV cache."""
        sequences = logit_rows(self.sequences) * self.logit_bytes + self.sequences * self.state_bytes
        return self.weight_bytes + self.step_bytes + self.working_bytes(self.context) + sequences + self.cache_bytes

    @property
    def least(self) -> "MemoryEstimate":
        """The estimate for the shortest context and fewest sequences with which the model starts."""
        return self.lowered(SHORTEST_CONTEXT, 1)

    def with_draft(self, draft: "MemoryEstimate", shared_bytes: int) -> "MemoryEstimate":
        """Adds a draft model, whose KV cache has as many blocks. `shared_bytes` are counted in both models' steps."""
        draft_step_bytes = draft.step_bytes - shared_bytes + logit_rows(draft.sequences) * draft.logit_bytes
        return replace(
            self,
            weight_bytes=self.weight_bytes + draft.weight_bytes,
            step_bytes=self.step_bytes + draft_step_bytes,
            block_bytes=self.block_bytes + draft.block_bytes,
            working_bytes=lambda length: self.working_bytes(length) + draft.working_bytes(min(length, draft.context)),
        )

    def lowered(self, context: int, sequences: int) -> "MemoryEstimate":
        """Returns the estimate with at most this context and these sequences, unless the config sets them."""
        context = self.config.max_model_len or min(context, self.context)
        sequences = self.sequences if self.config.max_num_seqs else min(sequences, self.sequences)
        return replace(self, context=context, sequences=sequences)

    def fit(self, size: int) -> "MemoryEstimate":
        """Lowers the default context and sequences until they fit in `size` bytes. Raises `LoadError` if none do."""
        asked = self.config.kv_cache_memory_bytes
        whole = self.fit_cache(asked) if asked else self
        if (least := whole.least.total_bytes) > size:
            raise LoadError(
                f"The model needs {least / GIB:.1f} GiB of memory, and {size / GIB:.1f} GiB is available. "
                f"{whole.advice(size)}"
            )

        def allows(count: int) -> bool:
            if whole.lowered(whole.context, count).total_bytes <= size:
                return True
            is_cheap = whole.lowered(SHORTEST_CONTEXT, count).total_bytes - least <= SEQUENCES_SHARE * (size - least)
            return is_cheap and (count <= MODEST_SEQUENCES or whole.lowered(MODEST_CONTEXT, count).total_bytes <= size)

        sequences = _most(whole.sequences, allows)
        context = _most(whole.context, lambda length: whole.lowered(length, sequences).total_bytes <= size)
        if context < whole.context:
            context = max(context // CONTEXT_STEP * CONTEXT_STEP, whole.least.context)
        return whole.lowered(context, sequences)

    def fit_cache(self, size: int) -> "MemoryEstimate":
        """Lowers the default context to what a KV cache of `size` bytes holds. Raises `LoadError` if it can't."""
        longest, asked = size // self.block_bytes * BLOCK_SIZE, self.config.kv_cache_memory_bytes
        if longest < (shortest := self.lowered(BLOCK_SIZE if asked else SHORTEST_CONTEXT, 1).context):
            needed = -(-shortest // BLOCK_SIZE) * self.block_bytes
            shorten = f"Set max_model_len to {longest} or less, or" if longest else "To run it,"
            raise LoadError(
                f"A context of {shortest} tokens needs {needed / 2**20:.1f} MiB of KV cache, and there is room for "
                f"{size / 2**20:.1f} MiB. {shorten} {'raise kv_cache_memory_bytes' if asked else self._more_memory}."
            )
        return self.lowered(longest, self.sequences)

    def needs(self, memory: DeviceMemory) -> MemoryNeeds:
        """Returns the steps of its need for this device's memory. A share that its config sets is all of them."""
        if memory.is_gpu and (asked := self.config.gpu_memory_utilization):
            size = max(int(asked * memory.total_bytes), self.total_bytes if self.config.kv_cache_memory_bytes else 0)
            return MemoryNeeds(least_bytes=size, modest_bytes=size, whole_bytes=size, gpu_limit_bytes=size)
        extra = SPARE_GPU_CACHE * self.weight_bytes if memory.is_gpu else USUAL_CPU_CACHE_BYTES - self.cache_bytes
        return MemoryNeeds(
            least_bytes=self.least.total_bytes,
            modest_bytes=self.lowered(MODEST_CONTEXT, MODEST_SEQUENCES).total_bytes,
            whole_bytes=self.total_bytes,
            extra_bytes=0 if self.config.kv_cache_memory_bytes or not self.block_bytes else max(extra, 0),
            spared_bytes=0 if memory.is_gpu else int(SPARED_RAM * memory.total_bytes),
            gpu_limit_bytes=int(USUAL_GPU_SHARE * memory.total_bytes) if memory.is_gpu else None,
        )

    def first_share(self, memory: DeviceMemory) -> int:
        """Returns the bytes that the model gets whoever else wants some, as far as they are free."""
        return self.needs(memory).first_share(memory.free_bytes)

    def full_share(self, memory: DeviceMemory) -> int:
        """Returns the bytes that the model takes if no other starts with it."""
        return self.needs(memory).full_share(memory.free_bytes)

    def advice(self, size: int) -> str:
        """Returns a sentence on which setting would let it start in `size` bytes, which are too few."""
        for name in ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes"):
            unset = replace(self, config=replace(self.config, **{name: None}))  # type: ignore[arg-type]
            if unset.least.total_bytes <= size:
                fitted = unset.fit(size)
                most = {"max_model_len": fitted.context, "max_num_seqs": fitted.sequences}.get(name, fitted.cache_bytes)
                return f"Set {name} to {most} or less, or {self._more_memory}."
        settings = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")
        ways = [f"lower {name}" for name in settings if getattr(self.config, name)]
        fitting = [name for name, saved in self.savings.items() if self.least.total_bytes - saved <= size]
        ways.append(f"set quantization to {fitting[0]}" if fitting else "choose a smaller model")
        return f"To run it, {', '.join(ways)}, or {self._more_memory}."

    def shortfall(self, whole: "MemoryEstimate") -> str:
        """Returns a sentence on how this is less than `whole`, which it was fitted from. Empty if it isn't."""
        cuts = []
        if self.context < whole.context:
            cuts.append(f"its context is {self.context} tokens instead of {whole.context}")
        if self.sequences < whole.sequences:
            cuts.append(f"it runs {self.sequences} sequences at once instead of {whole.sequences}")
        return f"To fit in memory, {', and '.join(cuts)}." if cuts else ""

    @property
    def _more_memory(self) -> str:
        on_a_share = self.config.gpu_memory_utilization and self.config.device == "cuda"
        return "raise gpu_memory_utilization" if on_a_share else "give it more memory"


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest number from 1 to `limit` that fits."""
    return limit if fits(limit) else max(bisect_left(range(1, limit), True, key=lambda count: not fits(count)), 1)
