"""What an operator chooses about how a model runs, and the last choice that worked.

The engine's own checks judge the values.
"""

from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from msgspec import Struct

from engine.types import (
    DEVICES,
    DTYPES,
    KERNELS,
    KV_CACHE_DTYPES,
    LOAD_FORMATS,
    NEUTRAL,
    QUANTIZATIONS,
    EngineConfig,
    InvalidConfig,
    InvalidRequest,
    SamplingParams,
    Validator,
)
from engine.validation import try_template
from inference_site.fields import JSONText

ENGINE_SETTINGS = (
    "revision",
    "dtype",
    "quantization",
    "device",
    "kernels",
    "load_format",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "kv_cache_dtype",
    "gpu_memory_utilization",
    "enable_prefix_caching",
    "enforce_eager",
    "speculative_config",
    "limit_mm_per_prompt",
    "chat_template",
)
SAMPLING_SETTINGS = tuple(NEUTRAL)


class Working(Struct, frozen=True):
    """What a model had when a replica last became ready."""

    settings: dict[str, Any]
    commit: str  # on the hub; empty for a folder
    serve_flags: list[str]


class Reverted(Struct, frozen=True):
    """A change that was taken back, since the model couldn't be loaded with it."""

    tried: dict[str, Any]  # the settings that it changed; none for an update to the newest commit
    error: str
    at: datetime


def _default(help_text: str) -> "models.FloatField[float | None, float | None]":
    return models.FloatField(null=True, blank=True, help_text=help_text)


def _choice(options: Any, help_text: str, name: str | None = None) -> "models.CharField[str, str]":
    return models.CharField(name, max_length=16, default="auto", choices=[(o, o) for o in options], help_text=help_text)


def _size(name: str, help_text: str) -> "models.BigIntegerField[int | None, int | None]":
    return models.BigIntegerField(name, null=True, blank=True, help_text=help_text)


class ModelSettings(models.Model):
    source = models.CharField(
        "hub id or folder",
        max_length=1024,
        help_text="A Hugging Face id, as in Qwen/Qwen3-0.6B, or a folder on the nodes.",
    )
    revision = models.CharField(
        max_length=255, blank=True, help_text="A branch, tag or commit on the hub. Empty is main."
    )
    dtype = _choice(DTYPES, "How weights are kept. “auto” is as the checkpoint has them.")
    quantization = models.CharField(
        max_length=16,
        blank=True,
        choices=[(name, name) for name in QUANTIZATIONS],
        help_text="“int8” takes less memory and gives faster tokens, with slightly different logprobs.",
    )
    device = _choice(DEVICES, "“auto” is a GPU when the node has one.")
    kernels = _choice(KERNELS, "“reference” is plain torch: slow, for ruling our kernels out.")
    load_format = _choice(LOAD_FORMATS, "“dummy” gives random weights, for measuring speed without a download.")
    max_model_len = _size(
        "context length", "Tokens of prompt and answer together. Empty is the model's own, or the longest that fits."
    )
    max_num_seqs = _size(
        "sequences at once", "More serves more callers, each more slowly. Empty is 64, or 256 on a GPU."
    )
    max_num_batched_tokens = _size(
        "tokens per step", "Fewer keeps streams smooth while prompts are read. Empty goes by the device."
    )
    kv_cache_memory_bytes = _size("KV cache bytes", "It must hold one whole context. Empty goes by the free memory.")
    kv_cache_dtype = _choice(
        KV_CACHE_DTYPES,
        "On a CPU, “float16” holds twice the tokens, with slightly different logprobs.",
        "KV cache dtype",
    )
    gpu_memory_utilization = models.FloatField(
        "GPU memory share", null=True, blank=True, help_text="Of one card, up to 1. Empty goes by the model's size."
    )
    enable_prefix_caching = models.BooleanField(
        "prefix caching", default=True, help_text="Reuse the computed start of a key's earlier prompts."
    )
    enforce_eager = models.BooleanField(default=False, help_text="Never use CUDA graphs.")
    speculative_config = models.JSONField(
        "speculation",
        null=True,
        blank=True,
        help_text='Faster when answers quote their prompts. As in {"method": "ngram", "num_speculative_tokens": 5}.',
    )
    limit_mm_per_prompt = models.JSONField(
        "media per prompt", null=True, blank=True, help_text='As in {"image": 1, "video": 0}. Empty is its own.'
    )
    chat_template = models.TextField(blank=True, help_text="Jinja, in place of the checkpoint's own.")
    temperature = _default("From 0, which always takes the likeliest token, to 2.")
    top_p = _default("Sample only from the likeliest tokens that add up to this share, from 0 to 1.")
    top_k = models.IntegerField(null=True, blank=True, help_text="Sample only from this many tokens. 0 keeps all.")
    min_p = _default("Drop tokens less likely than this share of the likeliest, from 0 to 1.")
    repetition_penalty = _default("Above 1 discourages tokens that have already appeared.")
    working = JSONText(Working)
    wants_newest = models.BooleanField(default=False, editable=False)  # from an update until a replica is ready
    reverted = JSONText(Reverted)  # until the next change

    class Meta:
        abstract = True

    def clean(self) -> None:
        self.chat_template = self.chat_template.replace("\r\n", "\n")
        try:
            self.engine_config()
            if self.chat_template:
                try_template(self.chat_template)
            Validator(InvalidRequest).number("temperature", self.temperature or 0, 0, 2)
            SamplingParams(**self.sampling_defaults())
        except (InvalidConfig, InvalidRequest) as error:
            field = error.param if error.param in (*ENGINE_SETTINGS, *SAMPLING_SETTINGS) else "source"
            raise ValidationError({field: error.message}) from error

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("source", *ENGINE_SETTINGS, *SAMPLING_SETTINGS)}

    @property
    def commit(self) -> str:
        """The hub's commit that the model stays on. Empty for a folder, and until a replica has loaded one."""
        if self.working is None or self.wants_newest:
            return ""
        return "" if {"source", "revision"} & set(self.changes_from(self.working.settings)) else self.working.commit

    @property
    def is_on_trial(self) -> bool:
        """Whether it has worked, and has a change that no replica has loaded yet."""
        return self.working is not None and (self.wants_newest or bool(self.changes_from(self.working.settings)))

    def changes_from(self, earlier: dict[str, Any]) -> list[str]:
        """The names of the settings that differ from those."""
        return [name for name, value in self.settings.items() if earlier.get(name, value) != value]

    def engine_config(self) -> EngineConfig:
        settings = {name: value for name in ENGINE_SETTINGS if (value := getattr(self, name)) != ""}
        if self.commit:
            settings["revision"] = self.commit
        return EngineConfig(model=self.source, **settings)

    def sampling_defaults(self) -> dict[str, Any]:
        return {name: value for name in SAMPLING_SETTINGS if (value := getattr(self, name)) is not None}
