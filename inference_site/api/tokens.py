"""vLLM's /tokenize, /detokenize and /tokenizer_info. This process has no tokenizer, so it asks a worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from io import BytesIO
from typing import IO, Annotated, Any

import msgspec
from asgiref.sync import sync_to_async
from django.http import HttpResponse
from rest_framework.request import Request

from engine.types import InvalidRequest
from engine.validation import media_parts
from inference_site.accounts.models import ApiKey
from inference_site.api.generation import Generation
from inference_site.api.http.async_intake import AsyncIntake
from inference_site.api.http.auth import caller
from inference_site.api.http.json_responses import json_response
from inference_site.api.http.views import AsyncView
from inference_site.common.errors import ApiError
from inference_site.common.threads import on_database_thread
from inference_site.jobs import dispatch
from inference_site.jobs.messaging.rpc import BUSY, WAIT_SECONDS, Call, DescribeTokenizer, Detokenize, Tokenize
from inference_site.jobs.spec import Conversation, RawText
from inference_site.protocols.base import Json, ParsedRequest
from inference_site.protocols.fields import Body, Unsupported, read_fields
from inference_site.protocols.history import History
from inference_site.protocols.openai import chat as chats
from inference_site.protocols.openai.chat import ChatRequest
from inference_site.protocols.openai.conversation import read_conversation
from inference_site.protocols.openai.sampling import ModelName, TokenId
from inference_site.protocols.reading.body import read_body
from inference_site.registry.models import ServedModel

WAKING_SECONDS = 0.25  # between two looks at a model that is loading for a call

MAX_DETOKENIZED = 2**20
AS_IN_A_CHAT = Conversation.__struct_fields__


class TokenizeFields(Body, kw_only=True):
    """The fields that both kinds of /tokenize body have."""

    model: ModelName | None = None
    return_token_strs: bool = False
    chat_template: Unsupported = None


class TokenizeTextRequest(TokenizeFields):
    """Text to tokenize."""

    prompt: str
    add_special_tokens: bool = True


TokenizeChatRequest: Any = msgspec.defstruct(
    "TokenizeChatRequest",
    [(one.name, one.type, one.default) for one in msgspec.structs.fields(ChatRequest) if one.name in AS_IN_A_CHAT],
    bases=(TokenizeFields,),
)


class DetokenizeRequest(Body):
    """Token ids to spell."""

    tokens: Annotated[list[TokenId], msgspec.Meta(max_length=MAX_DETOKENIZED)]
    model: ModelName | None = None


def parse_tokenize(values: Json) -> Tokenize:
    if values.get("messages") is None:
        text = read_fields(TokenizeTextRequest, values)
        return Tokenize(RawText(text.prompt, text.add_special_tokens), text.return_token_strs)
    if values.get("prompt") is not None:
        raise InvalidRequest("Send either prompt or messages, not both.", "prompt")
    body, chat = read_conversation(TokenizeChatRequest, values)
    return Tokenize(chat, body.return_token_strs)


def parse_detokenize(values: Json) -> Detokenize:
    return Detokenize(read_fields(DetokenizeRequest, values).tokens)


def _parse_as_chat(values: Json, history: History) -> ParsedRequest:
    """Parses a /tokenize body as a chat that only reads its prompt, gives its ids, and keeps nothing."""
    given = {name: values.get(name) for name in ("model", *AS_IN_A_CHAT)}
    parsed = chats.parse(given | {"max_tokens": 0, "store": False, "return_token_ids": True}, history)
    return msgspec.structs.replace(parsed, body=values)


class TokenizerView(Generation):
    """Parses a body, and returns a worker's reply to it. A chat with media runs first, since they may need fetching."""

    protocol = replace(chats.PROTOCOL, parse=_parse_as_chat)
    parse: Any = None  # one of the two functions above, given to `as_view`

    async def post(self, request: Request) -> HttpResponse:
        async with tokenizer_turn(request):
            model, call = await sync_to_async(self._read_call)(request)
            if not _has_media(call):
                return await self._ask(model, call)
        assert isinstance(call, Tokenize)
        ids = await self._run_prompt(request)
        async with tokenizer_turn(request):
            return await self._ask(model, Tokenize(ids, call.return_token_strs))

    def _read_plain(self, file: IO[bytes]) -> None:
        """Leaves the body unread until this key's turn at a tokenizer, since it may be no chat."""

    async def _ask(self, model: ServedModel, call: Tokenize | Detokenize) -> HttpResponse:
        return json_response(msgspec.Raw(await ask_tokenizer(self.request, model, call)))

    async def _run_prompt(self, request: Request) -> list[int]:
        """Returns the ids of the body's prompt, as a worker has built it."""
        upload = self.request.scope["upload"]
        intake = AsyncIntake(caller(request).pk, upload.threads, self._precheck)
        await self.request.scope["cleanup"].enter_async_context(intake)
        async with upload.slow_work_permit:
            parsed = await intake.read_file(BytesIO(request.body), self.protocol)
        waiter = await self._submit(self._new_request(request, parsed), intake.links)
        while waiter.result is None:
            await waiter.advance()
        return waiter.result.output[0].echoed.token_ids

    def _read_call(self, request: Request) -> tuple[ServedModel, Tokenize | Detokenize]:
        call = self.parse(values := read_body(request.body))
        return working_model(values.get("model"), caller(request)), call


def _has_media(call: Tokenize | Detokenize) -> bool:
    chat = call.source if isinstance(call, Tokenize) else None
    return isinstance(chat, Conversation) and any(media_parts(chat.messages))


class TokenizerInfoView(AsyncView):
    """Returns the configuration of a model's tokenizer."""

    async def get(self, request: Request) -> HttpResponse:
        async with tokenizer_turn(request):
            model = await sync_to_async(working_model)(request.query_params.get("model"), caller(request))
            return json_response(msgspec.Raw(await ask_tokenizer(request, model, DescribeTokenizer())))


async def ask_tokenizer(request: Any, model: ServedModel, call: Call) -> bytes:
    """Returns a worker's response to a call, once a model that loads on demand has loaded. Raises `ApiError`."""
    while model.on_demand and await on_database_thread(dispatch.call_for, model):
        await asyncio.sleep(WAKING_SECONDS)
    return await request.scope["rpc"].call(model.pk, call)


@asynccontextmanager
async def tokenizer_turn(request: Any) -> AsyncIterator[None]:
    """Waits until few enough of this key's calls are at a tokenizer. Raises `ApiError` if that takes too long."""
    try:
        await asyncio.wait_for((permit := request.scope["upload"].slow_work_permit).acquire(), WAIT_SECONDS)
    except TimeoutError:
        raise ApiError(BUSY) from None
    try:
        yield
    finally:
        permit.release()


def working_model(name: str | None, key: ApiKey) -> ServedModel:
    """Returns the named model, or else the key's only one. Raises `ApiError` if it can't be used."""
    if (target := dispatch.choose_target(dispatch.find_name(name or dispatch.only_model_name(key.pk), key))).is_broken:
        raise ApiError(dispatch.BROKEN)
    return target.model
