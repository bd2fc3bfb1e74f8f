"""The memory that a model will need, from its configs alone: no weights are fetched."""

from dataclasses import dataclass

from engine.checkpoint import Checkpoint
from engine.config import DTYPES, EngineConfig
from engine.errors import LoadError
from engine.kernels.interface import BLOCK_SIZE, GROUP
from engine.models.spec import DecoderSpec, read_spec
from engine.models.tensors import Shapes, count_values, tensor_shapes
from engine.models.vision import open_vision

GIB = 2**30
OLDEST_GPU = 8  # the compute capability of Ampere, which Triton and bfloat16 need
USUAL_GPU_SHARE = 0.9
CUDA_BYTES = GIB // 2  # its context, which torch doesn't count
LATER_BYTES = GIB // 2  # taken after the engine has measured: the graphs, and kernels that load on first use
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
    tower_bytes: int = 0  # an estimate of what encoding the largest tile that it can hold takes beside it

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
    """An estimate, for choosing a GPU. The engine measures once it is there."""

    weight_bytes: int
    fixed_bytes: int  # the weights, a worst-case step and CUDA itself
    cache_bytes: int  # for one whole context, or the size that was asked for


def weight_bytes(config: EngineConfig, spec: DecoderSpec, shapes: Shapes, item_bytes: int) -> int:
    """Of these tensors, which include the decoder's."""
    narrowed = count_values(tensor_shapes(spec)) if config.quantization else 0
    return (count_values(shapes) - narrowed) * item_bytes + narrowed * (GROUP + 2) // GROUP


def gpu_needs(config: EngineConfig, checkpoint: Checkpoint) -> Needs:
    spec = read_spec(checkpoint.config)
    heads, item = spec.heads, 4 if DTYPES[config.dtype] == "float32" else 2
    weights = weight_bytes(config, spec, tensor_shapes(spec), item)
    context = config.max_model_len or spec.rope.context
    cache = config.kv_cache_memory_bytes or context * spec.layers * 2 * heads.kv * heads.size * item
    row = 3 * spec.width + 2 * heads.qkv_width + 3 * spec.mlp_width
    step = (config.max_num_batched_tokens or GPU_TOKEN_BUDGET) * row * item + context * heads.size * 4
    sampling = (config.max_num_seqs or GPU_SEQUENCES) * spec.vocab_size * SAMPLING_BYTES
    if (vision := open_vision(checkpoint, spec.family, config.limit_mm_per_prompt)) and vision.processor.limits:
        tower = vision.survey(spec.width, context)
        weights, step = weights + count_values(tower.shapes) * item, step + tower.working_values * item
    return Needs(weights, weights + step + sampling + CUDA_BYTES + LATER_BYTES + SLACK_BYTES, cache)
