"""Checks the settings that replace parts of a checkpoint's own configs."""

import json
from collections.abc import Mapping
from typing import Any

from engine.types.checks import Validator
from engine.types.errors import InvalidConfig, InvalidRequest
from engine.types.params import NEUTRAL, SamplingParams

MAX_OBJECT_BYTES = 2**16
MAX_DEPTH = 16
PER_REQUEST = {"presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": True}  # each with its default
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")

_check = Validator(InvalidConfig)


def check_object(name: str, value: Any) -> None:
    """Raises `InvalidConfig` unless the value is an object that can be stored as JSON, within the limits."""
    expected = f"a JSON object of at most {MAX_OBJECT_BYTES >> 10} KiB and {MAX_DEPTH} levels"
    try:
        if isinstance(value, dict) and len(json.dumps(value, allow_nan=False)) <= MAX_OBJECT_BYTES:
            json.dumps(value, ensure_ascii=False, sort_keys=True).encode()
            if _depth(value) <= MAX_DEPTH:
                return
    except (TypeError, ValueError, RecursionError):
        pass
    _check.refuse(name, value, expected)


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list | tuple):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def check_template_kwargs(kwargs: Any) -> None:
    check_object(name := "default_chat_template_kwargs", kwargs)
    if taken := kwargs.keys() & RESERVED_VARIABLES:
        raise InvalidConfig(f"{name} can't set {min(taken)}.", name)


def check_generation_overrides(overrides: Any) -> None:
    check_object(name := "override_generation_config", overrides)
    for key, value in overrides.items():
        if key not in (*NEUTRAL, "max_new_tokens", "do_sample") and value != PER_REQUEST.get(key):
            advice = "Send it with each request." if key in PER_REQUEST else "Leave it out."
            raise InvalidConfig(f"{name}'s {key} is not supported. {advice}", name)
    try:
        read_generation_config(overrides)
    except InvalidRequest as error:
        raise InvalidConfig(f"{name}'s {error}", name) from error


def read_generation_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sampling settings of a generation config, as `SamplingParams` names them. Raises `InvalidRequest`."""
    settings = {name: given[name] for name in NEUTRAL if given.get(name) is not None}
    if given.get("do_sample") is False:
        settings["temperature"] = 0.0
    if most := given.get("max_new_tokens"):
        Validator(InvalidRequest).integer("max_new_tokens", most, 1, 2**63 - 1)
        settings["max_tokens"] = most
    SamplingParams(**settings)
    return settings
