"""A request's sampling settings, under vLLM's names. They are validated as a `SamplingParams` is made."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

from engine.types.checks import Validator
from engine.types.errors import InvalidRequest
from engine.types.structured import StructuredOutputsParams

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_COUNT = 2**31 - 1

# What a setting is when neither the request nor the checkpoint's generation_config gives it.
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}

_check = Validator(InvalidRequest)
_OPTIONAL_NUMBERS: dict[str, tuple] = {  # the settings that may be None, each with its check and its bounds
    "temperature": (_check.number, 0, 100),
    "top_p": (_check.number, 0, 1),
    "top_k": (_check.integer, -1, MAX_COUNT),
    "min_p": (_check.number, 0, 1),
    "seed": (_check.integer, -(2**63), 2**63 - 1),
    "repetition_penalty": (_check.number, 0.01, 100),
    "max_tokens": (_check.integer, 0, 2**63 - 1),
    "logprobs": (_check.integer, 0, MAX_LOGPROBS),
    "prompt_logprobs": (_check.integer, 0, MAX_LOGPROBS),
}


@dataclass(kw_only=True)
class SamplingParams:
    """How a request is sampled, and when it ends.

    The settings in `NEUTRAL` take the checkpoint's default when None, and a missing seed is drawn at random. Scripts
    written for vLLM assign to these fields, so the class is mutable; the engine checks and keeps a copy.
    """

    n: int = 1
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0  # these two count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None  # this one counts the prompt too
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    max_tokens: int | None = 16  # 0 only reads the prompt. None is the checkpoint's default, or the whole context
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None  # the same for each token of the prompt
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # vLLM's older name for `structured_outputs`

    def __post_init__(self) -> None:
        for name, (check, low, high) in _OPTIONAL_NUMBERS.items():
            if (value := getattr(self, name)) is not None:
                check(name, value, low, high)
        self._check_sampling()
        self._check_ending()
        if self.structured_outputs and self.guided_decoding:
            _check.refuse("guided_decoding", self.guided_decoding, "unset beside structured_outputs, its newer name")
        self.structured_outputs, self.guided_decoding = self.structured_outputs or self.guided_decoding, None
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            _check.refuse("structured_outputs", self.structured_outputs, "a StructuredOutputsParams")
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            _check.boolean(name, getattr(self, name))

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def for_prompt(self, seed: int | None, max_tokens: int | None) -> "SamplingParams":
        """Returns a shallow copy with the two settings in which a request's prompts differ. It isn't validated."""
        params = copy(self)
        params.seed, params.max_tokens = seed, max_tokens
        return params

    def _check_sampling(self) -> None:
        _check.integer("n", self.n, 1, MAX_CHOICES)
        _check.number("presence_penalty", self.presence_penalty, -2, 2)
        _check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping) or len(self.logit_bias) > MAX_LOGIT_BIASES:
                _check.refuse("logit_bias", self.logit_bias, f"a map of at most {MAX_LOGIT_BIASES} token ids")
            for token, bias in self.logit_bias.items():
                _check.integer("logit_bias", token, 0, MAX_COUNT)
                _check.number("logit_bias", bias, -100, 100)

    def _check_ending(self) -> None:
        _check.integer("min_tokens", self.min_tokens, 0, MAX_COUNT if self.max_tokens is None else self.max_tokens)
        if not isinstance(self.stop, str | list | tuple | None) or len(self.stop_strings) > MAX_STOPS:
            _check.refuse("stop", self.stop, f"a string or a list of at most {MAX_STOPS} strings")
        for stop in self.stop_strings:
            if not isinstance(stop, str) or not 1 <= len(stop) <= MAX_STOP_LENGTH:
                _check.refuse("stop", stop, f"text of 1 to {MAX_STOP_LENGTH} characters")
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, list | tuple) or len(self.stop_token_ids) > MAX_STOP_TOKEN_IDS:
                _check.refuse("stop_token_ids", self.stop_token_ids, f"a list of at most {MAX_STOP_TOKEN_IDS} ids")
            for token in self.stop_token_ids:
                _check.integer("stop_token_ids", token, 0, MAX_COUNT)
