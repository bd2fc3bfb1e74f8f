"""What an operator chooses about how a model runs, and the last choice that worked.

Engine settings are declared on `EngineConfig`, and stored together in one JSON column, so a new one needs no migration.
"""

import hashlib
import json
from datetime import datetime
from typing import Any, Self

from django.core.exceptions import ValidationError
from django.db import models
from msgspec import Struct

from engine.types import NEUTRAL, SETTINGS, EngineConfig, InvalidRequest, InvalidValue, SamplingParams, Validator
from engine.validation import check_template
from inference_site.fields import JSONText

ENGINE_SETTINGS = tuple(setting.name for setting in SETTINGS if setting.section is not None)
VERBATIM_SETTINGS = tuple(setting.name for setting in SETTINGS if setting.read_file)  # whose outer whitespace counts
SAMPLING_SETTINGS = tuple(NEUTRAL)


class WorkingSettings(Struct, frozen=True):
    """What a model had when a replica last became ready. A change that can't be loaded is reverted to this."""

    settings: dict[str, Any]
    commit: str  # on the hub; empty for a folder
    serve_flags: list[str]


class RevertedChange(Struct, frozen=True):
    """A change that was taken back, since the model couldn't be loaded with it."""

    tried: dict[str, Any]  # the settings that it changed; none for an update to the newest commit
    error: str
    at: datetime


def _sampling_default(help_text: str) -> "models.FloatField[float | None, float | None]":
    return models.FloatField(null=True, blank=True, help_text=help_text)


class ModelSettings(models.Model):
    """The part of `ServedModel` that says what a replica must load."""

    source = models.CharField(
        "hub id or folder",
        max_length=1024,
        help_text="A Hugging Face id, as in Qwen/Qwen3-0.6B or Qwen/Qwen3-4B-GGUF:Q4_K_M, "
        "or a folder or a GGUF file on the nodes.",
    )
    engine_settings = JSONText(dict[str, Any], default=dict)  # by name. One that is missing has its default
    temperature = _sampling_default("From 0, which always takes the likeliest token, to 2.")
    top_p = _sampling_default("Sample only from the likeliest tokens that add up to this share, from 0 to 1.")
    top_k = models.IntegerField(null=True, blank=True, help_text="Sample only from this many tokens. 0 keeps all.")
    min_p = _sampling_default("Drop tokens less likely than this share of the likeliest, from 0 to 1.")
    repetition_penalty = _sampling_default("Above 1 discourages tokens that have already appeared.")
    restarts = models.IntegerField(default=0, editable=False)  # how many were asked for
    serve_flags = JSONText(list[str])  # the settings that `serve` was given for it; None unless `serve` names it
    working = JSONText(WorkingSettings)
    wants_newest = models.BooleanField(default=False, editable=False)  # from an update until a replica is ready
    reverted = JSONText(RevertedChange)  # until the next change

    # Every engine setting is an attribute (see setting_fields.py). These are those that typed code reads by name.
    revision: str
    max_model_len: int | None
    chat_template: str

    class Meta:
        abstract = True

    def clean(self) -> None:
        """Has the engine's own checks judge the settings, and reports a refusal beside its field."""
        self.chat_template = self.chat_template.replace("\r\n", "\n")
        try:
            self.engine_config()
            if self.chat_template:
                check_template(self.chat_template)
            Validator(InvalidRequest).number("temperature", self.temperature or 0, 0, 2)
            SamplingParams(**self.sampling_defaults())
        except InvalidValue as error:
            field = error.param if error.param in self.settings else "source"
            raise ValidationError({field: error.message}) from error

    def row(self) -> models.QuerySet[Self]:
        """Returns a queryset of its own row, which is empty once it has been deleted."""
        return type(self)._default_manager.filter(pk=self.pk)

    def assign(self, values: dict[str, Any]) -> None:
        """Sets these fields by name, without saving."""
        for name, value in values.items():
            setattr(self, name, value)

    @property
    def settings(self) -> dict[str, Any]:
        """The source, the engine settings and the sampling defaults, by name."""
        return {name: getattr(self, name) for name in ("source", *ENGINE_SETTINGS, *SAMPLING_SETTINGS)}

    @property
    def untested_changes(self) -> list[str]:
        """The names of the engine's settings that differ from those that last worked. Empty if it has never worked."""
        changes = self.changes_from(self.working.settings) if self.working else []
        return [name for name in changes if name not in SAMPLING_SETTINGS]

    @property
    def version(self) -> str:
        """A digest that changes whenever its replicas must be loaded again, except for an update to a newer commit."""
        loaded = json.dumps([self.source, self.engine_settings, self.restarts], sort_keys=True)
        return hashlib.sha256(loaded.encode()).hexdigest()[:32]

    @property
    def sizing_key(self) -> str:
        """What a node's estimate of its memory is good for."""
        return self.version + "+newest" * self.wants_newest

    @property
    def commit(self) -> str:
        """The hub's commit that the model stays on. Empty for a folder, and until a replica has loaded one."""
        if self.working is None or self.wants_newest or {"source", "revision"} & set(self.untested_changes):
            return ""
        return self.working.commit

    @property
    def is_untested(self) -> bool:
        """Whether it has worked, and has a change or an update that no replica has loaded yet."""
        return self.working is not None and (self.wants_newest or bool(self.untested_changes))

    def changes_from(self, earlier: dict[str, Any]) -> list[str]:
        """Returns the names of the settings that differ from those. One that didn't exist then had its default."""
        earlier = type(self)().settings | earlier
        return [name for name, value in self.settings.items() if earlier[name] != value]

    def engine_config(self) -> EngineConfig:
        """Returns what a new replica's engine is to be given, with the revision pinned to `commit` if there is one."""
        settings = {name: value for name in ENGINE_SETTINGS if (value := getattr(self, name)) != ""}
        if self.commit:
            settings["revision"] = self.commit
        return EngineConfig(model=self.source, **settings)

    def sampling_defaults(self) -> dict[str, Any]:
        """Returns the sampling settings that the operator has set, for requests that leave them out."""
        return {name: value for name in SAMPLING_SETTINGS if (value := getattr(self, name)) is not None}
