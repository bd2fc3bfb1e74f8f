"""An order's prompts, as the engine gets them. A later attempt gets the first one's, with the same settings."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from engine.info import ModelInfo
from engine.inputs.parts import MediaPart
from engine.inputs.prompts import PromptBuilder
from engine.messages import Prompt
from inference_site.api.parsing import Conversation, Order, RawText, Source
from inference_site.errors import ApiError, Failure
from inference_site.jobs.models import Kind, Request
from inference_site.jobs.values import Input
from inference_site.registry.models import Replica

REPLACED = Failure(503, "model_replaced", "The model was replaced in the middle of this answer.", "model")

Read = Callable[[MediaPart], bytes]


class _Unread(Exception):
    """The builder has asked for media, which it does only once all its other checks have passed."""


def _unread(part: MediaPart) -> NoReturn:
    raise _Unread


def cache_salt(row: Request, order: Order) -> str:
    return f"{row.key_id}:{order.cache_salt}"


class Prompts:
    def __init__(self, replica: Replica, info: ModelInfo) -> None:
        self.checkpoint = replica.config.model + (f"@{info.revision}" if info.revision else "")
        self._info = info
        self._builder = PromptBuilder(info, replica.config.chat_template)

    def check_media(self, row: Request, order: Order) -> None:
        """Refuse what the model can't take before anything is fetched, or waits its turn."""
        with suppress(_Unread):
            self._build(row, order, _unread)

    def inputs(self, row: Request, order: Order, read: Read = _unread) -> list[Input]:
        """The row has no pixels, so prompts with media are built again for each attempt."""
        stored = row.inputs if row.checkpoint == self.checkpoint else None
        if stored and not order.media:
            return stored
        prompts = self._build(row, order, read)
        if [prompt.token_ids for prompt in prompts] != [item.prompt.token_ids for item in stored or ()]:
            if row.stream and any(choice.token_ids for choice in row.output or ()):
                raise ApiError(REPLACED)
            row.output = None  # no one has seen what another model began
        params = stored[0].params if stored else order.params
        field = "messages" if row.kind == Kind.CHAT else "prompt"
        return [Input(prompt, self._info.admit(prompt, params, field)) for prompt in prompts]

    def _build(self, row: Request, order: Order, read: Read) -> list[Prompt]:
        return [self._prompt(source, read, cache_salt(row, order)) for source in order.sources]

    def _prompt(self, source: Source, read: Read, salt: str) -> Prompt:
        match source:
            case Conversation(messages, add_generation_prompt, variables, options):
                return self._builder.from_chat(
                    messages,
                    add_generation_prompt=add_generation_prompt,
                    chat_template_kwargs=variables,
                    mm_processor_kwargs=options,
                    read=read,
                    cache_salt=salt,
                )
            case RawText(text, add_special_tokens):
                return self._builder.from_text(text, add_special_tokens=add_special_tokens)
            case _:
                return self._builder.from_ids(source)
