"""What a service needs to place a model on a machine: its task, its files' identity, and the devices' memory."""

from engine.checkpoints.fingerprint import LENGTH as FINGERPRINT_LENGTH
from engine.checkpoints.fingerprint import Stamp, fingerprint, stamps
from engine.checkpoints.local import check_weights
from engine.host import driver, machine
from engine.host.progress import ProgressBar
from engine.loader import stages
from engine.loader.memory.sizing import DeviceMemory
from engine.types import EngineConfig, Task

__all__ = [
    "FINGERPRINT_LENGTH",
    "DeviceMemory",
    "ProgressBar",
    "Stamp",
    "check_weights",
    "driver",
    "find_task",
    "fingerprint",
    "machine",
    "stages",
    "stamps",
]


def find_task(config: EngineConfig) -> Task:
    """Returns what a model is for, from its small files, which it may download. Raises as loading it would."""
    from engine.checkpoints.hub import configured_checkpoint  # slow to import, and few processes need these
    from engine.pooling.spec import read_pooling_spec
    from engine.pooling.task import is_pooled

    checkpoint = configured_checkpoint(config)
    return read_pooling_spec(config, checkpoint).task if is_pooled(config, checkpoint) else "generate"
