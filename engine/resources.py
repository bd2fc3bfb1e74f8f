"""What a service needs to place a model on a machine: devices, memory estimates, and the identity of its files."""

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.fingerprint import Stamp, fingerprint, stamps
from engine.host import driver, machine
from engine.loader import stages
from engine.loader.shares import first_share, full_share
from engine.loader.sizing import GIB, DeviceMemory, MemoryEstimate, estimate
from engine.models.model_config import read_model_config
from engine.models.vision import open_vision

__all__ = [
    "GIB",
    "Checkpoint",
    "DeviceMemory",
    "MemoryEstimate",
    "Stamp",
    "driver",
    "estimate",
    "fingerprint",
    "first_share",
    "full_share",
    "machine",
    "open_vision",
    "read_model_config",
    "stages",
    "stamps",
]
