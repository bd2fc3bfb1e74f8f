"""The two routes of the Messages API, as protocols."""

from dataclasses import replace

from inference_site.protocols.base import ApiProtocol, MediaFields
from inference_site.protocols.messages import answers, body, events, parsing, pictures

PROMPT = {"model": "a name from /v1/models", "messages": [{"role": "user", "content": "Name three rivers."}]}

PROTOCOL = ApiProtocol(
    kind=answers.KIND,
    path="/v1/messages",
    id_prefix="msg_",
    parse=parsing.parse,
    render=answers.render,
    stream=events.MessageStream,
    error=answers.render_error,
    media=MediaFields(file_ids=pictures.file_ids, replace=pictures.replace_media),
    summary="Answer a conversation, in Anthropic's format",
    example=PROMPT | {"max_tokens": 64},
    body_type=body.MessagesRequest,
    response_type=answers.AnthropicMessage,
    event_type=events.MessageEvent,
    error_type=answers.AnthropicError,
)

COUNT_TOKENS = replace(
    PROTOCOL,
    path="/v1/messages/count_tokens",
    parse=parsing.parse_count,
    render=answers.render_count,
    summary="Count the tokens of a prompt in Anthropic's format",
    example=PROMPT,
    body_type=body.CountTokensRequest,
    response_type=answers.MessageTokensCount,
)
