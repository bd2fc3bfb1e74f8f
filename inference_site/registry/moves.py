"""Checks and saves the changes of aliases. An accepted request stays with its model, so none is dropped."""

from copy import copy
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from msgspec.structs import asdict

from inference_site.accounts.models import ApiKey
from inference_site.registry.aliases import POINTERS, Alias
from inference_site.registry.models import ServedModel
from inference_site.registry.names import Target, find_target, target_names


def edit_alias(alias: Alias, **changes: Any) -> None:
    """Sets and checks fields of an alias, without saving. Raises `ValidationError`.

    A candidate or a fallback that becomes the model is no longer either, and a share goes with its candidate.
    """
    for field in ("fallback", "candidate"):
        if changes.get(field, getattr(alias, field)) == getattr(alias, field) == changes.get("model"):
            changes[field] = ""
    if alias.candidate and changes.get("candidate") == "":
        changes["candidate_share"] = 0
    stored = copy(alias)
    for field, value in changes.items():
        setattr(alias, field, value)
    alias.clean_fields()
    _check(alias, stored)
    alias.validate_unique()


@transaction.atomic
def change_alias(alias: Alias, **changes: Any) -> None:
    """Edits an alias, new or stored, and saves it. A move is kept for `undo_move`. Raises `ValidationError`."""
    if alias.pk:
        alias.refresh_from_db(from_queryset=Alias.objects.select_for_update())
    name, before = alias.name, alias.routing
    edit_alias(alias, **changes)
    if alias.pk and alias.routing != before:
        alias.previous = before
    if alias.pk and alias.name != name:
        ApiKey.rename_allowed(name, alias.name)
    alias.save()


@transaction.atomic
def undo_move(alias: Alias) -> None:
    """Puts an alias back as it was before its last move, which is itself a move. Raises `ValidationError`."""
    alias.refresh_from_db(from_queryset=Alias.objects.select_for_update())
    if alias.previous is None:
        raise ValidationError({"model": f"{alias.name} has never been moved."})
    change_alias(alias, **asdict(alias.previous))


def aliases_of(model: ServedModel) -> list[Alias]:
    """Returns the aliases that lead to a model or its adapters. It can't be deleted while there are any."""
    names = {*model.names, *model.adapters.values_list("name", flat=True)}
    return [alias for alias in Alias.objects.all() if any(getattr(alias, field) in names for field in POINTERS)]


def _check(alias: Alias, stored: Alias) -> None:
    """Raises `ValidationError` unless an edited alias may be saved. It gets the first name of each of its models."""
    if not alias.name.isprintable():
        raise ValidationError({"name": "name must be printable text."})
    if alias.name != stored.name and (find_target(alias.name) or alias.name in target_names()):
        raise ValidationError({"name": f"{alias.name} is already a name of a model."})
    targets = {field: _read_pointer(alias, field, stored) for field in POINTERS}
    for field in ("fallback", "candidate"):
        if getattr(alias, field) and getattr(alias, field) == alias.model:
            raise ValidationError({field: f"{field} must be another model than {alias.model}, or empty."})
        if (task := _task(targets[field])) and _task(targets["model"]) not in (None, task):
            raise ValidationError({field: f"{field} has the task {task}, and the model has another."})
    if alias.candidate_share and not alias.candidate:
        raise ValidationError({"candidate": "candidate must be given, since it has a share."})
    if stored.model not in ("", alias.model) and not any(map(_can_answer, (targets["model"], targets["fallback"]))):
        message = f"{alias.model} is stopped or has failed to load, so every request would fail. Start it first."
        raise ValidationError({"model": message})


def _read_pointer(alias: Alias, field: str, stored: Alias) -> Target | None:
    """Returns the target that a field names, or None if it is empty or stopped. Refuses a new name that is unknown."""
    if target := find_target(name := getattr(alias, field)):
        setattr(alias, field, target.name)
    elif name and name != getattr(stored, field) and name not in target_names():
        is_alias = name.isprintable() and Alias.objects.filter(name=name).exists()
        cause = "is an alias, and an alias can't lead to another" if is_alias else "is no model's name"
        raise ValidationError({field: f"{name[:200]!r} {cause}."})
    return target


def _can_answer(target: Target | None) -> bool:
    return target is not None and not target.has_failed


def _task(target: Target | None) -> str | None:
    """Returns what a target's model does, if a replica has loaded it."""
    if target is None:
        return None
    loaded = target.model.replicas.filter(info__isnull=False).first()
    return info.task if (info := loaded.info if loaded else target.model.known_info()) else None
