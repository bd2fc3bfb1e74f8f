"""Turns settings as vLLM's users write them, in flags or in keywords of `LLM`, into those of `EngineConfig`."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from engine.types.config import SETTINGS, read_template
from engine.types.errors import InvalidConfig
from engine.types.vllm_options import VLLM_OPTIONS

KINDS = {setting.name: setting.kind for setting in SETTINGS}
SPECULATION = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
SHORTHANDS = dict.fromkeys((*SPECULATION, "device_memory_utilization"), "=") | {
    "language_model_only": ""
}  # and what each takes
OTHER_READERS = ("hf", "fastsafetensors", "instanttensor", "runai_streamer")  # load formats, of the same files
QUANTIZATION_SPELLINGS = {  # vLLM also names a format by its kernels, or by the tool that wrote it
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq"), "gptq"),
    **dict.fromkeys(("fbgemm_fp8", "modelopt"), "fp8"),
    "gpt_oss_mxfp4": "mxfp4",
}
NO_VALUE = ("", "None")


def read_size(text: str) -> int:
    """Reads an integer that may have a suffix: 32k is 32,000 and 32K is 32,768. Raises `ValueError`."""
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?)([kmgt])|(\d{1,20})([KMGT])", text.strip())):
        return int(text)
    number, suffix = filter(None, match.groups())
    return int(Decimal(number) * (1000 if suffix.islower() else 1024) ** ("kmgt".index(suffix.lower()) + 1))


def read_settings(given: Mapping[str, Any], spell: Callable[[str], str] = str) -> tuple[dict[str, Any], list[str]]:
    """Returns the engine's settings, and a line for each option that has no effect. Raises `InvalidConfig`.

    `spell` gives a name as its user writes it. Values are left for `EngineConfig` to validate.
    """
    given = {name: value for name, value in given.items() if value is not None and not _is_blank(value)}
    notes = [note_on(name, value, given, spell) for name, value in given.items() if name not in (*KINDS, *SHORTHANDS)]
    settings = {name: _usual_value(name, value) for name, value in given.items() if name in KINDS}
    if settings.get("load_format") in OTHER_READERS:
        notes.append(f"{spell('load_format')} is ignored: safetensors are read in one way.")
        del settings["load_format"]
    if settings.get("trust_remote_code"):
        notes.append(f"{spell('trust_remote_code')} is ignored: a checkpoint's code is never run.")
    if "device_memory_utilization" in given:
        settings["gpu_memory_utilization"] = given["device_memory_utilization"]
    if given.get("language_model_only"):
        settings["limit_mm_per_prompt"] = {"image": 0, "video": 0}
    speculation = {key: given[name] for name, key in SPECULATION.items() if name in given}
    if speculation and isinstance(whole := settings.get("speculative_config", {}), Mapping):
        settings["speculative_config"] = {**whole, **speculation}
    return {name: value for name, value in settings.items() if value is not None}, notes


def note_on(name: str, value: Any, others: Mapping[str, Any], spell: Callable[[str], str] = str) -> str:
    """Returns the line which says that one of vLLM's options has no effect. Raises `InvalidConfig` if it would."""
    if (option := VLLM_OPTIONS.get(name)) is None:
        guess = did_you_mean(spell(name), [*map(spell, (*KINDS, *SHORTHANDS, *VLLM_OPTIONS))])
        raise InvalidConfig(f"There is no setting {spell(name)}.{guess}", name)
    if option.is_needless:
        return f"{spell(name)} is ignored: {option.reason}."
    if option.is_moot(others):
        return f"{spell(name)} is ignored: it tunes something that isn't turned on."
    if value and not _is_blank(value) and not option.is_neutral(value):
        raise InvalidConfig(f"{spell(name)} is not supported. {option.reason}", name)
    return f"{spell(name)} is ignored: with that value it changes nothing here."


def did_you_mean(name: str, known: Collection[str]) -> str:
    """Returns a question, with a space before it, that offers the nearest known name. Empty if none is near."""
    return "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, 1, 0.75))


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and value in NO_VALUE


def _usual_value(name: str, value: Any) -> Any:
    """Returns a setting's value in the one form that `EngineConfig` takes, or None for its default."""
    match name, value:
        case "max_model_len", -1 | "-1" | "auto":
            return None
        case "dtype", _:
            return str(value).removeprefix("torch.")
        case "quantization", str():
            return QUANTIZATION_SPELLINGS.get(value, value)
        case "chat_template", str() | os.PathLike():
            return read_template(value)
        case "limit_mm_per_prompt", Mapping():  # beside a count, vLLM takes sizes that only its profile run uses
            counts = {kind: one.get("count") if isinstance(one, Mapping) else one for kind, one in value.items()}
            return {kind: count for kind, count in counts.items() if count is not None}
        case _, os.PathLike():
            return os.fspath(value)
        case _, str() if KINDS[name] is int:
            try:
                return read_size(value)
            except ValueError:
                return value  # which `EngineConfig` refuses, with the setting's bounds
    return value
