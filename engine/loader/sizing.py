"""The memory that a model needs, from its configs alone, and the context and sequences that fit in a given amount.

The check, a node's placement and the engine's start all use this one estimate, so they come to the same answer.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.checkpoints.checkpoint import Checkpoint
from engine.kernels.interface import BLOCK_SIZE, GROUP, Heads
from engine.models.model_config import ModelConfig
from engine.models.tensors import count_values
from engine.types.config import DTYPES, EngineConfig
from engine.types.errors import LoadError

if TYPE_CHECKING:
    from engine.models.vision.adapter import Vision

GIB = 2**30
CUDA_BYTES = GIB // 2  # its context, which torch doesn't count
LATER_BYTES = GIB // 2  # taken after the engine has measured: the graphs, and kernels that load on first use
PROCESS_BYTES = GIB // 2  # torch and the compiled kernels
SLACK_BYTES = GIB // 4  # workspaces, the allocator's rounding, and what the estimate misses
CPU_SEQUENCES = 64
CPU_TOKEN_BUDGET = 256  # running streams pause for a whole step
CPU_PANEL = 32  # the most channels that the CPU's kernels pad a head to a multiple of
GPU_SEQUENCES = 256
GPU_TOKEN_BUDGET = 8192  # and a quarter of that on a small card
SMALL_CARD_BYTES = 32 * GIB
SAMPLING_BYTES = 28  # for each logit: itself, its float32 copy, a count, a logprob, and temporaries of the ranking
FEWEST_LOGIT_ROWS = 16  # for drafts, and for scoring a prompt, when there are few sequences
SHORTEST_CONTEXT = 1024  # a model that has no room for this much is refused
MODEST_CONTEXT, MODEST_SEQUENCES = 4096, 8  # what a model gets before it, or any other, gets more of either
CONTEXT_STEP = 256  # a shortened context is a multiple of it
SEQUENCES_SHARE = 1 / 4  # of the spare memory, which sequences may take from a context that doesn't fit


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
    block_bytes: int  # of the KV cache
    logit_bytes: int  # for each row that samples
    state_bytes: int = 0  # each sequence's recurrent state
    working_bytes: Callable[[int], int] = lambda context: 0  # rope's table, the largest tile and bidirectional tokens

    @property
    def cache_bytes(self) -> int:
        """The least KV cache: one whole context, or the size that was asked for."""
        return self.config.kv_cache_memory_bytes or -(-self.context // BLOCK_SIZE) * self.block_bytes

    @property
    def total_bytes(self) -> int:
        sequences = max(self.sequences, FEWEST_LOGIT_ROWS) * self.logit_bytes + self.sequences * self.state_bytes
        return self.weight_bytes + self.step_bytes + self.working_bytes(self.context) + sequences + self.cache_bytes

    @property
    def least(self) -> "MemoryEstimate":
        """The smallest form in which it starts."""
        return self.lowered(SHORTEST_CONTEXT, 1)

    def lowered(self, context: int, sequences: int) -> "MemoryEstimate":
        """The same model with at most this context and these sequences, unless its config sets them."""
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

    def advice(self, size: int) -> str:
        """Says which setting would let it start in `size` bytes, which are too few."""
        for name in ("max_model_len", "max_num_seqs", "kv_cache_memory_bytes"):
            unset = replace(self, config=replace(self.config, **{name: None}))  # type: ignore[arg-type]
            if unset.least.total_bytes <= size:
                fitted = unset.fit(size)
                most = {"max_model_len": fitted.context, "max_num_seqs": fitted.sequences}.get(name, fitted.cache_bytes)
                return f"Set {name} to {most} or less, or {self._more_memory}."
        settings = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")
        ways = [f"lower {name}" for name in settings if getattr(self.config, name)]
        int8_fits = not self.config.quantization and self.least.total_bytes - 0.45 * self.weight_bytes <= size
        ways.append("set quantization to int8" if int8_fits else "choose a smaller model")
        return f"To run it, {', '.join(ways)}, or {self._more_memory}."

    def shortfall(self, whole: "MemoryEstimate") -> str:
        """Says how this is less than `whole`, which it was fitted from. Empty if it isn't."""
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


