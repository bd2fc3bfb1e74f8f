"""Arithmetic on a memory estimate: how much of a device a model takes, and the context and sequences that fit in it."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from engine.kernels.interface import BLOCK_SIZE
from engine.loader.memory.cache_sizing import CacheSizing
from engine.models.cache_spec import CacheSize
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
KEPT_GPU_SHARE = 1 / 2  # that stays free for other models and for a reload, when a small one takes more than that
USUAL_CPU_CACHE_BYTES = 3 * GIB // 4
USUAL_CPU_CACHE_TOKENS = 16384  # in short sequences, which take more than one long one if layers slide
FEWEST_CHECKPOINTS, CHECKPOINTS_A_SEQUENCE = 4, 1 / 4  # slots for recurrent states, beyond the sequences' own
SPARE_CHECKPOINTS = 2  # more for each sequence, from up to half of the spare memory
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
    caches: tuple[CacheSizing, ...]  # the model's KV cache and any draft model's. A pooled model has none
    logit_bytes: int  # for each row that samples
    state_bytes: int  # each sequence's recurrent state
    working_bytes: Callable[[int], int]  # by context: rope's table, the largest tile and bidirectional tokens
    savings: Mapping[str, int] = field(default_factory=dict)  # of weight bytes, by a value of `quantization`

    @property
    def block_bytes(self) -> int:
        """What a block's worth of a short sequence's tokens takes in the KV caches."""
        return sum(cache.block_bytes for cache in self.caches)

    @property
    def state_slots(self) -> int:
        """The least number of recurrent states: one for each sequence, and checkpoints for the prefix cache."""
        checkpoints = max(FEWEST_CHECKPOINTS, int(CHECKPOINTS_A_SEQUENCE * self.sequences))
        return self.sequences + checkpoints * self._keeps_checkpoints

    @property
    def cache_bytes(self) -> int:
        """The least KV cache: one whole context, or the size that was asked for."""
        return self.config.kv_cache_memory_bytes or self._context_bytes(self.context)

    @property
    def total_bytes(self) -> int:
        """All that it takes, with the least KV cache."""
        sequences = logit_rows(self.sequences) * self.logit_bytes + self.state_slots * self.state_bytes
        return self.weight_bytes + self.step_bytes + self.working_bytes(self.context) + sequences + self.cache_bytes

    @property
    def least(self) -> "MemoryEstimate":
        """The estimate for the shortest context and fewest sequences with which the model starts."""
        return self.lowered(SHORTEST_CONTEXT, 1)

    def with_draft(self, draft: "MemoryEstimate", shared_bytes: int) -> "MemoryEstimate":
        """Adds a draft model, whose KV cache holds as many tokens. `shared_bytes` are counted in both models' steps."""
        draft_step_bytes = draft.step_bytes - shared_bytes + logit_rows(draft.sequences) * draft.logit_bytes
        return replace(
            self,
            weight_bytes=self.weight_bytes + draft.weight_bytes,
            step_bytes=self.step_bytes + draft_step_bytes,
            caches=self.caches + draft.caches,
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
        longest = bisect_left(range(1, self.context + 1), True, key=lambda length: self._context_bytes(length) > size)
        asked = self.config.kv_cache_memory_bytes
        if longest < (shortest := self.lowered(BLOCK_SIZE if asked else SHORTEST_CONTEXT, 1).context):
            needed = self._context_bytes(shortest)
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
        usual = max(min(self.context, USUAL_CPU_CACHE_TOKENS) // BLOCK_SIZE * self.block_bytes, USUAL_CPU_CACHE_BYTES)
        extra = SPARE_GPU_CACHE * self.weight_bytes if memory.is_gpu else usual - self.cache_bytes
        busy = self.sequences * -(-min(self.context, MODEST_CONTEXT) // BLOCK_SIZE) * self.block_bytes
        may_grow = bool(self.caches) and not self.config.kv_cache_memory_bytes
        return MemoryNeeds(
            least_bytes=self.least.total_bytes,
            modest_bytes=self.lowered(MODEST_CONTEXT, MODEST_SEQUENCES).total_bytes,
            whole_bytes=self.total_bytes,
            extra_bytes=max(extra, 0) if may_grow else 0,
            busy_bytes=max(busy - self.cache_bytes, 0) if may_grow and memory.is_gpu else 0,
            kept_bytes=int(KEPT_GPU_SHARE * memory.total_bytes) if memory.is_gpu else 0,
            spared_bytes=0 if memory.is_gpu else int(SPARED_RAM * memory.total_bytes),
            gpu_limit_bytes=int(USUAL_GPU_SHARE * memory.total_bytes) if memory.is_gpu else None,
        )

    def divide_cache(self, size: int) -> list[CacheSize]:
        """Returns the blocks and states of each of `caches`, given `size` bytes beside the least states."""
        spare, more_states = size - self._context_bytes(self.context), 0
        if self._keeps_checkpoints and not self.config.kv_cache_memory_bytes:
            more_states = min(SPARE_CHECKPOINTS * self.sequences, spare // 2 // self.state_bytes)
        more_blocks = (spare - more_states * self.state_bytes) // self.block_bytes
        states = self.state_slots + more_states
        return [
            CacheSize(cache.blocks(self.context, self.sequences, more_blocks), states if cache.spec.states else 0)
            for cache in self.caches
        ]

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

    def _context_bytes(self, context: int) -> int:
        return sum(cache.least_bytes(context, self.sequences) for cache in self.caches)

    @property
    def _keeps_checkpoints(self) -> bool:
        return self.config.enable_prefix_caching and any(cache.spec.states for cache in self.caches)

    @property
    def _more_memory(self) -> str:
        on_a_share = self.config.gpu_memory_utilization and self.config.device == "cuda"
        return "raise gpu_memory_utilization" if on_a_share else "give it more memory"


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest number from 1 to `limit` that fits."""
    return limit if fits(limit) else max(bisect_left(range(1, limit), True, key=lambda count: not fits(count)), 1)
