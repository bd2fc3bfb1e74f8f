"""A request's sampling settings, under vLLM's names. They are validated as a `SamplingParams` is made."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

from engine.types.checks import Validator
from engine.types.errors import InvalidRequest
from engine.types.structured import StructuredOutputsParams

MAX_CHOICES = 128
MAX_LOGPROBS = 2**20  # beside one token. A model allows `USUAL_LOGPROBS`, unless its `max_logprobs` is set
USUAL_LOGPROBS = 20
ALL_LOGPROBS = -1  # as a count: the whole vocabulary
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_ALLOWED_TOKEN_IDS = 2**19
MAX_LOGPROB_TOKEN_IDS = 256
MAX_BAD_WORDS = 2048
MAX_BAD_WORD_LENGTH = 256
MAX_BAD_WORDS_LENGTH = 2**15  # characters of them all
MAX_COUNT = 2**31 - 1
PRIORITIES = (-(2**31), 2**31 - 1)  # the earliest and the latest

# What a setting is when neither the request nor the checkpoint's generation_config gives it.
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}

_check = Validator(InvalidRequest)
_FLAGS = ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens")
_OPTIONAL_NUMBERS: dict[str, tuple] = {  # the settings that may be None, each with its check and its bounds
    "temperature": (_check.number, 0, 100),
    "top_p": (_check.number, 0, 1),
    "top_k": (_check.integer, -1, MAX_COUNT),
    "min_p": (_check.number, 0, 1),
    "seed": (_check.integer, -(2**63), 2**63 - 1),
    "repetition_penalty": (_check.number, 0.01, 100),
    "max_tokens": (_check.integer, 0, 2**63 - 1),
    "thinking_token_budget": (_check.integer, -1, 2**63 - 1),
    "logprobs": (_check.integer, ALL_LOGPROBS, MAX_LOGPROBS),
    "prompt_logprobs": (_check.integer, ALL_LOGPROBS, MAX_LOGPROBS),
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
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None  # the token that would complete one is forbidden
    thinking_token_budget: int | None = None  # then the thinking is closed. -1 is the same as None
    min_tokens: int = 0
    max_tokens: int | None = 16  # 0 only reads the prompt. None is the checkpoint's default, or the whole context
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # False drops any space that the tokenizer's decoder puts there
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one; -1 is all
    prompt_logprobs: int | None = None  # the same for each token of the prompt
    logprob_token_ids: Sequence[int] | None = None  # an answer's logprobs list these in place of the likeliest
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # vLLM's older name for `structured_outputs`

    def __post_init__(self) -> None:
        for name, (check, low, high) in _OPTIONAL_NUMBERS.items():
            if (value := getattr(self, name)) is not None:
                check(name, value, low, high)
        self._check_sampling()
        self._check_ending()
        self._check_filters()
        _check_ids("logprob_token_ids", self.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS)
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.structured_outputs and self.guided_decoding:
            _check.refuse("guided_decoding", self.guided_decoding, "unset beside structured_outputs, its newer name")
        self.structured_outputs, self.guided_decoding = self.structured_outputs or self.guided_decoding, None
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            _check.refuse("structured_outputs", self.structured_outputs, "a StructuredOutputsParams")
        for name in _FLAGS:
            _check.boolean(name, getattr(self, name))

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def top_logprobs(self) -> int | None:
        """The most logprobs that are listed beside each token of an answer. None if it is to have no logprobs."""
        return 1 + len(self.logprob_token_ids) if self.logprob_token_ids else self.logprobs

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
        _check_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)

    def _check_filters(self) -> None:
        _check_ids("allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKEN_IDS)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            _check.refuse("allowed_token_ids", self.allowed_token_ids, "unset, or a list of at least one id")
        if (words := self.bad_words) is None:
            return
        if not isinstance(words, list | tuple) or len(words) > MAX_BAD_WORDS:
            _check.refuse("bad_words", words, f"a list of at most {MAX_BAD_WORDS} strings")
        for word in words:
            if not isinstance(word, str) or not 1 <= len(word) <= MAX_BAD_WORD_LENGTH:
                _check.refuse("bad_words", word, f"texts of 1 to {MAX_BAD_WORD_LENGTH} characters")
        if len(text := "".join(words)) > MAX_BAD_WORDS_LENGTH or text.encode(errors="replace").decode() != text:
            _check.refuse("bad_words", words, f"texts of at most {MAX_BAD_WORDS_LENGTH} whole characters in all")


def _check_ids(name: str, ids: Sequence[int] | None, most: int) -> None:
    """Checks a list of token ids, which may be as long as a vocabulary."""
    if ids is None:
        return
    if not isinstance(ids, list | tuple) or len(ids) > most:
        _check.refuse(name, ids, f"a list of at most {most} ids")
    for token in (min(ids), max(ids)) if set(map(type, ids)) == {int} else ids:
        _check.integer(name, token, 0, MAX_COUNT)
