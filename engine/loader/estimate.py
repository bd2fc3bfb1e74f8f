"""The one estimate of a model's memory, which needs none of its weights.

The model check, a node's placement and the engine's start all call `ResolvedModel.estimate`, so they come to the same
answer. The engine calls it again when it knows more: once the weights are here, and once transformers' layers have run.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.hub import configured_checkpoint
from engine.checkpoints.local import FileWeights, open_weights
from engine.checkpoints.quantized.config import read_quantization
from engine.checkpoints.weights import Shapes
from engine.kernels.interface import Heads, Kernels
from engine.kernels.operands import DeltaHeads
from engine.loader.draft_checks import blaming_the_draft, check_architecture, refuse_to_speculate
from engine.loader.memory.cache_sizing import CacheSizing
from engine.loader.memory.sizing import GIB, DeviceMemory, MemoryEstimate
from engine.loader.memory.weight_sizes import WeightSizes
from engine.loader.towers import open_towers
from engine.loader.weight_format import check_format
from engine.models.layers.shard import Shard
from engine.models.model_config import ModelConfig
from engine.models.spec import NeedsTransformers, read_spec
from engine.multimodal.processor import Processor
from engine.pooling.task import is_pooled
from engine.runner.limits import LoraLimits
from engine.types.config import DTYPES, EngineConfig
from engine.types.errors import InvalidConfig, LoadError, UnsupportedModel

if TYPE_CHECKING:
    from engine.models.vision.model import Vision

CUDA_BYTES = GIB // 2  # its context, which torch doesn't count
LATER_BYTES = GIB // 2  # taken after the engine has measured: the graphs, and kernels that load on first use
NCCL_BYTES = GIB // 2  # its buffers, which torch doesn't count either
PROCESS_BYTES = GIB // 2  # torch and the compiled kernels
SLACK_BYTES = GIB // 4  # workspaces, the allocator's rounding, and what the estimate misses
CPU_SEQUENCES = 64
CPU_TOKEN_BUDGET = 256  # running streams pause for a whole step
CPU_PANEL = 32  # the most channels that the CPU's kernels pad a head to a multiple of
GPU_SEQUENCES = 256
GPU_TOKEN_BUDGET = 8192  # and a quarter of that on a small card, or where most layers would keep only a window
CPU_DRAFT_STEP = 64, 16  # a draft model's token budget and rows that decode. Streams wait while it catches up
GPU_DRAFT_STEP = 1024, 64
SMALL_CARD_BYTES = 32 * GIB
SAMPLING_BYTES = 28  # for each logit: itself, its float32 copy, a count, a logprob, and temporaries of the ranking


@dataclass(frozen=True)
class ResolvedModel:
    """An engine's settings, with the checkpoint that they name and what its configs say."""

    config: EngineConfig
    checkpoint: Checkpoint
    model_config: ModelConfig
    vision: "Vision | None"
    unused_towers: str  # a notice, if the checkpoint has any that aren't run
    draft: "ResolvedModel | None" = None

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Checkpoint | None = None, rank: int = 0) -> "ResolvedModel":
        """Finds a generative model's checkpoint, unless it is given, and chooses its backend. Raises `LoadError`.

        A text model of our own decoder loads neither torch nor transformers.
        """
        if is_pooled(config, checkpoint := checkpoint or configured_checkpoint(config)):
            raise LoadError("This model makes embeddings or scores, and no text. Load it with LLM or open_engine.")
        check_format(config, checkpoint)
        try:
            model = ModelConfig.of(read_spec(checkpoint.config), shard=Shard(rank, config.tensor_parallel_size))
        except NeedsTransformers as error:
            if isinstance(checkpoint, GgufCheckpoint):
                raise UnsupportedModel(f"{error} The Transformers backend can't read a GGUF file.") from error
            if config.tensor_parallel_size > 1:
                message = f"{error} The Transformers backend can't split a model, so tensor_parallel_size must be 1."
                raise InvalidConfig(message, "tensor_parallel_size") from error
            from engine.transformers_backend.meta_model import MetaModel  # transformers takes seconds to import

            model = MetaModel(checkpoint).model_config
            if config.load_format == "dummy" and read_quantization(checkpoint):
                message = "load_format can't be dummy for a quantized checkpoint on the Transformers backend."
                raise InvalidConfig(message, "load_format") from None
        if model.is_recurrent:
            refuse_to_speculate(config)
        (vision, unused_towers), draft = open_towers(config, checkpoint, model), config.draft_config()
        return cls(config, checkpoint, model, vision, unused_towers, cls._of_draft(draft) if draft else None)

    @classmethod
    def _of_draft(cls, config: EngineConfig) -> "ResolvedModel":
        with blaming_the_draft(config):
            check_architecture(checkpoint := configured_checkpoint(config))
            draft = cls.of(config, checkpoint)
            draft.model_config.context_for(config.max_model_len)  # refuses one that it lacks
            if draft.model_config.is_recurrent:
                raise UnsupportedModel("Its recurrent state can't take a token back.")
            return draft

    @property
    def processor(self) -> Processor:
        return self.vision.processor if self.vision else Processor(self.checkpoint, {})

    @property
    def other_prefixes(self) -> tuple[tuple[str, str], ...]:
        """How its checkpoint may begin the names of tensors, each with how we do."""
        return spec.family.names.other_prefixes if (spec := self.model_config.spec) else ()

    def open_weights(self) -> FileWeights:
        """Reads the headers of its weights. Raises `LoadError` if they are missing or damaged."""
        return open_weights(self.checkpoint, self.other_prefixes)

    def measure_tower(self, stored: Shapes) -> tuple[Shapes, float]:
        """Returns what `Vision.measure` does, and nothing for a text model."""
        return self.vision.measure(self.model_config.width, stored) if self.vision else ({}, 0)

    def estimate(self, memory: DeviceMemory, kernels: Kernels | None = None) -> MemoryEstimate:
        """Returns what the model needs of this device, with its whole context and the usual number of sequences.

        Blocks and states are as large as the `kernels` make them, or else as large as any of the device's might.
        Of a split model, each GPU is taken to need what rank 0's does, and the RAM holds every rank.
        """
        config, model = replace(self.config, device="cuda" if memory.is_gpu else "cpu"), self.model_config
        dtype, processor, rounding = DTYPES[config.dtype], self.processor, model.rounding(config.rounding)
        sizes = WeightSizes.of(config, self.checkpoint, model.shapes, self.open_weights, self.other_prefixes)
        is_split, copies = model.shard.ranks > 1, 1 if memory.is_gpu else model.shard.ranks
        sizes = replace(sizes, held={name: copies * model.held.get(name, 1) for name in model.shapes if is_split})
        stored: float
        if memory.is_gpu:
            if dtype == "float16" and model.spec and model.spec.family.overflows_float16:
                message = f"A {model.family} model's activations overflow float16. On a GPU, set dtype to bfloat16."
                raise InvalidConfig(message, "dtype")
            item = stored = 4 if dtype == "float32" else 2
            budget = GPU_TOKEN_BUDGET // (
                1 if memory.total_bytes > SMALL_CARD_BYTES and not model.cache.mostly_slides else 4
            )
            sequences, beside = GPU_SEQUENCES, CUDA_BYTES + LATER_BYTES
        else:
            item, stored = 4, 2 if dtype.endswith("16") else sizes.bytes_per_value
            budget, sequences, beside = CPU_TOKEN_BUDGET, CPU_SEQUENCES, PROCESS_BYTES
        budget = config.max_num_batched_tokens or max(budget, config.max_num_seqs or 0)
        tower, pixel_values = self.measure_tower(sizes.shapes) if processor.limits else ({}, 0)
        cached = (1 if config.has_fp8_cache else 2) if config.cache_dtype(is_gpu=memory.is_gpu) else item
        # A cache size that was asked for is checked by the engine, which knows how much its own kernels pad.
        panel = 0 if memory.is_gpu or config.kv_cache_memory_bytes else CPU_PANEL
        row_bytes = copies * (model.row_values + is_split * model.shard.ranks * model.width) * item
        # A gathered logit is held whole, and in the pieces that are sent and received.
        logit_bytes = SAMPLING_BYTES + is_split * (3 * copies - 1) * item
        for_ranks = is_split * NCCL_BYTES if memory.is_gpu else (copies - 1) * beside
        lora_bytes = LoraLimits.of(config).reserved_bytes(model.lora.rank_values, item, is_gpu=memory.is_gpu)

        def block_bytes(layers: int, heads: Heads) -> int:
            return copies * (
                kernels.block_bytes(layers, heads) if kernels else heads.block_values(layers, panel) * cached
            )

        def state_bytes(heads: DeltaHeads) -> int:
            return kernels.state_bytes(heads) if kernels else 4 * heads.state_values(1 if memory.is_gpu else CPU_PANEL)

        def longest_chunk(context: int) -> int:
            return budget + processor.most_unsplit(context)

        def working_bytes(context: int) -> int:
            frames, size = processor.largest_tile(context)[:2]
            tile_bytes = int(frames * math.prod(size) * pixel_values) * item
            rope_bytes = copies * (context + (model.short_context or 0)) * model.rope_values * 4
            return rope_bytes + tile_bytes + processor.most_unsplit(context) * row_bytes

        needs = MemoryEstimate(
            config=config,
            context=model.context_for(config.max_model_len),
            sequences=min(config.max_num_seqs or sequences, budget),
            token_budget=budget,
            weight_bytes=sizes.total(model.shapes, stored, rounding) + sizes.total(tower, stored),
            step_bytes=budget * row_bytes + copies * lora_bytes + for_ranks + beside + SLACK_BYTES,
            caches=(CacheSizing(spec=model.cache, of_layers=block_bytes, longest_chunk=longest_chunk),),
            logit_bytes=model.vocab_size * logit_bytes,
            state_bytes=model.state_bytes + copies * sum(map(state_bytes, model.cache.states)),
            working_bytes=working_bytes,
            savings=sizes.savings(model.shapes, stored, rounding),
        )
        if self.draft:
            return needs.with_draft(self.draft.estimate_as_draft(memory, kernels), beside + SLACK_BYTES)
        return needs

    def estimate_as_draft(self, memory: DeviceMemory, kernels: Kernels | None = None) -> MemoryEstimate:
        """Returns what the model needs with the small steps of a draft model."""
        budget, rows = GPU_DRAFT_STEP if memory.is_gpu else CPU_DRAFT_STEP
        config = replace(self.config, max_num_batched_tokens=budget, max_num_seqs=rows)
        return replace(self, config=config).estimate(memory, kernels)
