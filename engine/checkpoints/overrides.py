"""Applies `hf_overrides` to a checkpoint's config."""

from collections.abc import Mapping
from typing import Any

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers' older and newer names for one object
MOVED_INTO_ROPE = ("rope_theta", "partial_rotary_factor")  # which the newer spelling keeps inside that object


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any], *, inner: bool = False) -> dict[str, Any]:
    """Returns the config with these changes.

    As in vLLM, an inner config such as `text_config` is merged at every depth, and any other value is replaced.
    """
    config, overrides = _in_one_rope_spelling(config, overrides)
    for name, value in overrides.items():
        is_merged = inner or (name.endswith("_config") and name != "quantization_config")
        if is_merged and isinstance(value, Mapping) and isinstance(config.get(name), Mapping):
            value = with_overrides(config[name], value, inner=True)
        config[name] = value
    return config


def _in_one_rope_spelling(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[dict, dict]:
    """Returns both with rope's settings where the config keeps them, so that an override can't be overlooked."""
    config, overrides = dict(config), dict(overrides)
    key = next((name for name in ROPE_KEYS if config.get(name)), None)
    if key is None or not isinstance(own := config[key], Mapping):
        return config, overrides
    if moved := {name: overrides.get(name, own[name]) for name in MOVED_INTO_ROPE if name in own}:
        config[key] = {**own, **moved}
    for given in [overrides.pop(name) for name in ROPE_KEYS if name in overrides]:
        overrides[key] = {**moved, **(given or {})} or None if isinstance(given, Mapping | None) else given
    return config, overrides
