"""An engine's settings, under vLLM's names. An `EngineConfig` that exists is valid."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.types.checks import Validator
from engine.types.errors import InvalidConfig

DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
DEVICES = ("auto", "cpu", "cuda")
KERNELS = ("auto", "reference")
KV_CACHE_DTYPES = ("auto", "float16")
LOAD_FORMATS = ("auto", "safetensors", "dummy")
QUANTIZATIONS = ("int8",)
MOST_GUESSES = 32
LIMITS = {
    "max_model_len": 2**24,
    "max_num_seqs": 1024,
    "max_num_batched_tokens": 2**17,
    "kv_cache_memory_bytes": 2**42,
    "memory_bytes": 2**50,
}


def is_jinja(text: Any) -> bool:
    return isinstance(text, str) and ("{{" in text or "{%" in text)


def read_template(given: str | os.PathLike[str]) -> str:
    """A chat template as people give it: the Jinja itself, or a file of it."""
    if is_jinja(given):
        return str(given)
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidConfig(f"chat_template is neither Jinja nor a UTF-8 file: {error}", "chat_template") from error


@dataclass(frozen=True)
class Speculation:
    tokens: int
    shortest_match: int
    longest_match: int
    most_sequences: int

    @classmethod
    def read(cls, given: Any) -> "Speculation":
        """From vLLM's `speculative_config`."""
        check, field = Validator(InvalidConfig), "speculative_config"
        if not isinstance(given, Mapping):
            check.refuse(field, given, 'an object such as {"method": "ngram", "num_speculative_tokens": 5}')
        rest = {name: value for name, value in given.items() if value is not None}
        if {str(rest.pop(name)).strip("[]") for name in ("method", "model") if name in rest} != {"ngram"}:
            check.refuse(field, given, 'an object with "method": "ngram", the only kind of speculation here')

        def take(name: str, default: int, low: int, high: int) -> int:
            if type(value := rest.pop(name, default)) is not int or not low <= value <= high:
                raise InvalidConfig(f"{field}'s {name} must be an integer from {low} to {high}, not {value!r}.", field)
            return value

        shortest = take("prompt_lookup_min", 1 if rest.get("prompt_lookup_max") == 1 else 2, 1, MOST_GUESSES)
        longest = take("prompt_lookup_max", max(shortest, 5), shortest, MOST_GUESSES)
        tokens = take("num_speculative_tokens", 5, 1, MOST_GUESSES)
        most_sequences = take("disable_by_batch_size", LIMITS["max_num_seqs"], 1, LIMITS["max_num_seqs"])
        if rest:
            raise InvalidConfig(f"{field}'s {min(map(str, rest))} is not supported.", field)
        return cls(tokens, shortest, longest, most_sequences)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None leaves a setting to the engine, which picks by model and device."""

    model: str  # a hub id or a folder
    revision: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    kernels: str = "auto"  # "reference" is plain torch, for ruling our kernels out
    load_format: str = "auto"  # "dummy" gives random weights from the config alone
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"  # "auto" is that of the activations, which is float32 on a CPU
    gpu_memory_utilization: float | None = None
    memory_bytes: int | None = None  # all that it may take of its device, which a node sets to what it has reserved
    enable_prefix_caching: bool = True
    enforce_eager: bool = False  # no CUDA graphs
    cudagraph_capture_sizes: Sequence[int] | None = None  # the batch sizes that decode steps are padded to
    async_scheduling: bool | None = None  # prepare a step while the one before it runs
    chat_template: str | None = None  # Jinja source, in place of the checkpoint's
    limit_mm_per_prompt: Mapping[str, int] | None = None  # text models take no media, so they meet any limit
    trust_remote_code: bool = False  # changes nothing: a checkpoint's code is never run
    tensor_parallel_size: int = 1
    quantization: str | None = None  # of the decoder's matrices, as they are loaded
    speculative_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check = Validator(InvalidConfig)
        if not isinstance(self.model, str) or not self.model:
            check.refuse("model", self.model, "a hub id or a folder")
        check.choice("dtype", self.dtype, DTYPES)
        check.choice("device", self.device, DEVICES)
        check.choice("kernels", self.kernels, KERNELS)
        check.choice("kv_cache_dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        check.choice("load_format", self.load_format, LOAD_FORMATS)
        for name, limit in LIMITS.items():
            if (value := getattr(self, name)) is not None:
                check.integer(name, value, 1, limit)
        for name in ("enable_prefix_caching", "enforce_eager"):
            check.boolean(name, getattr(self, name))
        if self.async_scheduling is not None:
            check.boolean("async_scheduling", self.async_scheduling)
        if self.chat_template is not None and not is_jinja(self.chat_template):
            check.refuse("chat_template", self.chat_template, "a Jinja template")
        if not isinstance(self.cudagraph_capture_sizes, Sequence | None):
            check.refuse("cudagraph_capture_sizes", self.cudagraph_capture_sizes, "a list of batch sizes")
        for size in self.cudagraph_capture_sizes or ():
            check.integer("cudagraph_capture_sizes", size, 1, LIMITS["max_num_seqs"])
        if self.gpu_memory_utilization is not None:
            check.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True)
        if self.limit_mm_per_prompt is not None:
            if not isinstance(self.limit_mm_per_prompt, Mapping):
                check.refuse("limit_mm_per_prompt", self.limit_mm_per_prompt, 'an object such as {"image": 1}')
            for modality, count in self.limit_mm_per_prompt.items():
                if modality not in ("image", "video", "audio"):  # vLLM scripts turn audio off, and no model takes it
                    check.refuse("limit_mm_per_prompt", modality, 'keyed by "image" and "video"')
                check.integer("limit_mm_per_prompt", count, 0, 1024)
        if self.tensor_parallel_size != 1:
            check.refuse("tensor_parallel_size", self.tensor_parallel_size, "1 (a model runs on one device)")
        if self.quantization is not None:
            check.choice("quantization", self.quantization, QUANTIZATIONS)
        if self.speculative_config is not None:
            Speculation.read(self.speculative_config)
            if self.async_scheduling:
                check.refuse("async_scheduling", True, "off with speculative_config, whose guesses need the last token")
