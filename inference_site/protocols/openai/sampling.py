"""The fields that chats and completions share, and how they become a request spec."""

from typing import Annotated, Any, Literal

from django.conf import settings as site
from msgspec import Meta

from engine.types import (
    ALL_LOGPROBS,
    MAX_ALLOWED_TOKEN_IDS,
    MAX_BAD_WORD_LENGTH,
    MAX_BAD_WORDS,
    MAX_CHOICES,
    MAX_COUNT,
    MAX_LOGIT_BIASES,
    MAX_LOGPROB_TOKEN_IDS,
    MAX_LOGPROBS,
    MAX_STOP_LENGTH,
    MAX_STOP_TOKEN_IDS,
    MAX_STOPS,
    PRIORITIES,
    InvalidRequest,
    SamplingParams,
)
from inference_site.jobs.spec import RequestSpec, Source
from inference_site.protocols.base import Json, ParsedRequest
from inference_site.protocols.fields import (
    Body,
    Unsupported,
    UnsupportedFlag,
    UnsupportedList,
    UnsupportedObject,
    about,
    ignored_fields,
    only,
    unsupported,
)
from inference_site.protocols.openai.structure import JsonSchema, ResponseFormat, StructuredOutputs, read_structure

MAX_TOTAL_CHOICES = 1024  # prompts times n
MAX_TOTAL_FILTER_ITEMS = 2**21  # prompts times allowed ids and bad words, since each prompt's are checked

