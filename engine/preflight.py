"""What a service needs to find, check and size a model before loading it. The hub's client makes it slow to import."""

from engine.loader.estimate import ResolvedModel
from engine.loader.preflight import preflight
from engine.loader.sizing import MemoryEstimate

__all__ = ["MemoryEstimate", "ResolvedModel", "preflight"]
