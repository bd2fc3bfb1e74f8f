"""Checks the settings that name a checkpoint's format against what it is, and says how it will be run."""

import logging

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.local import weight_format
from engine.checkpoints.quantized.config import read_quantization
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig

logger = logging.getLogger(__name__)


def check_format(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """Raises `UnsupportedModel` for a format that isn't read, and `InvalidConfig` if a setting names another one."""
    quantization, is_gguf = read_quantization(checkpoint), isinstance(checkpoint, GgufCheckpoint)
    names = ["gguf"] if is_gguf else quantization.names if quantization else []
    if config.quantization not in (None, config.rounding, *names):
        found, advice = weight_format(checkpoint), "Leave it unset: the checkpoint tells."
        if not names:
            found, advice = "not quantized", "To round it as it loads, set int8 or int4."
        message = f"quantization is {config.quantization}, and this checkpoint is {found}. {advice}"
        raise InvalidConfig(message, "quantization")
    if config.load_format == ("safetensors" if is_gguf else "gguf"):
        message = f"load_format is {config.load_format}, and this checkpoint is {weight_format(checkpoint)}."
        raise InvalidConfig(f"{message} Leave it at auto.", "load_format")


def log_departures(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """Logs where a quantized checkpoint won't run as it or the settings ask."""
    quantization = read_quantization(checkpoint)
    wider = quantization.kept_wider if quantization else ()
    if asked := " and ".join(one for one in wider if one != "KV cache" or not config.has_fp8_cache):
        kept = "weights and its KV cache" if config.has_fp8_cache else "weights"
        logger.warning("%s also asks for quantized %s. Only its %s are kept quantized.", config.model, asked, kept)
    if config.rounding and (quantization or isinstance(checkpoint, GgufCheckpoint)):
        message = "%s is %s, so %s rounds only the matrices that it stores as floats."
        logger.warning(message, config.model, weight_format(checkpoint), config.rounding)
