"""The settings of speculative decoding, read from vLLM's `speculative_config`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.types.checks import Validator
from engine.types.errors import InvalidConfig

PARAM = "speculative_config"
MAX_DRAFT_TOKENS = 32
MAX_SEQUENCES = 1024
MAX_TEXT = 1024  # characters of a draft model's name, revision or quantization
NGRAM, DRAFT_MODEL = "ngram", "draft_model"
EXAMPLES = '{"method": "ngram"} or {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'

_check = Validator(InvalidConfig)


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """How draft tokens are proposed: by a draft model, or else by n-gram lookup."""

    tokens: int  # the most draft tokens for one sequence in one step
    most_sequences: int  # a larger batch gets no draft tokens
    shortest_match: int = 0
    longest_match: int = 0
    draft: Mapping[str, Any] = field(default_factory=dict)  # the draft model's own settings, by `EngineConfig`'s names

    @classmethod
    def read(cls, given: Any) -> "Speculation":
        """Parses vLLM's `speculative_config`, and refuses what it can't honour."""
        if not isinstance(given, Mapping):
            _check.refuse(PARAM, given, f"an object such as {EXAMPLES}")
        keys = _Keys(given)
        method, model = _method_and_model(keys)
        own: dict[str, Any]
        if method == NGRAM:
            shortest = keys.integer("prompt_lookup_min", 1 if given.get("prompt_lookup_max") == 1 else 2)
            longest = keys.integer("prompt_lookup_max", max(shortest, 5), low=shortest)
            own = {"shortest_match": shortest, "longest_match": longest}
        else:
            keys.integer("draft_tensor_parallel_size", 1, high=1)
            draft = {"model": model, "revision": keys.text("revision"), "quantization": keys.text("quantization")}
            own = {"draft": draft | {"max_model_len": keys.rest.pop("max_model_len", None)}}
        tokens = keys.integer("num_speculative_tokens", 5)
        most_sequences = keys.integer("disable_by_batch_size", MAX_SEQUENCES, high=MAX_SEQUENCES)
        if keys.rest:
            raise InvalidConfig(
                f"{PARAM}'s {min(map(str, keys.rest))} is not supported with the method {method}.", PARAM
            )
        return cls(tokens=tokens, most_sequences=most_sequences, **own)


class _Keys:
    """The keys of a `speculative_config` that haven't been read yet."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.rest = {name: value for name, value in given.items() if value is not None}

    def integer(self, name: str, default: int, low: int = 1, high: int = MAX_DRAFT_TOKENS) -> int:
        if type(value := self.rest.pop(name, default)) is not int or not low <= value <= high:
            expected = f"an integer from {low} to {high}" if low < high else low
            raise InvalidConfig(f"{PARAM}'s {name} must be {expected}, not {value!r}.", PARAM)
        return value

    def text(self, name: str) -> str | None:
        if (value := self.rest.pop(name, None)) is None:
            return None
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, str) or not value.isprintable() or not 0 < len(value) <= MAX_TEXT:
            raise InvalidConfig(f"{PARAM}'s {name} must be 1 to {MAX_TEXT} printable characters.", PARAM)
        return value


def _method_and_model(keys: _Keys) -> tuple[str, str | None]:
    """Returns the method, and any draft model. As in vLLM, either key may say "ngram" or "[ngram]"."""
    method, model = (NGRAM if name == f"[{NGRAM}]" else name for name in (keys.text("method"), keys.text("model")))
    if method not in (None, NGRAM, DRAFT_MODEL):
        raise InvalidConfig(f"{PARAM}'s method {method} is not supported. Use {NGRAM} or {DRAFT_MODEL}.", PARAM)
    if {method, model} - {None} == {NGRAM}:
        return NGRAM, None
    if method == NGRAM or model in (None, NGRAM):
        raise InvalidConfig(f"{PARAM} must name either the method ngram or a draft model, as in {EXAMPLES}.", PARAM)
    return DRAFT_MODEL, model
