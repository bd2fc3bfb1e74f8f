"""The inference engine, a library that knows nothing of Django, Celery or Redis.

`LLM` and the engines are exported lazily, so that a process which only validates or relays requests never loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig, InvalidRequest, LoadError, RankLost, UnsupportedModel
from engine.types.lora import LoRARequest
from engine.types.params import SamplingParams
from engine.types.pooling import PoolingParams
from engine.types.structured import StructuredOutputsParams

if TYPE_CHECKING:
    from engine.core import Engine
    from engine.llm import LLM
    from engine.opening import open_engine, preload
    from engine.pooling_core import PoolingEngine

__all__ = [
    "LLM",
    "Engine",
    "EngineConfig",
    "GuidedDecodingParams",
    "InvalidConfig",
    "InvalidRequest",
    "LoRARequest",
    "LoadError",
    "PoolingEngine",
    "PoolingParams",
    "RankLost",
    "SamplingParams",
    "StructuredOutputsParams",
    "UnsupportedModel",
    "open_engine",
    "preload",
]

GuidedDecodingParams = StructuredOutputsParams

_LAZY = {
    "LLM": "engine.llm",
    "Engine": "engine.core",
    "PoolingEngine": "engine.pooling_core",
    "open_engine": "engine.opening",
    "preload": "engine.opening",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
