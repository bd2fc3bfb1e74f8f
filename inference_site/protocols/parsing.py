"""A chat or completion body to what it asks for, with every check that needs no model.

Each field is honoured, refused by name, or listed as ignored. An explicit null means "not set".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from engine.types import MAX_COUNT, MAX_LOGPROBS, InvalidRequest, SamplingParams, Validator
from engine.validation import MediaPart, media_parts
from inference_site.media.limits import MAX_PARTS
from inference_site.protocols.fields import Fields
from inference_site.protocols.sources import MAX_PROMPTS, Source, read_conversation, read_prompts
from inference_site.protocols.structure import read_structure
from inference_site.protocols.unsupported import UNSUPPORTED, refuse_unless

MAX_TOTAL_CHOICES = MAX_PROMPTS  # prompts times n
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

_check = Validator(InvalidRequest)


@dataclass(frozen=True, kw_only=True)
class Order:
    model: str
    sources: list[Source]  # one for each prompt
    media: list[MediaPart]  # only a conversation has any
    params: SamplingParams
    echo: bool
    echo_logprobs: int | None  # the engine is asked for the larger of these two
    prompt_logprobs: int | None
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


def parse(body: Mapping[str, Any], *, chat: bool) -> Order:
    """Raises `InvalidRequest` with the name of the field as the client sent it."""
    fields = Fields(body)
    if not isinstance(model := fields.take("model"), str) or not model:
        _check.refuse("model", model, "the name of a served model")
    for name, neutral in UNSUPPORTED.items():
        refuse_unless(name, fields.take(name), neutral)
    sources: list[Source] = [read_conversation(fields)] if chat else read_prompts(fields)
    params, echo = _params(fields, chat=chat), fields.flag("echo")
    prompt_logprobs = fields.integer("prompt_logprobs", 0, MAX_LOGPROBS)
    echo_logprobs = params.logprobs if echo and not chat else None
    params.prompt_logprobs = max((one for one in (prompt_logprobs, echo_logprobs) if one is not None), default=None)
    refuse_unless("best_of", fields.take("best_of"), (params.n,))
    if len(sources) * params.n > MAX_TOTAL_CHOICES:
        raise InvalidRequest(f"Prompts times n must be at most {MAX_TOTAL_CHOICES}. Split the request.", "n")
    if not isinstance(salt := fields.take("cache_salt", ""), str) or len(salt) > MAX_SALT_LENGTH:
        _check.refuse("cache_salt", salt, f"text of at most {MAX_SALT_LENGTH} characters")
    options = fields.inner("stream_options")
    order = Order(
        model=model,
        sources=sources,
        media=_media(body["messages"]) if chat else [],
        params=params,
        echo=echo,
        echo_logprobs=echo_logprobs,
        prompt_logprobs=prompt_logprobs,
        cache_salt=salt,
        stream=fields.flag("stream"),
        include_usage=options.flag("include_usage"),
        continuous_usage=options.flag("continuous_usage_stats"),
        store=fields.flag("store", True),
        background=fields.flag("background"),
        ignored=fields.left_over(),
    )
    if order.background and (order.stream or not order.store):
        message = "A background request is fetched later, so it can't be streamed and must be stored."
        raise InvalidRequest(message, "background")
    return order


def _media(messages: list[dict[str, Any]]) -> list[MediaPart]:
    parts = list(islice(media_parts(messages), MAX_PARTS + 1))
    if len(parts) > MAX_PARTS:
        field = parts[-1].field
        raise InvalidRequest(f"{field} is one too many: a request has at most {MAX_PARTS} pictures and clips.", field)
    return parts


def _params(fields: Fields, *, chat: bool) -> SamplingParams:
    given = {name: value for name in AS_IN_THE_ENGINE if (value := fields.take(name)) is not None}
    if (temperature := fields.take("temperature")) is not None:
        _check.number("temperature", temperature, 0, 2)
    limits = [fields.integer(name, 0, 2**63 - 1) for name in ("max_completion_tokens", "max_tokens")]
    return SamplingParams(
        **given,
        temperature=temperature,
        max_tokens=next((one for one in limits if one is not None), None if chat else SamplingParams.max_tokens),
        logit_bias=_logit_bias(fields),
        logprobs=_chat_logprobs(fields) if chat else _completion_logprobs(fields),
        structured_outputs=read_structure(fields),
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
