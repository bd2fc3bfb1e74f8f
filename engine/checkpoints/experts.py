"""Presents experts in one way, however they are stored: as `experts.N.gate_proj`, `up_proj` and `down_proj`.

| checkpoints | what they store |
|---|---|
| Qwen3-MoE, and most quantized ones | just that |
| Mixtral | `block_sparse_moe.experts.N.w1`, `w3` and `w2` |
| Qwen3.5, Gemma 4 | `experts.gate_up_proj` and `experts.down_proj`, stacked as [experts, outputs, inputs] |
| Qwen3-VL-MoE | those, as [experts, inputs, outputs] |
| gpt-oss | the same with biases, and with the gate's and the up projection's outputs taking turns |

The headers alone tell which it is.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from engine.checkpoints.tensors import StoredTensor
from engine.types.errors import UnsupportedModel

MOST_EXPERTS = 1024  # in a layer
MOST_IN_A_MODEL = 2**17
EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")  # its number, in a name
STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:_(\w+)|\.weight)?")
FUSED = re.compile(r"(.*\.experts\.\d+)\.gate_up_proj\.(weight|bias)")
MIXTRAL_BLOCK = re.compile(r"\.block_sparse_moe\.(?=(gate|experts)\.)")
MIXTRAL_PROJECTION = re.compile(r"(\.experts\.\d+\.)(w[123])(?=\.)")
MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# What follows a stack's name, as it would follow a module's.
SUFFIXES = {None: "weight"} | {end: f"weight_{end}" for end in ("scale", "scale_inv", "packed", "zero_point")}


class Half(NamedTuple):
    """The gate or the up projection, as rows of a tensor that holds both."""

    whole: str
    rows: slice


def by_expert(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns a checkpoint's tensors with each expert's apart. A fused `gate_up_proj` stays fused."""
    found: dict[str, StoredTensor] = {}
    respelled = {_respell(name): tensor for name, tensor in tensors.items()}
    for name, tensor in respelled.items():
        for own_name, own in _unstack(name, tensor, respelled):
            if own_name in found:
                raise UnsupportedModel(f"The checkpoint has both {found[own_name].name} and {own.name}.")
            found[own_name] = own
    return found


def halves(tensors: Mapping[str, StoredTensor]) -> dict[str, Half]:
    """Returns where the gate and the up projection lie, by their names, for each expert that has them fused."""
    found: dict[str, Half] = {}
    for name, tensor in tensors.items():
        if (fused := FUSED.fullmatch(name)) and tensor.shape and tensor.shape[0] % 2 == 0:
            expert, middle = fused[1], tensor.shape[0] // 2
            takes_turns = f"{expert}.gate_up_proj.bias" in tensors
            gate, up = (slice(0, None, 2), slice(1, None, 2)) if takes_turns else (slice(middle), slice(middle, None))
            both = {f"{expert}.gate_proj.{fused[2]}": Half(name, gate), f"{expert}.up_proj.{fused[2]}": Half(name, up)}
            found |= {} if both.keys() & tensors.keys() else both
    return found


def first_expert_spellings(module: str) -> list[str]:
    """Returns a module's name, and for a layer's first expert also the name that it has in Mixtral's checkpoints."""
    block, found, projection = module.rpartition(".mlp.experts.0.")
    numbered = (old for old, new in MIXTRAL_PROJECTIONS.items() if found and new == projection)
    return [module, *(f"{block}.block_sparse_moe.experts.0.{old}" for old in numbered)]


def _respell(name: str) -> str:
    name = MIXTRAL_BLOCK.sub(".mlp.", name)
    return MIXTRAL_PROJECTION.sub(lambda found: found[1] + MIXTRAL_PROJECTIONS[found[2]], name)


def _unstack(
    name: str, tensor: StoredTensor, tensors: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    """Yields each expert's part of a stacked tensor, and any other tensor as it is."""
    if not (stacked := STACKED.fullmatch(name)):
        yield name, tensor._replace(is_expert=True) if EXPERT.search(name) else tensor
        return
    block, projection, suffix = stacked.groups()
    suffix, count = SUFFIXES.get(suffix, suffix), _count(block, tensors)
    if tensor.shape[:1] == (count,) and 0 < count <= min(MOST_EXPERTS, tensor.size):
        transposed = len(tensor.shape) == 3 and _is_transposed(block, tensors)
        parts = [tensor.part(index, transposed=transposed) for index in range(count)]
    elif suffix.endswith("_scale") and count <= MOST_EXPERTS:  # one for all experts, or for each output of all
        parts = [tensor] * count
    else:
        raise UnsupportedModel(f"{tensor.name} has the shape {tensor.shape}, which is no stack of experts.")
    for index, part in enumerate(parts):
        yield f"{block}.{index}.{projection}.{suffix}", part


def _shape(block: str, projection: str, tensors: Mapping[str, StoredTensor]) -> tuple[int, ...]:
    """Returns the shape of a projection's stacked values, and () if there are none."""
    names = (f"{block}.{projection}{suffix}" for suffix in ("", ".weight", "_blocks", "_packed", "_weight_packed"))
    return next((tensors[name].shape for name in names if name in tensors), ())


def _count(block: str, tensors: Mapping[str, StoredTensor]) -> int:
    return (*_shape(block, "gate_up_proj", tensors)[:1], *_shape(block, "down_proj", tensors)[:1], 0)[0]


def _is_transposed(block: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Tells whether stacks are [experts, inputs, outputs]. One of them may be square, but the two never both fit."""
    gate_up, down = _shape(block, "gate_up_proj", tensors), _shape(block, "down_proj", tensors)
    return len(gate_up) == len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])
