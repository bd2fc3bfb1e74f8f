"""Resolves the name that a client sends to the model that is to answer. No other module does.

A name is either a target's own, or an alias, which chooses among targets anew for each request.
"""

import random
from dataclasses import dataclass
from functools import cached_property

from django.db.models import QuerySet

from inference_site.db.compiled import compiled
from inference_site.registry.adapters import Adapter
from inference_site.registry.aliases import Alias
from inference_site.registry.models import ServedModel


@dataclass(frozen=True, kw_only=True)
class Target:
    """What can answer a request: an enabled model or an adapter of one, under the name that keys and usage know."""

    model: ServedModel
    name: str
    adapter: Adapter | None = None

    @cached_property
    def is_up(self) -> bool:
        return not (self.adapter and self.adapter.has_just_failed) and self.model.is_up()

    @cached_property
    def is_broken(self) -> bool:
        return self.model.is_broken()

    @property
    def has_failed(self) -> bool:
        """Whether its last load failed. Unlike a broken model, such an adapter is tried again by its next request."""
        return bool(self.adapter and self.adapter.problem) or self.is_broken

    @property
    def state(self) -> str:
        return (self.adapter or self.model).state


@dataclass(frozen=True, kw_only=True)
class ServedName:
    """A name that clients may send, with its targets as they were when it was looked up."""

    name: str  # what a key's `allowed_models` must list
    target: Target | None  # None if an alias's model is stopped
    alias: Alias | None = None
    fallback: Target | None = None
    candidate: Target | None = None

    def choose(self, *, may_try_candidate: bool = False) -> Target | None:
        """Returns the target for one request, or None if all are stopped. One that is up comes first."""
        share = self.alias.candidate_share if self.alias and may_try_candidate else 0
        if self.candidate and random.random() < share and self.candidate.is_up:
            return self.candidate
        if not (self.target and self.fallback):
            return self.target or self.fallback
        if self.target.is_up:
            return self.target
        return self.fallback if self.fallback.is_up or self.target.is_broken else self.target


def look_up(name: str) -> ServedName | None:
    """Returns what a name stands for, or None if clients can't use it."""
    if target := find_target(name):
        return ServedName(name=target.name, target=target)
    alias = _alias(name).first() if name.isprintable() else None
    return _follow(alias) if alias else None


def find_target(name: str) -> Target | None:
    """Returns the target that has this name itself, and not through an alias."""
    if not (name and name.isprintable()):
        return None
    if model := ServedModel.named(name):
        return Target(model=model, name=model.name)
    adapter = _adapter(name).first()
    model = _enabled_model(adapter.model_id).first() if adapter else None
    return Target(model=model, name=name, adapter=adapter) if model else None


def answering(alias: Alias) -> Target | None:
    """Returns the target that an alias gives a request now, leaving its candidate aside."""
    return _follow(alias).choose()


def target_names() -> list[str]:
    """Returns the name of every target, and those that stopped models would have, in alphabetical order."""
    return sorted(name for table in (ServedModel, Adapter) for name in table.objects.values_list("name", flat=True))


def allowable_names() -> list[str]:
    """Returns the names that a key can be restricted to: those of targets, and then the aliases."""
    return [*target_names(), *Alias.objects.values_list("name", flat=True)]


def served_names() -> dict[str, ServedName]:
    """Returns every name that clients can send. A model's other names share one value with its first."""
    names: dict[str, ServedName] = {}
    models = ServedModel.objects.filter(enabled=True).order_by("pk").in_bulk()
    for model in models.values():
        names |= dict.fromkeys(model.names, ServedName(name=model.name, target=Target(model=model, name=model.name)))
    for adapter in (one for one in Adapter.objects.all() if one.model_id in models):
        target = Target(model=models[adapter.model_id], name=adapter.name, adapter=adapter)
        names[adapter.name] = ServedName(name=adapter.name, target=target)
    return names | {alias.name: _follow(alias) for alias in Alias.objects.all()}


def _follow(alias: Alias) -> ServedName:
    target, fallback, candidate = map(find_target, (alias.model, alias.fallback, alias.candidate))
    return ServedName(name=alias.name, target=target, alias=alias, fallback=fallback, candidate=candidate)


@compiled
def _alias(name: str) -> QuerySet[Alias]:
    return Alias.objects.filter(name=name)


@compiled
def _adapter(name: str) -> QuerySet[Adapter]:
    return Adapter.objects.filter(name=name)


@compiled
def _enabled_model(pk: int) -> QuerySet[ServedModel]:
    return ServedModel.objects.filter(enabled=True, pk=pk)
