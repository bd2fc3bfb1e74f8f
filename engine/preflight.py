"""What a service needs to find, check and size a model before loading it. The hub's client makes it slow to import."""

from engine.loader.lora import LoraBase, LoraFinder
from engine.loader.memory.sizing import MemoryEstimate
from engine.loader.preflight import preflight, resolve_model

__all__ = ["LoraBase", "LoraFinder", "MemoryEstimate", "preflight", "resolve_model"]
