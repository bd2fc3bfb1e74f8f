"""`--lora-modules`, as vLLM spells it: NAME=PATH, or a JSON object for each adapter."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from django.core.exceptions import ValidationError
from django.core.management import CommandError

from engine.types import EngineConfig, InvalidConfig, LoadError, LoraAdapter
from inference_site.registry.adapter_changes import save_adapter
from inference_site.registry.adapters import Adapter
from inference_site.registry.model_settings import ENGINE_SETTINGS
from inference_site.registry.models import ServedModel, absolute_source

FLAG = "--lora-modules"
FORMS = 'NAME=PATH, or {"name": NAME, "path": PATH, "base_model_name": MODEL}'


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One adapter of a command line."""

    name: str
    path: str
    base_model_name: str | None = None  # once it has been read, the served name of one of the command line's models
    revision: str = ""
    is_3d_lora_weight: bool = False  # how vLLM finds experts' tensors, which are refused here by their names


def read_lora_modules(values: Sequence[str], sources: Mapping[str, str]) -> list[LoraModule]:
    """Reads the flag's values, given each model's source by its name. Raises `CommandError`."""
    modules = [_with_base(_read(value), sources) for value in values if value not in ("", "None")]
    names = [module.name for module in modules]
    if repeated := [name for name in names if names.count(name) > 1 or name in sources]:
        raise CommandError(f"{FLAG}: the name {repeated[0]} is given twice.")
    return modules


class CommandLineAdapters:
    """A command line's adapters on their way into the registry. One from the hub stays on the commit that it has."""

    def __init__(self, modules: Sequence[LoraModule]) -> None:
        self._adapters = {module: _row(module) for module in modules}

    def check(self, sources: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        """Downloads and checks each adapter on this machine. Raises `CommandError`."""
        given = {name: value for name, value in settings.items() if name in ENGINE_SETTINGS and value != ""}
        for module, adapter in self._adapters.items():
            try:
                adapter.accept(_open(adapter, EngineConfig(model=sources[str(module.base_model_name)], **given)))
            except (LoadError, InvalidConfig) as error:
                raise CommandError(f"{FLAG}: {module.name} can't be served. {error}") from error

    def remove_others(self) -> None:
        """Removes the adapters that the last command line named, and this one doesn't."""
        Adapter.objects.filter(from_serve=True).exclude(name__in=[module.name for module in self._adapters]).delete()

    def register(self) -> None:
        """Saves them, once their models have been. Raises `CommandError`."""
        for module, adapter in self._adapters.items():
            adapter.model, adapter.from_serve = ServedModel.objects.get(name=module.base_model_name), True
            try:
                save_adapter(adapter, adapter.found)
            except ValidationError as error:
                raise CommandError(f"{FLAG}: {error.messages[0]}") from error


def _read(value: str) -> LoraModule:
    try:
        if value.lstrip().startswith("{"):
            module = msgspec.json.decode(value, type=LoraModule)
        else:
            module = LoraModule(*value.partition("=")[::2])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise CommandError(f"{FLAG}: {error}. Each is {FORMS}.") from error
    if not (module.name and module.path):
        raise CommandError(f"{FLAG} takes every value after it, and each must be {FORMS}.")
    return module


def _with_base(module: LoraModule, sources: Mapping[str, str]) -> LoraModule:
    """Chooses an adapter's model. As in vLLM, the only one is the base whatever `base_model_name` says."""
    if not sources:
        raise CommandError(f"{FLAG} needs a model to apply to. Give the model first, or with --model.")
    asked = module.base_model_name
    fitting = [asked] if asked in sources else [name for name in sources if len(sources) == 1 or sources[name] == asked]
    if len(fitting) != 1:
        raise CommandError(f"{FLAG}: with several models, {module.name} needs the JSON form, with base_model_name.")
    return msgspec.structs.replace(module, base_model_name=fitting[0])


def _row(module: LoraModule) -> Adapter:
    adapter = Adapter.objects.filter(name=module.name).first() or Adapter(name=module.name)
    if (adapter.source, adapter.revision) != (wanted := (absolute_source(module.path), module.revision)):
        (adapter.source, adapter.revision), adapter.found = wanted, None
    return adapter


def _open(adapter: Adapter, config: EngineConfig) -> LoraAdapter:
    from engine.preflight import LoraBase  # slow to import

    return LoraBase(config).open(*msgspec.structs.astuple(adapter.located))
