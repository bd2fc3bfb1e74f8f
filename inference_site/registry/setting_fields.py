"""Makes each engine setting a field of `ServedModel` that has no column, and keeps its value in `engine_settings`.

So `ServedModel(dtype="float16").dtype`, `full_clean`, the admin and DRF's serializers all treat a setting like any
other field, while migrations don't see it. A query can't filter or update by one.
"""

from typing import Any

from django.db import models

from engine.types import SETTINGS, Setting

FIELD_TYPES = {bool: models.BooleanField, int: models.BigIntegerField, float: models.FloatField}


def add_setting_fields(model: type[models.Model]) -> None:
    """Adds a field to this Django model for each setting that the service stores."""
    for setting in SETTINGS:
        if setting.section is not None:
            field = _field(setting)
            field.contribute_to_class(model, setting.name, private_only=True)  # migrations skip private fields
            field.column, field.concrete = None, False  # and SQL leaves out those that aren't concrete
            setattr(model, setting.name, _accessor(setting.name, field.get_default()))


def _field(setting: Setting) -> models.Field:
    """Returns the Django field for a setting. By Django's custom, text that isn't set is "" and not None."""
    optional = setting.default is None
    options: dict[str, Any] = {"verbose_name": setting.label, "help_text": setting.help}
    options["blank"] = optional or setting.kind is int
    if not optional:
        options["default"] = setting.default
    if setting.kind is not str:
        return FIELD_TYPES.get(setting.kind, models.JSONField)(null=optional, **options)
    if setting.read_file:
        return models.TextField(**options)
    return models.CharField(max_length=1024, choices=[(name, name) for name in setting.choices] or None, **options)


def _accessor(name: str, default: Any) -> property:
    """Returns a property for one entry of `engine_settings`, which holds only what differs from the default."""

    def write(model: Any, value: Any) -> None:
        value = default if value is None and type(default) is int else value  # as an empty field of a form gives
        settings = model.engine_settings | {name: value}  # a new dict, since a copy of the model shares the old one
        if value == default:
            del settings[name]
        model.engine_settings = settings

    return property(lambda model: model.engine_settings.get(name, default), write)
