"""A chat or completion body to what it asks for, with every check that needs no model.

Each field is honoured, refused by name, or listed as ignored. An explicit null means "not set".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from engine import InvalidRequest, SamplingParams
from engine.checks import Check
from engine.inputs.chat import check_messages
from engine.inputs.parts import MediaPart, media_parts
from engine.params import MAX_COUNT, MAX_LOGPROBS
from inference_site.api.unsupported import UNSUPPORTED, refuse_unless
from inference_site.media.limits import MAX_PARTS

MAX_TOTAL_CHOICES = 1024  # prompts times n
MAX_SALT_LENGTH = 256
AS_IN_THE_ENGINE = (
    "n",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_tokens",
    "ignore_eos",
    "stop",
    "stop_token_ids",
    "include_stop_str_in_output",
    "skip_special_tokens",
)
INTEGERS = ("n", "top_k", "seed", "min_tokens", "max_tokens", "max_completion_tokens", "logprobs", "top_logprobs")

_check = Check(InvalidRequest)


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    add_generation_prompt: bool
    chat_template_kwargs: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]


@dataclass(frozen=True)
class RawText:
    text: str
    add_special_tokens: bool


Source = Conversation | RawText | list[int]


@dataclass(frozen=True, kw_only=True)
class Order:
    model: str
    sources: list[Source]  # one for each prompt
    media: list[MediaPart]  # only a conversation has any
    params: SamplingParams
    cache_salt: str
    stream: bool
    include_usage: bool
    continuous_usage: bool
    store: bool
    background: bool
    ignored: list[str]

    @property
    def choices(self) -> int:
        return len(self.sources) * self.params.n


class Fields:
    """Hands out each field once, so that those left over are the ignored ones."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._left = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix

    def take(self, name: str, default: Any = None) -> Any:
        """A table with gaps in a column is exported with 4.0 for 4, which means the same as long as it is exact."""
        value = self._left.pop(name, default)
        whole = name in INTEGERS and isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if whole else value

    def flag(self, name: str, default: bool = False) -> bool:
        _check.boolean(self._prefix + name, value := self.take(name, default))
        return value

    def integer(self, name: str, low: int, high: int) -> int | None:
        if (value := self.take(name)) is not None:
            _check.integer(name, value, low, high)
        return value

    def mapping(self, name: str) -> dict[str, Any]:
        if not isinstance(value := self.take(name, {}), dict):
            _check.refuse(name, value, "an object")
        return value

    def left_over(self) -> list[str]:
        return [self._prefix + name for name in self._left]


def parse(body: Mapping[str, Any], *, chat: bool) -> Order:
    """Raises `InvalidRequest` with the name of the field as the client sent it."""
    fields = Fields(body)
    if not isinstance(model := fields.take("model"), str) or not model:
        _check.refuse("model", model, "the name of a served model")
    for name, neutral in UNSUPPORTED.items():
        refuse_unless(name, fields.take(name), neutral)
    sources = _conversation(fields) if chat else _prompts(fields)
    params = _params(fields, chat=chat)
    refuse_unless("best_of", fields.take("best_of"), (params.n,))
    if len(sources) * params.n > MAX_TOTAL_CHOICES:
        raise InvalidRequest(f"Prompts times n must be at most {MAX_TOTAL_CHOICES}. Split the request.", "n")
    if not isinstance(salt := fields.take("cache_salt", ""), str) or len(salt) > MAX_SALT_LENGTH:
        _check.refuse("cache_salt", salt, f"text of at most {MAX_SALT_LENGTH} characters")
    options = Fields(fields.mapping("stream_options"), "stream_options.")
    order = Order(
        model=model,
        sources=sources,
        media=_media(body["messages"]) if chat else [],
        params=params,
        cache_salt=salt,
        stream=fields.flag("stream"),
        include_usage=options.flag("include_usage"),
        continuous_usage=options.flag("continuous_usage_stats"),
        store=fields.flag("store", True),
        background=fields.flag("background"),
        ignored=fields.left_over() + options.left_over(),
    )
    if order.background and (order.stream or not order.store):
        message = "A background request is fetched later, so it can't be streamed and must be stored."
        raise InvalidRequest(message, "background")
    return order


def _conversation(fields: Fields) -> list[Source]:
    check_messages(messages := fields.take("messages"))
    refuse_unless("add_special_tokens", fields.take("add_special_tokens"), (False,))
    variables, options = fields.mapping("chat_template_kwargs"), fields.mapping("mm_processor_kwargs")
    return [Conversation(messages, fields.flag("add_generation_prompt", True), variables, options)]


def _media(messages: list[dict[str, Any]]) -> list[MediaPart]:
    parts = list(islice(media_parts(messages), MAX_PARTS + 1))
    if len(parts) > MAX_PARTS:
        field = parts[-1].field
        raise InvalidRequest(f"{field} is one too many: a request has at most {MAX_PARTS} pictures and clips.", field)
    return parts


def _prompts(fields: Fields) -> list[Source]:
    refuse_unless("mm_processor_kwargs", fields.take("mm_processor_kwargs"), ({},))
    given = fields.take("prompt")
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if len(prompts) > MAX_TOTAL_CHOICES:
        raise InvalidRequest(f"prompt must be a list of at most {MAX_TOTAL_CHOICES}. Split the request.", "prompt")
    add_special_tokens = fields.flag("add_special_tokens", True)
    for prompt in prompts:
        if not isinstance(prompt, str) and not _is_token_ids(prompt):
            _check.refuse("prompt", prompt, "text, a list of token ids, or a list of either")
    return [RawText(prompt, add_special_tokens) if isinstance(prompt, str) else prompt for prompt in prompts]


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int} and min(value) >= 0 and max(value) <= MAX_COUNT


def _params(fields: Fields, *, chat: bool) -> SamplingParams:
    given = {name: value for name in AS_IN_THE_ENGINE if (value := fields.take(name)) is not None}
    if (temperature := fields.take("temperature")) is not None:
        _check.number("temperature", temperature, 0, 2)
    older, newer = (fields.integer(name, 1, 2**63 - 1) for name in ("max_tokens", "max_completion_tokens"))
    return SamplingParams(
        **given,
        temperature=temperature,
        max_tokens=newer or older or (None if chat else SamplingParams.max_tokens),
        logit_bias=_logit_bias(fields),
        logprobs=_chat_logprobs(fields) if chat else _completion_logprobs(fields),
    )


def _logit_bias(fields: Fields) -> dict[int, float] | None:
    biases = fields.mapping("logit_bias")
    for token in biases:
        if not (token.isascii() and token.isdigit() and len(token) <= len(str(MAX_COUNT))):
            _check.refuse("logit_bias", token, "keyed by token ids")
    return {int(token): bias for token, bias in biases.items()} or None


def _chat_logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, MAX_LOGPROBS) or 0
    if fields.flag("logprobs"):
        return top
    if top:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    return None


def _completion_logprobs(fields: Fields) -> int | None:
    refuse_unless("top_logprobs", fields.take("top_logprobs"), (0,))
    count = fields.take("logprobs")
    return None if count is False else count
