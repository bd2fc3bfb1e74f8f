"""The scales that a checkpoint was calibrated with for an FP8 KV cache, under each name that its tools give them."""

import math
import re
from collections.abc import Mapping

from engine.checkpoints.tensors import DTYPES, StoredTensor, read_tensor
from engine.types.errors import UnsupportedModel

# The layer, and whether it scales keys, values or both. Older compressed-tensors scale a projection's output.
KV_SCALE = re.compile(r".*\.(\d{1,9})\.(?:\w+\.)*(k|v|kv)_(?:scale|proj\.output_scale)")
NOT_THE_DECODER = re.compile(r"vision|visual|audio|\bmtp\b")
SMALLEST, LARGEST = 1e-30, 1e30  # so that a scale and its inverse can be multiplied in float32


def read_kv_scales(tensors: Mapping[str, StoredTensor]) -> dict[int, tuple[float, float]]:
    """Returns the scales of the keys and of the values, by layer. Raises `UnsupportedModel` for one that is no scale.

    One that is missing beside the other is the same as that. Of a scale for each head, the largest is taken.
    """
    found: dict[int, dict[str, float]] = {}
    for name in sorted(tensors, key=lambda name: not name.endswith("output_scale")):  # the plainer name wins
        if (match := KV_SCALE.fullmatch(name)) and not NOT_THE_DECODER.search(name):
            found.setdefault(int(match[1]), {})[match[2]] = _scale(tensors[name])
    return {
        layer: (own.get("k", either := own.get("kv") or max(own.values())), own.get("v", either))
        for layer, own in sorted(found.items())
    }


def _scale(stored: StoredTensor) -> float:
    if stored.dtype not in DTYPES or not math.prod(stored.shape):
        raise UnsupportedModel(f"{stored.name} is {stored.dtype} of the shape {stored.shape}, which is no scale.")
    if not SMALLEST <= (scale := float(read_tensor(stored).float().max())) <= LARGEST:
        raise UnsupportedModel(f"{stored.name} is {scale:g}, which can't scale an FP8 KV cache. Unset kv_cache_dtype.")
    return scale
