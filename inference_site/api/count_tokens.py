"""Anthropic's `count_tokens`. A worker builds the prompt that the same body would run, and tells its length."""

import msgspec
from asgiref.sync import sync_to_async
from django.http import HttpResponseBase

from engine.types import InvalidRequest
from inference_site.api.generation import Generation
from inference_site.api.http.async_intake import AsyncIntake
from inference_site.api.http.auth import caller
from inference_site.api.http.json_responses import json_response
from inference_site.api.tokens import ask_tokenizer, tokenizer_turn, working_model
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs.messaging.rpc import Tokenize
from inference_site.jobs.spec import as_sent
from inference_site.protocols.base import ParsedRequest
from inference_site.protocols.messages.answers import MessageTokensCount


class Length(msgspec.Struct):
    """All that is read of a worker's reply."""

    count: int


class CountTokens(Generation):
    """Asks a worker's tokenizer. A prompt with pictures runs instead, with no answer, since they may need fetching."""

    async def answer(self, parsed: ParsedRequest, intake: AsyncIntake) -> HttpResponseBase:
        if parsed.spec.media:
            return await super().answer(parsed, intake)
        self.request.scope["upload"].release()
        async with tokenizer_turn(self.request):
            model = await sync_to_async(working_model)(parsed.model_name, caller(self.request))
            try:
                reply = await ask_tokenizer(self.request, model, Tokenize(parsed.spec.sources[0], False))
            except ApiError as error:
                raise _as_sent(error.failure, parsed) from None
        return json_response(MessageTokensCount(msgspec.json.decode(reply, type=Length).count))


def _as_sent(failure: Failure, parsed: ParsedRequest) -> Exception:
    if failure.status != 400 or failure.param is None:
        return ApiError(failure)
    return as_sent(InvalidRequest(failure.message, failure.param, failure.code), parsed.spec.field_names)
