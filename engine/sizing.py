"""The memory that a model will need, from its configs alone: no weights are fetched."""

from dataclasses import dataclass

from engine.checkpoint import Checkpoint
from engine.config import DTYPES, EngineConfig
from engine.errors import LoadError
from engine.kernels.interface import BLOCK_SIZE, GROUP
from engine.models.blueprint import Blueprint, read_blueprint
from engine.models.tensors import Shapes, count_values
from engine.models.vision import open_vision

GIB = 2**30
OLDEST_GPU = 8  # the compute capability of Ampere, which Triton and bfloat16 need
USUAL_GPU_SHARE = 0.9
CUDA_BYTES = GIB // 2  # its context, which torch doesn't count
LATER_BYTES = GIB // 2  # taken after the engine has measured: the graphs, and kernels that load on first use
CPU_SEQUENCES = 64
CPU_TOKEN_BUDGET = 256  # running streams pause for a whole step
PROCESS_BYTES = GIB // 2  # torch and the compiled kernels
GPU_SEQUENCES = 256
GPU_TOKEN_BUDGET = 8192
SAMPLING_BYTES = 28  # for each logit: itself, its float32 copy, a count, a logprob, and temporaries of the ranking
SLACK_BYTES = GIB // 4  # attention's partial sums, cuBLAS's workspace and the allocator's rounding


@dataclass(frozen=True)
class Context:
    """What one whole context takes of the KV cache, which must always hold that much."""

    tokens: int
    block_bytes: int
    advice: str  # how to make more room
    working_bytes: int = 0  # beside it: estimates for the largest tile, for mutual tokens, and for recurrent states

    @property
    def cache_bytes(self) -> int:
        return -(-self.tokens // BLOCK_SIZE) * self.block_bytes

    def check_fit(self, room: int) -> None:
        if room < self.cache_bytes:
            longest = room // self.block_bytes * BLOCK_SIZE
            shorten = f"Set max_model_len to {longest} or less, or" if longest else "To run it,"
            raise LoadError(
                f"A context of {self.tokens} tokens needs {self.cache_bytes / 2**20:.1f} MiB of KV cache, "
                f"and there is room for {room / 2**20:.1f} MiB. {shorten} {self.advice}."
            )


@dataclass(frozen=True)
class Needs:
    """An estimate, for choosing a device. The engine measures once it is there."""

    weight_bytes: int
    fixed_bytes: int  # the weights, a worst-case step, and CUDA or the process itself
    cache_bytes: int  # for one whole context, or the size that was asked for


def weight_bytes(config: EngineConfig, blueprint: Blueprint, shapes: Shapes, item_bytes: int) -> int:
    """Of these tensors, which include the decoder's."""
    narrowed = count_values(blueprint.shapes) if config.quantization else 0
    return (count_values(shapes) - narrowed) * item_bytes + narrowed * (GROUP + 2) // GROUP


def row_values(model: Blueprint) -> int:
    """The activations of one token in a step."""
    return 3 * model.width + 2 * model.heads.qkv_width + 3 * model.mlp_width


def gpu_needs(config: EngineConfig, checkpoint: Checkpoint) -> Needs:
    item, beside = 4 if DTYPES[config.dtype] == "float32" else 2, CUDA_BYTES + LATER_BYTES + SLACK_BYTES
    return _needs(
        config, checkpoint, read_blueprint(checkpoint), (item, item), (GPU_TOKEN_BUDGET, GPU_SEQUENCES), beside
    )


def cpu_needs(config: EngineConfig, checkpoint: Checkpoint) -> Needs:
    blueprint = read_blueprint(checkpoint)
    stored = 4 if blueprint.dtype == "float32" and not DTYPES[config.dtype].endswith("16") else 2
    return _needs(config, checkpoint, blueprint, (stored, 4), (CPU_TOKEN_BUDGET, CPU_SEQUENCES), PROCESS_BYTES)


def _needs(
    config: EngineConfig,
    checkpoint: Checkpoint,
    model: Blueprint,
    items: tuple[int, int],  # the bytes of a weight, and of any other value
    usual: tuple[int, int],  # a step's tokens and sequences
    beside: int,
) -> Needs:
    (stored, item), heads, context = items, model.heads, model.context_for(config.max_model_len)
    weights = weight_bytes(config, model, model.shapes, stored)
    cached = item if config.kv_cache_dtype == "auto" else 2
    cache = config.kv_cache_memory_bytes or context * model.cached_layers * 2 * heads.kv * heads.size * cached
    step = (config.max_num_batched_tokens or usual[0]) * row_values(model) * item + context * heads.size * 4
    sampling = (config.max_num_seqs or usual[1]) * model.vocab_size * SAMPLING_BYTES
    if (vision := open_vision(checkpoint, model.family, config.limit_mm_per_prompt)) and vision.processor.limits:
        tower = vision.survey(model.width, context)
        weights += count_values(tower.shapes) * stored
        step += (tower.working_values + vision.processor.most_unsplit(context) * row_values(model)) * item
    return Needs(weights, weights + step + sampling + beside, cache)
