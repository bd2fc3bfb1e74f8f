"""An order's prompts, as the engine gets them. A later attempt gets the first one's, with the same settings.

An answer belongs to one fingerprint. Under another it starts again, or fails if a client may have seen its beginning.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from engine.prompts import GrammarTrials, PromptBuilder, TrialInterrupted
from engine.types import InvalidRequest, ModelInfo, Prompt
from engine.validation import MediaPart
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs.models import Kind, Request
from inference_site.jobs.values import Echo, Input
from inference_site.protocols.parsing import Order
from inference_site.protocols.sources import Conversation, RawText, Source
from inference_site.protocols.structure import as_sent
from inference_site.registry.models import Replica
from workers.replica.bounds import within_reply_limit

REPLACED = Failure(503, "model_replaced", "The model was replaced in the middle of this answer.", "model")

Read = Callable[[MediaPart], bytes]


class _Unread(Exception):
    """The builder has asked for media, which it does only once all its other checks have passed."""


def _unread(part: MediaPart) -> NoReturn:
    raise _Unread


def _may_have_been_seen(row: Request) -> bool:
    """Whether a client may have a part of an earlier attempt's answer. No output means that its worker died."""
    return row.stream and row.fingerprint is not None and (row.output is None or row.has_begun)


def cache_salt(row: Request, order: Order) -> str:
    return f"{row.key_id}:{order.cache_salt}"


class Prompts:
    def __init__(self, replica: Replica, info: ModelInfo) -> None:
        self.checkpoint = replica.config.model + (f"@{info.revision}" if info.revision else "")
        self.fingerprint = info.fingerprint
        self._info = info
        self._builder = PromptBuilder(info, replica.config.chat_template)
        self._trials = GrammarTrials()

    def check_media(self, row: Request, order: Order) -> None:
        """Refuse what the model can't take before anything is fetched, or waits its turn."""
        with suppress(_Unread):
            self._build(row, order, _unread)

    def inputs(self, row: Request, order: Order, read: Read = _unread) -> list[Input]:
        inputs = self._admit(row, order, read)
        if not order.echo and order.prompt_logprobs is None:
            return inputs
        echoes = (Echo(self._echoed(one, order), order.echo_logprobs, order.prompt_logprobs) for one in order.sources)
        return [Input(item.prompt, item.params, echo) for item, echo in zip(inputs, echoes, strict=True)]

    def tokenize(self, source: Source, *, pieces: bool) -> dict[str, Any]:
        ids = self._prompt(source, _unread, "").token_ids
        strings = self._builder.to_pieces(ids) if pieces else None
        return {"count": len(ids), "max_model_len": self._info.max_model_len, "tokens": ids, "token_strs": strings}

    def detokenize(self, token_ids: list[int]) -> dict[str, Any]:
        return {"prompt": self._builder.to_text(token_ids)}

    def carries_on(self, row: Request) -> bool:
        """Whether an earlier attempt was accepted by this very model, so that its answer can be continued."""
        return bool(row.inputs) and row.fingerprint == self.fingerprint

    def _admit(self, row: Request, order: Order, read: Read) -> list[Input]:
        """The stored inputs, or new ones. The row has no pixels, so prompts with media are built for each attempt."""
        stored = row.inputs if self.carries_on(row) else None
        if stored and not order.media:
            return stored
        prompts = self._build(row, order, read)
        if stored and [prompt.token_ids for prompt in prompts] == [item.prompt.token_ids for item in stored]:
            return [Input(prompt, item.params) for prompt, item in zip(prompts, stored, strict=True)]
        if _may_have_been_seen(row):
            raise ApiError(REPLACED)
        row.output = None
        seeds = [item.params.seed for item in row.inputs] if row.inputs else [order.params.seed] * len(prompts)
        field = "messages" if row.kind == Kind.CHAT else "prompt"
        inputs = [
            Input(prompt, self._info.admit(prompt, order.params.for_prompt(seed, order.params.max_tokens), field))
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        inputs = within_reply_limit(inputs, order)
        try:
            self._trials.check(order.params.structured_outputs, prompts[0].reply)  # a chat has one prompt
        except InvalidRequest as error:
            raise as_sent(error, row.body) from error
        except TrialInterrupted as error:
            raise ApiError(Failure(503, "grammar_check_interrupted", f"{error} Try again.")) from error
        return inputs

    def _echoed(self, source: Source, order: Order) -> str:
        if not order.echo:
            return ""
        if isinstance(source, Conversation):
            return source.begun_answer
        return source.text if isinstance(source, RawText) else self._builder.to_text(source, "prompt")

    def _build(self, row: Request, order: Order, read: Read) -> list[Prompt]:
        return [self._prompt(source, read, cache_salt(row, order)) for source in order.sources]

    def _prompt(self, source: Source, read: Read, salt: str) -> Prompt:
        match source:
            case Conversation():
                return self._builder.from_chat(**vars(source), read=read, cache_salt=salt)
            case RawText(text, add_special_tokens):
                return self._builder.from_text(text, add_special_tokens=add_special_tokens)
            case _:
                return self._builder.from_ids(source)
