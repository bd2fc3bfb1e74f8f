"""Encodes a streamed message as Anthropic's events, which add up to what `answers.render` gives."""

from msgspec import Struct

from inference_site.common.errors import Failure
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput
from inference_site.protocols.messages import answers
from inference_site.protocols.messages.answers import AnthropicMessage, Block, MessageUsage, TextBlock, ThinkingBlock
from inference_site.protocols.messages.signatures import sign
from inference_site.protocols.rendering import Count, Response, named_event


class TextBlockDelta(Response, tag="text_delta"):
    text: str


class ThinkingBlockDelta(Response, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Response, tag="signature_delta"):
    signature: str


class InputJsonDelta(Response, tag="input_json_delta"):
    partial_json: str


class MessageEnding(Response):
    stop_reason: answers.StopReason | None
    stop_sequence: str | None


class MessageStartEvent(Response, tag="message_start"):
    message: AnthropicMessage


class BlockStartEvent(Response, tag="content_block_start"):
    index: Count
    content_block: Block


class BlockDeltaEvent(Response, tag="content_block_delta"):
    index: Count
    delta: TextBlockDelta | ThinkingBlockDelta | SignatureDelta | InputJsonDelta


class BlockStopEvent(Response, tag="content_block_stop"):
    index: Count


class MessageDeltaEvent(Response, tag="message_delta"):
    delta: MessageEnding
    usage: MessageUsage


class MessageStopEvent(Response, tag="message_stop"):
    pass


MessageEvent = (
    MessageStartEvent | BlockStartEvent | BlockDeltaEvent | BlockStopEvent | MessageDeltaEvent | MessageStopEvent
)


class MessageStream:
    """Encodes one streamed message. `message_start` waits for the first delta, which tells how much was cached."""

    def __init__(self, request: Request) -> None:
        self._id, self._model = request.id, request.model_name
        self._omits_thinking = answers.omits_thinking(request)
        self._started = False
        self._index = -1  # of the last block that was opened
        self._open: Block | None = None
        self._thinking: list[str] = []  # of the open block

    def start(self, prompt_tokens: int) -> bytes:
        return b""

    def add(self, delta: ChoiceDelta, prompt_tokens: int) -> bytes:
        added = delta.added
        events = self._begin(prompt_tokens, added)
        if added.calls and added.calls[0].name is None:  # the rest of the open call, which other text may follow
            events.append(BlockDeltaEvent(self._index, InputJsonDelta(added.calls[0].arguments)))
        if added.reasoning:
            events += [] if isinstance(self._open, ThinkingBlock) else self._open_block(ThinkingBlock("", ""))
            events += (
                [] if self._omits_thinking else [BlockDeltaEvent(self._index, ThinkingBlockDelta(added.reasoning))]
            )
            self._thinking.append(added.reasoning)
        if added.text:
            events += [] if isinstance(self._open, TextBlock) else self._open_block(TextBlock(""))
            events.append(BlockDeltaEvent(self._index, TextBlockDelta(added.text)))
        for call in added.calls:
            if call.name is not None:
                events += self._open_block(answers.tool_use(self._id, call.index, call.name, {}))
                events.append(BlockDeltaEvent(self._index, InputJsonDelta(call.arguments)))
        return _encode(events)

    def end(self, result: Request) -> bytes:
        events = self._begin(result.prompt_tokens, result.output[0])
        events += self._open_block(TextBlock("")) if self._index < 0 else []
        last = MessageDeltaEvent(MessageEnding(*answers.ending(result)), answers.usage(result))
        return _encode([*events, *self._close_block(), last, MessageStopEvent()])

    def fail(self, failure: Failure) -> bytes:
        return _encode([answers.render_error(failure)])

    def _begin(self, prompt_tokens: int, first: ChoiceOutput) -> list[Struct]:
        if self._started:
            return []
        self._started, usage = True, answers.count_usage(prompt_tokens, first, 0, 0)
        return [MessageStartEvent(AnthropicMessage(self._id, "assistant", self._model, [], None, None, usage))]

    def _open_block(self, block: Block) -> list[Struct]:
        events = self._close_block()
        self._open, self._index = block, self._index + 1
        return [*events, BlockStartEvent(self._index, block)]

    def _close_block(self) -> list[Struct]:
        events: list[Struct] = []
        if isinstance(self._open, ThinkingBlock):
            signature, self._thinking = sign("".join(self._thinking), omitted=self._omits_thinking), []
            events.append(BlockDeltaEvent(self._index, SignatureDelta(signature)))
        return [*events, BlockStopEvent(self._index)] if self._open else []


def _encode(events: list[Struct]) -> bytes:
    return b"".join(named_event(str(event.__struct_config__.tag), event) for event in events)