ModelName = Annotated[str, about("A name from /v1/models. It may be left out if the key can use only one.")]
TokenId = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
TopCount = Annotated[int, Meta(ge=ALL_LOGPROBS, le=MAX_LOGPROBS)]  # a worker checks it against the model's limit
TokenLimit = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
KeptTokens = Annotated[int, about("Keep this many of the prompt's tokens. -1 keeps all that fit.", ge=-1, le=2**63 - 1)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
BadWord = Annotated[str, Meta(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]
Biases = dict[Annotated[str, Meta(pattern="^[0-9]{1,10}$")], Annotated[float, Meta(ge=-100, le=100)]]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool = False


class GenerationBody(Body, kw_only=True):
    """The base of a chat's and a completion's body. A field that `SamplingParams` also has is passed on to it."""

    model: ModelName | None = None
    max_tokens: Annotated[TokenLimit, about("0 only reads the prompt. A chat's default is the model's.")] | None = None
    max_completion_tokens: Annotated[TokenLimit, about("Wins over max_tokens.")] | None = None
    min_tokens: Annotated[int, about("No ending token comes before this many. At most max_tokens.", ge=0)] = 0
    ignore_eos: bool = False
    n: Annotated[int, about("Answers for each prompt.", ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, about("0 is greedy. The default is the model's.", ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, about("0 and -1 keep every token.", ge=-1, le=MAX_COUNT)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[Biases, about("By token id.", max_length=MAX_LOGIT_BIASES)] | None = None
    allowed_token_ids: Annotated[list[TokenId], about("Draw only these.", max_length=MAX_ALLOWED_TOKEN_IDS)] = []
    bad_words: Annotated[list[BadWord], about("Never complete one of these.", max_length=MAX_BAD_WORDS)] = []
    thinking_token_budget: Annotated[int, about("Then thinking is closed. -1 is no limit.", ge=-1, le=2**63 - 1)] = -1
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_TOKEN_IDS)] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: Annotated[bool, about("Leave special tokens out of the text.")] = True
    spaces_between_special_tokens: Annotated[bool, about("Keep any that the tokenizer's decoder adds.")] = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    echo: Annotated[bool, about("Begin a completion with its prompt, or a chat with the assistant's prefill.")] = False
    prompt_logprobs: (
        Annotated[TopCount, about("Score each token of the prompt, with this many alternatives.")] | None
    ) = None
    logprob_token_ids: Annotated[
        list[TokenId], about("List these in place of the likeliest. Needs logprobs.", max_length=MAX_LOGPROB_TOKEN_IDS)
    ] = []
    priority: Annotated[
        int, about("Among this key's waiting requests, a lower one starts earlier.", ge=PRIORITIES[0], le=PRIORITIES[1])
    ] = 0
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Annotated[Literal["left", "right"], about("The side that is dropped.")] = "left"
    return_token_ids: Annotated[bool, about("Also give the ids of the prompt and of each answer.")] = False
    return_tokens_as_token_ids: Annotated[bool, about("Spell tokens in logprobs as token_id:N.")] = False
    stream: Annotated[bool, about("Answer in server-sent events.")] = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, about("Divides this key's prefix cache.", max_length=256)] = ""
    store: Annotated[bool, about("False erases the content once it is delivered.")] = True
    background: Annotated[bool, about("Return the stored request at once, to be polled.")] = False
    best_of: Annotated[int, about("Must equal n.")] | None = None

    structural_tag: Unsupported = None
    functions: Annotated[Any, only([], instead="Describe them in tools instead.")] = None
    function_call: Annotated[Any, only("auto", "none", instead="Use tool_choice instead.")] = None
    suffix: Annotated[Any, only("")] = None
    chat_template: Unsupported = None
    documents: UnsupportedList = None
    modalities: Annotated[Any, only(["text"], [])] = None
    audio: Unsupported = None
    web_search_options: Unsupported = None
    moderation: Unsupported = None
    prompt_embeds: Unsupported = None
    use_beam_search: UnsupportedFlag = None
    length_penalty: Annotated[Any, only(1)] = None
    logits_processors: UnsupportedList = None
    repetition_detection: Unsupported = None
    watermarking: UnsupportedFlag = None
    kv_transfer_params: UnsupportedObject = None
    ec_transfer_params: UnsupportedObject = None
    vllm_xargs: UnsupportedObject = None


AS_IN_THE_ENGINE = [name for name in GenerationBody.__struct_fields__ if name in SamplingParams.__dataclass_fields__]


def parse_generation(
    body: GenerationBody,
    values: Json,
    sources: list[Source],
    *,
    prompt_field: str,
    logprobs: int | None,
    **spec_fields: Any,
) -> ParsedRequest:
    """Makes the checks that span several fields, and builds the spec. `body` was read from `values`."""
    if body.best_of not in (None, body.n):
        raise unsupported("best_of", f"Leave it out, or send {body.n}.")
    check_totals(len(sources), body)
    if body.truncate_prompt_tokens == 0:
        raise InvalidRequest("truncate_prompt_tokens must keep at least one token, or be -1.", "truncate_prompt_tokens")
    if body.background and (body.stream or not body.store):
        message = "A background request is fetched later, so it can't be streamed and must be stored."
        raise InvalidRequest(message, "background")
    settings = {name: getattr(body, name) for name in AS_IN_THE_ENGINE}
    if body.max_completion_tokens is not None:
        settings["max_tokens"] = body.max_completion_tokens
    settings["logit_bias"] = {int(token): bias for token, bias in (body.logit_bias or {}).items()} or None
    settings |= _token_lists(body, logprobs, settings["max_tokens"])
    counts = [count for count in (body.prompt_logprobs, spec_fields.get("echo_logprobs")) if count is not None]
    settings["prompt_logprobs"] = ALL_LOGPROBS if ALL_LOGPROBS in counts else max(counts, default=None)
    settings["structured_outputs"], field_names = read_structure(values)
    if logprobs and values.get("top_logprobs"):
        field_names["logprobs"] = "top_logprobs"
    options = body.stream_options or StreamOptions()
    if body.stream and site.FORCE_INCLUDE_USAGE:
        options = StreamOptions(include_usage=True, continuous_usage_stats=True)
    as_ids_unset = values.get("return_tokens_as_token_ids") is None
    spec = RequestSpec(
        sources=sources,
        params=SamplingParams(**settings, logprobs=logprobs),
        echo=body.echo,
        prompt_logprobs=body.prompt_logprobs,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side if body.truncate_prompt_tokens else None,
        return_token_ids=body.return_token_ids,
        return_tokens_as_token_ids=site.TOKENS_AS_IDS if as_ids_unset else body.return_tokens_as_token_ids,
        cache_salt=body.cache_salt,
        include_usage=bool(options.include_usage),
        continuous_usage=options.continuous_usage_stats and options.include_usage is not False,
        records_times=site.REQUEST_METRICS,
        prompt_field=prompt_field,
        field_names=field_names,
        **spec_fields,
    )
    return ParsedRequest(
        body=values,
        spec=spec,
        model_name=body.model or "",
        stream=body.stream,
        store=body.store,
        background=body.background,
        priority=body.priority,
        ignored_fields=ignored_fields(body, values),
    )


def check_totals(prompts: int, asked: GenerationBody | SamplingParams) -> None:
    """Refuses settings that are too much work when they are repeated for so many prompts."""
    if prompts * asked.n > MAX_TOTAL_CHOICES:
        raise InvalidRequest(f"Prompts times n must be at most {MAX_TOTAL_CHOICES}. Split the request.", "n")
    if prompts * (len(asked.allowed_token_ids or ()) + len(asked.bad_words or ())) > MAX_TOTAL_FILTER_ITEMS:
        message = f"Prompts times allowed_token_ids and bad_words must be at most {MAX_TOTAL_FILTER_ITEMS}."
        raise InvalidRequest(f"{message} Split the request.", "allowed_token_ids")


def _token_lists(body: GenerationBody, logprobs: int | None, max_tokens: int | None) -> Json:
    """Checks the lists that filter and score tokens, and returns them as settings. An empty one asks for nothing."""
    if body.logprob_token_ids and (logprobs is None or max_tokens == 0):
        message = "logprob_token_ids applies to an answer's logprobs, so it needs logprobs and a max_tokens above 0."
        raise InvalidRequest(message, "logprob_token_ids")
    return {name: getattr(body, name) or None for name in ("allowed_token_ids", "bad_words", "logprob_token_ids")}
