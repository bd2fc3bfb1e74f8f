"""Opens the engine that a model's task calls for."""

from dataclasses import replace

from engine.checkpoints.hub import Progress, configured_checkpoint
from engine.core import Engine
from engine.loader.pooling_model import PoolingModel
from engine.pooling.task import is_pooled
from engine.pooling_core import PoolingEngine
from engine.types.config import EngineConfig


def open_engine(config: EngineConfig, on_progress: Progress | None = None) -> Engine | PoolingEngine:
    """Checks, downloads and loads a model. Raises `LoadError` or `InvalidConfig`."""
    checkpoint = configured_checkpoint(config)
    if is_pooled(config, checkpoint):
        return PoolingEngine(PoolingModel.of(config, checkpoint), on_progress)
    return Engine(replace(config, revision=checkpoint.revision), on_progress)  # which needn't ask the hub again


def preload(device: str) -> None:
    """Imports what every engine on this kind of device needs, and loads the CPU's kernels.

    It starts no thread and touches no GPU, so the process may then be forked.
    """
    import llguidance  # noqa: F401
    from huggingface_hub import HfApi, snapshot_download  # noqa: F401 (it imports them when they are first used)

    if device == "cpu":
        from engine.kernels.cpu import kernels, program  # noqa: F401

        program.compile_interpreter()
