"""The request spec: what a request asks of a model, whichever protocol it came by.

A protocol's parser makes the spec once and it is stored with the row, so workers and the console never parse a body.
A change that old rows can't be decoded under needs a new version number and a data migration.
"""

import re
from typing import Any

from msgspec import Struct

from engine.types import InvalidRequest, SamplingParams
from engine.validation import MediaPart, media_parts
from inference_site.jobs.pooling import PoolingRequestSpec


class Conversation(Struct, frozen=True, kw_only=True, omit_defaults=True, tag="conversation"):
    """The arguments of `PromptBuilder.from_chat`. Messages and tools keep every key, since a template may read any."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_special_tokens: bool = False
    media_io_kwargs: dict[str, Any] = {}

    @property
    def prefilled_answer(self) -> str:
        """The text of the final message if that is the assistant's, and otherwise empty."""
        last = self.messages[-1]
        content = (last.get("content") or "") if last["role"] == "assistant" else ""
        return content if isinstance(content, str) else "\n".join(p["text"] for p in content if p["type"] == "text")


class RawText(Struct, frozen=True, tag="text"):
    """A prompt that is tokenized as it is, with no chat template."""

    text: str
    add_special_tokens: bool


Source = Conversation | RawText | list[int]  # what one prompt is made from


class RequestSpec(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="version", tag=1):
    """A request's prompts, and its sampling or pooling settings. They have passed all checks that need no model."""

    sources: list[Source] = []  # one for each prompt. A conversation with tools or media is always alone
    params: SamplingParams = SamplingParams()  # as the client asked: a worker fills in the model's defaults
    pooling: PoolingRequestSpec | None = None  # in place of those two, if it asks for vectors or scores
    pinned: list[tuple[int | None, int | None]] = []  # in a replay: each prompt's seed and `max_tokens` as they were
    echo: bool = False
    echo_logprobs: int | None = None  # `params.prompt_logprobs` is the larger of these two
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None  # how many to keep of each prompt; -1 is all that fit
    truncation_side: str | None = None
    drops_turns: bool = False  # a conversation loses its oldest turns, if it leaves too little room for the answer
    include_reasoning: bool = True  # False leaves thinking out of what the client is sent. It is stored all the same
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False  # in logprobs
    return_prompt_text: bool = False
    metadata: dict[str, str] = {}  # the caller's labels, by which it can list its requests
    cache_salt: str = ""
    include_usage: bool = False  # at the end of a stream
    continuous_usage: bool = False  # in each of its events
    records_times: bool = False  # for the `metrics` of its answer
    prompt_field: str = "prompt"  # what an error calls the prompts
    field_names: dict[str, str] = {}  # the client's name for a setting or a message, by the engine's
    keeps_steps: bool = False  # its answer records what each token added, so that it can be streamed again
    reply_fields: dict[str, Any] = {}  # what its protocol needs to render the answer, such as fields to repeat

    @property
    def choices(self) -> int:
        return len(self.sources) * self.params.n

    @property
    def conversation(self) -> Conversation | None:
        """The first prompt's conversation, if the prompts are made from those."""
        return self.sources[0] if self.sources and isinstance(self.sources[0], Conversation) else None

    @property
    def depends_on_tokenizer(self) -> bool:
        """Whether it holds token ids, or only reads its prompt, as a call that counts or scores its tokens does."""
        prompts, params = self.pooling.inputs if self.pooling else self.sources, self.params
        settings = (params.logit_bias, params.allowed_token_ids, params.stop_token_ids, params.logprob_token_ids)
        return params.max_tokens == 0 or any(settings) or any(isinstance(prompt, list) for prompt in prompts)

    @property
    def media(self) -> list[MediaPart]:
        return list(media_parts(self.conversation.messages)) if self.conversation else []


def sent_name(field: str, field_names: dict[str, str]) -> str:
    """Returns the client's name for a field, which may lie inside one that `field_names` has."""
    for end in reversed([*(found.start() for found in re.finditer(r"[.\[]", field)), len(field)]):
        if name := field_names.get(field[:end]):
            return name + field[end:]
    return field


def as_sent(error: InvalidRequest, field_names: dict[str, str]) -> InvalidRequest:
    """Returns the engine's error with its field named as the client sent it."""
    param = sent_name(error.param, field_names)
    return InvalidRequest(error.message.replace(error.param, param, 1), param, error.code)
