"""Finds out whether a model generates or is pooled, from its checkpoint and the settings that override it."""

from typing import Literal

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.sentence_transformers import MODULES
from engine.models.encoders.families import ENCODERS
from engine.models.families import FAMILIES
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig
from engine.types.pooler_config import PoolerConfig

CLASSIFIER = "ForSequenceClassification"
OTHER_HEADS = ("ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
SPELLINGS = {"embedding": "embed", "score": "classify"}


def architecture(checkpoint: Checkpoint) -> str:
    """Returns the class that the config names, or "" if it names none."""
    named = checkpoint.config.get("architectures")
    return str(named[0]) if isinstance(named, list) and named else ""


def asked_task(config: EngineConfig) -> Literal["generate", "embed", "classify", "pooling"] | None:
    """Returns what the settings ask for. "pooling" leaves the kind to the checkpoint. Raises `InvalidConfig`."""
    pooler = PoolerConfig.read(config.pooler_config or {})
    given = {
        "runner": config.runner,
        "convert": config.convert,
        "task": config.task,
        "pooler_config": pooler.task,
    }
    asked = {
        name: SPELLINGS.get(value, value) for name, value in given.items() if value and value not in ("auto", "none")
    }
    tasks = set(asked.values())
    if "generate" not in tasks and len(tasks) > 1:
        tasks.discard("pooling")
    if len(tasks) > 1:
        named = " and ".join(f"{name} {given[name]}" for name in asked)
        raise InvalidConfig(f"{named} ask for different tasks.", next(iter(asked)))
    return next(iter(tasks), None)  # type: ignore[arg-type]


def is_pooled(config: EngineConfig, checkpoint: Checkpoint) -> bool:
    """Tells whether the model makes vectors or scores. Raises `InvalidConfig` for settings that don't suit it."""
    asked, family, named = asked_task(config), str(checkpoint.config.get("model_type")), architecture(checkpoint)
    is_encoder = family in ENCODERS and not checkpoint.config.get("is_decoder")
    if asked == "generate" and is_encoder:
        raise InvalidConfig(
            f"This {family} model is an encoder, and can't generate text. Unset runner and task.", "task"
        )
    is_headless = family in FAMILIES and named.endswith("Model")
    found = (
        is_encoder or is_headless or named.endswith((CLASSIFIER, *OTHER_HEADS)) or checkpoint.path(MODULES).is_file()
    )
    if pooled := found if asked is None else asked != "generate":
        if isinstance(checkpoint, GgufCheckpoint):
            raise InvalidConfig("A GGUF file can only generate text. Unset runner, convert and task.", "runner")
        return pooled
    for name in ("pooler_config", "truncate_inputs"):
        if getattr(config, name):
            raise InvalidConfig(f"{name} is for pooling, and this model generates text. Set runner to pooling.", name)
    return False