def estimate(
    config: EngineConfig, checkpoint: Checkpoint, model: ModelConfig, vision: "Vision | None", memory: DeviceMemory
) -> MemoryEstimate:
    """What the model needs of this device with its whole context and the usual number of sequences."""
    config, dtype = replace(config, device="cuda" if memory.is_gpu else "cpu"), DTYPES[config.dtype]
    context, tower = model.context_for(config.max_model_len), 0
    tile_values: Callable[[int], int] = lambda length: 0  # noqa: E731
    if vision and vision.processor.limits:
        tower, tile_values = _survey(vision, model, context)
    values = count_values(model.shapes) + tower
    if memory.is_gpu:
        item = stored = 4 if dtype == "float32" else 2
        budget = GPU_TOKEN_BUDGET // (1 if memory.total_bytes > SMALL_CARD_BYTES else 4)
        sequences, beside = GPU_SEQUENCES, CUDA_BYTES + LATER_BYTES
    else:
        item, stored = 4, 2 if dtype.endswith("16") else _stored_item_bytes(checkpoint, values)
        budget, sequences, beside = CPU_TOKEN_BUDGET, CPU_SEQUENCES, PROCESS_BYTES
    budget = config.max_num_batched_tokens or max(budget, config.max_num_seqs or 0)
    narrowed = count_values(model.shapes) if config.quantization else 0
    cached = item if config.kv_cache_dtype == "auto" else 2
    padded = not memory.is_gpu and not config.kv_cache_memory_bytes  # the engine checks a given size by its own kernels
    return MemoryEstimate(
        config=config,
        context=context,
        sequences=min(config.max_num_seqs or sequences, budget),
        token_budget=budget,
        weight_bytes=(values - narrowed) * stored + narrowed * (GROUP + 2) // GROUP,
        step_bytes=budget * _row_values(model) * item + beside + SLACK_BYTES,
        block_bytes=block_bytes(model, lambda layers, heads: _block_values(layers, heads, padded) * cached),
        logit_bytes=model.vocab_size * SAMPLING_BYTES,
        state_bytes=model.state_bytes,
        working_bytes=lambda length: length * model.heads.size * 4 + tile_values(length) * item,
    )


def block_bytes(model: ModelConfig, of_layers: Callable[[int, Heads], int]) -> int:
    """Adds up one KV block over the model's kinds of attention layer."""
    return sum(of_layers(count, heads) for heads, count in Counter(model.cached_heads).items())


def _block_values(layers: int, heads: Heads, padded: bool) -> int:
    size = -(-heads.size // CPU_PANEL) * CPU_PANEL if padded else heads.size
    return (layers * 2 * heads.kv + padded) * BLOCK_SIZE * size


def _row_values(model: ModelConfig) -> int:
    """The activations of one token in a step. transformers' layers keep temporaries that ours don't."""
    return (3 * model.width + 2 * model.heads.qkv_width + 3 * model.mlp_width) * (1 if model.spec else 2)


def _survey(vision: "Vision", model: ModelConfig, context: int) -> tuple[int, Callable[[int], int]]:
    """The values of the tower's weights, and those that media take while they run under a context."""
    tower, processor = vision.survey(model.width, context), vision.processor

    def pixels(length: int) -> int:
        frames, size = processor.largest_tile(length)[:2]
        return frames * math.prod(size)

    def working(length: int) -> int:
        tile = tower.working_values * pixels(length) // max(pixels(context), 1)
        return tile + processor.most_unsplit(length) * _row_values(model)

    return count_values(tower.shapes), working


def _stored_item_bytes(checkpoint: Checkpoint, values: int) -> int:
    """The files tell it if they are here. A config can be wrong, and one that names no type is from float32's days."""
    files = [checkpoint.folder / name for name in checkpoint.weight_files]
    if all(file.is_file() for file in files):
        return 4 if sum(file.stat().st_size for file in files) > 3.5 * values else 2
    configs = checkpoint.config, checkpoint.config.get("text_config") or {}
    named = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
    return 2 if next(filter(None, named), None) in ("bfloat16", "float16") else 4


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number from 1 to `limit` that fits."""
    return limit if fits(limit) else max(bisect_left(range(1, limit), True, key=lambda count: not fits(count)), 1)
