"""`serve`'s model flags, under vLLM's names. Those for engine settings are made from their declarations."""

import json
from argparse import ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from django.core.management import CommandError, CommandParser

from engine.types import SETTINGS, EngineConfig, InvalidConfig, Setting
from inference_site.registry.model_settings import ENGINE_SETTINGS

FLAG_NAMES = {"source": "model", "name": "served-model-name", "replica_count": "replicas"}
ENGINE_FLAGS = {setting.name: setting for setting in SETTINGS if setting.has_flag}


def add_model_flags(parser: CommandParser) -> None:
    add = parser.add_argument_group("models", "Settings apply to every --model.").add_argument
    add("--model", action="append", default=[], metavar="ID", help="A hub id or a folder. May be repeated.")
    add("--served-model-name", action="extend", nargs="+", default=[], metavar="NAME", help="One for each --model.")
    add("--replicas", dest="replica_count", type=int, metavar="N", help="On each node, spread over its GPUs (1).")
    for name, setting in ENGINE_FLAGS.items():
        add(flag(name), help=setting.help.replace("%", "%%"), **_argument_options(setting))


def read_model_flags(options: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns each model's source by its served name, and the settings that were given. Refuses a bad flag by name."""
    sources = options["model"]
    names = options["served_model_name"] or sources
    if len(names) != len(sources) or len(set(names)) != len(names):
        raise CommandError("Each --model needs one name of its own. Give as many of --served-model-name, or none.")
    try:
        EngineConfig(model="any", **{name: options[name] for name in ENGINE_FLAGS if options[name] is not None})
    except InvalidConfig as error:
        raise CommandError(f"{flag(error.param)}: {error}") from error
    settings = {name: options[name] for name in (*ENGINE_SETTINGS, "replica_count") if options.get(name) is not None}
    if settings and not sources:
        raise CommandError(f"{flag(min(settings))} needs a --model to apply to.")
    return dict(zip(names, sources, strict=True)), settings


def flag(field: str) -> str:
    """Returns the flag that sets this field of `ServedModel`."""
    return "--" + FLAG_NAMES.get(field, field).replace("_", "-")


def _argument_options(setting: Setting) -> dict[str, Any]:
    """Tells argparse how to read a setting. Choices and bounds are left to `EngineConfig`, which has the messages."""
    if setting.kind is bool:
        return {"action": BooleanOptionalAction}
    if setting.kind in (int, float):
        return {"type": setting.kind, "metavar": "N"}
    if setting.kind is not str:
        return {"type": partial(_parse, json.loads, "isn't JSON: "), "metavar": "JSON"}
    if setting.read_file:
        return {"type": partial(_parse, setting.read_file, ""), "metavar": "FILE_OR_TEXT"}
    return {"metavar": "|".join(setting.choices) or None}


def _parse(parse: Callable[[str], Any], prefix: str, text: str) -> Any:
    """Parses a flag's text, and keeps the reason for a refusal, which argparse drops from a `ValueError`."""
    try:
        return parse(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{prefix}{error}") from error
