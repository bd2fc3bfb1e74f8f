"""`serve`'s model flags, under vLLM's names. Those for engine settings are made from their declarations."""

import json
from argparse import SUPPRESS, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.core.management import CommandError, CommandParser

from engine.types import SETTINGS, EngineConfig, InvalidConfig, Setting
from engine.validation import SHORTHANDS, VLLM_OPTIONS, note_on, read_settings
from inference_site.registry.model_settings import ENGINE_SETTINGS
from inference_site.registry.models import ServedModel
from inference_site.registry.placements import PLACEMENT_SETTINGS
from workers.serve.flag_parser import json_or_text
from workers.serve.lora_flags import LoraModule, read_lora_modules

FLAG_NAMES = {
    "source": "model",
    "name": "served-model-name",
    "other_names": "served-model-name",
    "replica_count": "replicas",
}
ENGINE_FLAGS = {setting.name: setting for setting in SETTINGS if setting.has_flag}
VLLM = "vllm:"  # before the name under which argparse keeps one of `VLLM_OPTIONS`
TAKES: dict[str, dict[str, Any]] = {"": {"action": BooleanOptionalAction}, "=*": {"action": "extend", "nargs": "*"}}


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """What a command line says of its models."""

    sources: dict[str, str]  # by served name
    settings: dict[str, Any]  # fields of `ServedModel`, for each of them
    adapters: list[LoraModule]
    notes: list[str]  # a line for each flag that has no effect


def add_model_flags(parser: CommandParser) -> None:
    """Adds the models' flags, and then, unlisted, every flag of vLLM's that the parser doesn't have yet."""
    add = parser.add_argument_group(
        "models", "Settings apply to every model. 32k is 32,000, and 32K 32,768."
    ).add_argument
    add("model_tag", nargs="?", metavar="MODEL", help="A hub id, a folder, a GGUF file or REPO:QUANT.")
    add("--model", action="append", default=[], metavar="ID", help="The same. May be repeated, for several models.")
    names = "What clients call it: any number of names for one model, or one name for each of several."
    add("--served-model-name", action="extend", nargs="+", default=[], metavar="NAME", help=names)
    replicas = "On each node, spread over its GPUs (1)."
    add("--replicas", "--data-parallel-size", dest="replica_count", type=int, metavar="N", help=replicas)
    helps = {name: str(getattr(ServedModel, name).field.help_text) for name in PLACEMENT_SETTINGS}
    add("--on-demand", action=BooleanOptionalAction, help=helps["on_demand"])
    for name in ("idle_seconds", "min_replicas", "max_replicas"):
        add(flag(name), type=int, metavar="N", help=helps[name])
    add("--node-labels", action="extend", nargs="+", metavar="LABEL", help=helps["node_labels"])
    adapters = "LoRA adapters of the model, each with its served name and its hub id or folder."
    add("--lora-modules", action="extend", nargs="+", default=[], metavar="NAME=PATH", help=adapters)
    for name, setting in ENGINE_FLAGS.items():
        add(flag(name), help=setting.help.replace("%", "%%"), **_argument_options(setting))
    for name, takes in SHORTHANDS.items():
        add(flag(name), help=SUPPRESS, **TAKES.get(takes, {"type": json_or_text}))
    for name, option in VLLM_OPTIONS.items():
        if flag(name) not in parser._option_string_actions:
            add(flag(name), dest=VLLM + name, help=SUPPRESS, **TAKES.get(option.takes, {"type": json_or_text}))


def read_model_flags(options: Mapping[str, Any]) -> ModelFlags:
    """Reads parsed flags, and refuses a bad one by name."""
    given = {name: value for name, value in options.items() if value is not None}
    theirs = {name.removeprefix(VLLM): value for name, value in given.items() if name.startswith(VLLM)}
    try:
        notes = [note_on(name, value, given, _negated if value is False else flag) for name, value in theirs.items()]
        settings, more = read_settings(
            {name: given[name] for name in (*ENGINE_FLAGS, *SHORTHANDS) if name in given}, flag
        )
        EngineConfig(model="any", **settings)
    except InvalidConfig as error:
        raise CommandError(str(error) if error.param in theirs else f"{flag(error.param)}: {error}") from error
    settings = {name: _absolute(name, value) for name, value in settings.items() if name in ENGINE_SETTINGS}
    for name in (given.keys() & ENGINE_SETTINGS) - settings.keys():  # "auto" or "None" overrides the console too
        settings[name] = getattr(ServedModel(), name)
    settings |= {name: given[name] for name in ("replica_count", *PLACEMENT_SETTINGS) if name in given}
    sources, other_names = _name_models(given)
    if settings and not sources:
        raise CommandError(f"{flag(min(settings))} needs a model to apply to. Give the model first, or with --model.")
    if other_names:
        settings["other_names"] = other_names
    adapters = read_lora_modules(given["lora_modules"], sources)
    return ModelFlags(sources=sources, settings=settings, adapters=adapters, notes=notes + more)


def flag(field: str) -> str:
    """Returns the flag that sets this field of `ServedModel`."""
    return "--" + FLAG_NAMES.get(field, field).replace("_", "-")


def _negated(field: str) -> str:
    return flag(f"no_{field}")


def _name_models(given: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Returns each model's source by its name, and the further names of a model that is alone."""
    if "model_tag" in given and given["model"]:
        raise CommandError("A value follows no flag that takes it. For several models, give each with --model.")
    sources = given["model"] or ([given["model_tag"]] if "model_tag" in given else [])
    names = given["served_model_name"] or sources
    if names and not sources:
        raise CommandError("--served-model-name needs a model to apply to. Give the model first, or with --model.")
    if len(sources) == 1:
        first, *others = dict.fromkeys(names)
        return {first: sources[0]}, others
    if len(names) != len(sources) or len(set(names)) != len(names):
        raise CommandError("Each --model needs one name of its own. Give as many of --served-model-name, or none.")
    return dict(zip(names, sources, strict=True)), []


def _absolute(name: str, value: Any) -> Any:
    """Makes a setting that names a folder absolute, since workers may run from elsewhere."""
    may_be_folder = name in ("tokenizer", "generation_config") and value not in ("auto", "vllm")
    with suppress(OSError, RuntimeError):  # then it is no folder, and the engine will say so
        if name == "download_dir" or (may_be_folder and Path(value).expanduser().is_dir()):
            return str(Path(value).expanduser().absolute())
    return value


def _argument_options(setting: Setting) -> dict[str, Any]:
    """Tells argparse how to read a setting. Sizes, choices and bounds are left to the engine, with its messages."""
    if setting.kind is bool:
        return {"action": BooleanOptionalAction}
    if setting.kind in (int, float):
        return {"type": float if setting.kind is float else str, "metavar": "N"}
    if setting.kind is not str:
        return {"type": _json, "metavar": "JSON"}
    return {"metavar": "FILE_OR_TEXT" if setting.read_file else "|".join(setting.choices) or "TEXT"}


def _json(text: str) -> Any:
    """Parses JSON, and keeps the reason for a refusal, which argparse drops from a `ValueError`."""
    try:
        return text if text in ("", "None") else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"isn't JSON: {error}") from error
