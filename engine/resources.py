"""What a service needs to place a model on a machine: its devices, their memory, and its files' identity."""

from engine.checkpoints.fingerprint import Stamp, fingerprint, stamps
from engine.checkpoints.weights import check_weights
from engine.host import driver, machine
from engine.host.progress import ProgressBar
from engine.loader import stages
from engine.loader.sizing import DeviceMemory

__all__ = [
    "DeviceMemory",
    "ProgressBar",
    "Stamp",
    "check_weights",
    "driver",
    "fingerprint",
    "machine",
    "stages",
    "stamps",
]
