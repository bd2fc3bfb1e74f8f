"""Reads adapter_config.json. A setting that makes an adapter anything but plain LoRA is refused by name."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import regex

from engine.checkpoints.checkpoint import ADAPTER_CONFIG
from engine.types.checks import Validator
from engine.types.errors import InvalidValue, UnsupportedModel
from engine.types.lora import MAX_LORA_RANK

MAX_CONFIG_BYTES = 2**20
MAX_PATTERNS = 4096
MAX_REPEATS = 10_000  # the product of a pattern's counts, which compiling it multiplies out
MATCHING_SECONDS = 20  # for all of an adapter's patterns and modules

MERGE = "Merge the adapter into its base with peft, and serve the result as a model."
VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that replace the base's",
    "lora_bias": "trained biases",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on experts or other bare parameters",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
}
OF_TRAINING = ("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "megatron_config")
CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights
POOLED_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")

_check = Validator(InvalidValue)


class LoraConfig:
    """An adapter's checked config, which gives each module its rank and scale. Raises `UnsupportedModel`."""

    def __init__(self, folder: Path) -> None:
        given = _read(folder / ADAPTER_CONFIG)
        _refuse_variants(given)
        self.trained_on = str(given.get("base_model_name_or_path") or "")[:200].encode(errors="replace").decode()
        self._seconds_left: float = MATCHING_SECONDS
        self._is_rank_stabilized = bool(given.get("use_rslora"))
        try:
            self._ranks = _by_pattern(given, "rank_pattern", given.get("r", 8))
            self._alphas = _by_pattern(given, "alpha_pattern", given.get("lora_alpha", 8))
            for _, rank in self._ranks:
                _check.integer("r", rank, 1, MAX_LORA_RANK)
            for _, alpha in self._alphas:
                _check.number("lora_alpha", alpha, -1e9, 1e9)
        except InvalidValue as error:
            raise UnsupportedModel(f"{ADAPTER_CONFIG}: {error}") from error

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = self._look_up(self._ranks, module), self._look_up(self._alphas, module)
        return rank, alpha / (math.sqrt(rank) if self._is_rank_stabilized else rank)

    def _look_up(self, patterns: list[tuple[Any, Any]], module: str) -> Any:
        """Returns the value of the first pattern that matches. The last one always does."""
        began = time.monotonic()
        deadline = began + self._seconds_left
        try:
            return next(v for one, v in patterns if one.match(module, timeout=max(deadline - time.monotonic(), 0)))
        except TimeoutError:
            raise UnsupportedModel(
                f"{ADAPTER_CONFIG}: rank_pattern or alpha_pattern takes too long to match."
            ) from None
        finally:
            self._seconds_left -= time.monotonic() - began


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise UnsupportedModel(f"{ADAPTER_CONFIG} is over {MAX_CONFIG_BYTES} bytes.")
        given = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise UnsupportedModel(f"{ADAPTER_CONFIG} can't be read: {getattr(error, 'strerror', error)}.") from error
    if not isinstance(given, dict):
        raise UnsupportedModel(f"{ADAPTER_CONFIG} must hold a JSON object.")
    return given


def _refuse_variants(given: Mapping[str, Any]) -> None:
    if str(kind := given.get("peft_type") or "LORA").upper() != "LORA":
        raise UnsupportedModel(f"The adapter's peft_type is {str(kind)[:40]}, and only LORA is served.")
    if (task := given.get("task_type")) in POOLED_TASKS:
        raise UnsupportedModel(f"The adapter's task_type is {task}, and only CAUSAL_LM is served. {MERGE}")
    for key in (key for key, value in given.items() if value and key not in ("use_rslora", *OF_TRAINING)):
        # peft turns each new variant on with a key of one of these two forms.
        if key in VARIANTS or key.startswith("use_") or (key.endswith("_config") and key != "runtime_config"):
            meaning = VARIANTS.get(key, "a variant of LoRA")
            raise UnsupportedModel(f"The adapter sets {key[:60]} ({meaning}), which is not supported. {MERGE}")
    if (start := str(given.get("init_lora_weights"))).lower().startswith(CHANGING_THE_BASE):
        raise UnsupportedModel(
            f"The adapter's init_lora_weights is {start[:40]}, which changes the base's weights. "
            "Save it as plain LoRA, with peft's path_initial_model_for_weight_conversion, or merge it."
        )


def _by_pattern(given: Mapping[str, Any], key: str, default: Any) -> list[tuple[Any, Any]]:
    """Returns each pattern with its value, and then the default. A pattern matches a module's last names."""
    values = given.get(key) or {}
    if not isinstance(values, dict) or len(values) > MAX_PATTERNS:
        _check.refuse(key, values, f"an object with up to {MAX_PATTERNS} patterns")
    compiled = []
    for pattern, value in values.items():
        try:
            if math.prod(max(int(n), 1) for n in regex.findall(r"\{(\d+)", pattern)) > MAX_REPEATS:
                raise ValueError
            compiled.append((regex.compile(rf"(.*\.)?({pattern})$", cache_pattern=False), value))
        except (regex.error, ValueError, RecursionError):
            _check.refuse(key, pattern, "keyed by modules' names, or by simple regular expressions")
    return [*compiled, (regex.compile(""), default)]
