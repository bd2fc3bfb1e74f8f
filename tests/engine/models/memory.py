"""Measures the weights that an engine holds, to check its estimate by."""

from torch import Tensor

from engine import EngineConfig
from engine.preflight import preflight


def estimated_bytes(folder, **settings):
    return preflight(EngineConfig(model=str(folder), **settings)).weight_bytes


def held_bytes(llm):
    """Returns the bytes of every tensor that a decoder's parts lead to."""
    decoder, sizes, seen = llm.engine._model.runner._decoder, {}, set()

    def walk(one):
        if isinstance(one, Tensor):
            sizes[one.data_ptr()] = one.nbytes
        elif id(one) not in seen and one is not decoder.kernels:
            seen.add(id(one))
            inside = one if isinstance(one, list | tuple) else getattr(one, "__dict__", {}).values()
            for part in inside:
                walk(part)

    walk(decoder)
    return sum(sizes.values())
