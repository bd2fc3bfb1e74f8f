"""What a service needs to find and check a model before loading it. The hub's client makes it slow to import."""

from engine.checkpoints.hub import find_checkpoint
from engine.loader.preflight import preflight

__all__ = ["find_checkpoint", "preflight"]
