"""Decides whether a checkpoint's vision tower is run, and words the notice about the towers that aren't."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.local import open_weights
from engine.models.model_config import ModelConfig
from engine.models.vision import open_vision
from engine.models.vision.families import VISION_FAMILIES
from engine.types.config import EngineConfig
from engine.types.errors import LoadError, UnsupportedModel

if TYPE_CHECKING:
    from engine.models.vision.model import Vision

TOWER_KEYS = {  # of config.json
    "vision": re.compile(r"(\w+_)?(vision|visual|vit|vq|image)(_\w+)?_config|(mm_)?vision_tower|visual|image_size"),
    "audio": re.compile(r"(\w+_)?(audio|speech)(_\w+)?_config|audio_processor"),
}
INPUTS = {"vision": "pictures or clips", "audio": "audio"}
ANY_TENSOR = re.compile(".*")


def open_towers(config: EngineConfig, checkpoint: Checkpoint, model: ModelConfig) -> "tuple[Vision | None, str]":
    """Returns a checkpoint's `Vision` if that is to be run, and the notice about its other towers, if it has any.

    Raises `UnsupportedModel` for a tower that we can't run, unless its family is served without one too.
    """
    found = [kind for kind, key in TOWER_KEYS.items() if _has_key(checkpoint.config, key)]
    others = [kind for kind in found if kind != "vision"]
    if (family := VISION_FAMILIES.get(model.family)) is None:
        return None, _notice(found)
    if model.spec is None:
        return None, _notice(["vision", *others], "Its config needs the Transformers backend, which runs no tower.")
    try:
        vision = open_vision(checkpoint, model.family, config.limit_mm_per_prompt)
        if vision and family.is_optional:
            if not vision.processor.limits:
                return None, _notice(others)
            _check_placeholders(vision, checkpoint, model)
            _check_tensors(vision, checkpoint, model, is_stored=config.load_format != "dummy")
    except UnsupportedModel as error:
        if not family.is_optional:
            raise
        return None, _notice(["vision", *others], str(error))
    return vision, _notice(others)


def lacks_optional_tower(vision: "Vision | None", checkpoint: Checkpoint, model: ModelConfig) -> bool:
    """Tells whether weights that have just been downloaded lack a tower which the model can do without."""
    try:
        if vision and VISION_FAMILIES[model.family].is_optional:
            _check_tensors(vision, checkpoint, model, is_stored=True)
    except UnsupportedModel:
        return True
    return False


def _has_key(config: Mapping[str, Any], key: re.Pattern[str]) -> bool:
    return any(key.fullmatch(name) and value is not None for name, value in config.items())


def _check_placeholders(vision: "Vision", checkpoint: Checkpoint, model: ModelConfig) -> None:
    """Raises `UnsupportedModel` unless the tokenizer has the family's placeholders, and the model has their rows."""
    if checkpoint.has_tokenizer:
        vision.processor.check_tokenizer(tokenizer := checkpoint.load_tokenizer())
        for token in vision.processor.slot_tokens:
            if (tokenizer.token_to_id(token) or 0) >= model.vocab_size + model.added_tokens:
                raise UnsupportedModel(f"The id of {token}, a placeholder for its media, is past its vocab_size.")


def _check_tensors(vision: "Vision", checkpoint: Checkpoint, model: ModelConfig, *, is_stored: bool) -> None:
    """Raises `UnsupportedModel` unless the tower builds, and its tensors are among any weights that are at hand."""
    assert model.spec is not None
    try:
        stored = open_weights(checkpoint, model.spec.family.names.other_prefixes) if is_stored else None
    except LoadError:  # loading them will say what is wrong
        stored = None
    shapes = vision.measure(model.width, stored.shapes if stored else {})[0]
    if stored:
        stored.expect(shapes, ANY_TENSOR)


def _notice(kinds: list[str], reason: str = "") -> str:
    if not kinds:
        return ""
    towers = f"{kinds[0]} tower isn't" if len(kinds) == 1 else f"{' and '.join(kinds)} towers aren't"
    inputs = " and no ".join(INPUTS[kind] for kind in kinds)
    return f"This checkpoint's {towers} run, so it takes no {inputs}. {reason}".rstrip()
