"""A streamed message, put together by Anthropic's SDK, is the whole message, however its answer was cut into deltas."""

import json
import random

import msgspec
import pydantic
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent

from engine.types import CallPiece
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput
from inference_site.protocols.messages.protocol import PROTOCOL
from inference_site.protocols.rendering import json_line

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def request(choice, prompt_tokens=50, **fields):
    body = {"model": "m", "max_tokens": 3, "messages": [{"role": "user", "content": "Hi"}], **fields}
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": len(choice.token_ids)}
    return Request(id="msg_1", model_name="m", spec=PROTOCOL.parse(body).spec, output=[choice], **counts)


def whole(row):
    line = json_line(PROTOCOL.render(row))
    assert b"\n" not in line
    return Message.model_validate(json.loads(line), strict=True)


def pieces(chooser):
    """Yields an answer a character at a time."""
    yield from (ChoiceOutput(reasoning=one) for one in chooser.choice(["", "Hm, ä."]))
    yield from (ChoiceOutput(text=one) for one in chooser.choice(["", "Well\u2028so"]))
    for index in range(chooser.randrange(3)):
        yield ChoiceOutput(calls=[CallPiece(index, f"f{index}", "")])
        yield from (ChoiceOutput(calls=[CallPiece(index, None, one)]) for one in chooser.choice(["{}", '{\n"a": [1]}']))
    yield ChoiceOutput(finish_reason="stop")


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_events_add_up_to_the_whole_message(display):
    for seed in range(100):
        chooser, answer, deltas = random.Random(seed), ChoiceOutput(), [ChoiceOutput(cached_tokens=32)]
        for piece in pieces(chooser):
            deltas += [ChoiceOutput()] if chooser.random() < seed / 100 else []
            deltas[-1].extend(piece)
        for delta in deltas:
            answer.extend(delta)
        row = request(answer, thinking={"type": "adaptive", "display": display})
        stream = PROTOCOL.stream(row)
        sent = stream.start(50) + b"".join(stream.add(ChoiceDelta(0, 0, one), 50) for one in deltas) + stream.end(row)
        snapshot, buffers, nesting = None, {}, []
        for frame in sent.decode().split("\n\n")[:-1]:
            name, data = frame.splitlines()
            event = EVENT.validate_python(json.loads(data.removeprefix("data: ")), strict=True)
            assert name == f"event: {event.type}"
            nesting += [(event.type, event.index)] if event.type.endswith(("block_start", "block_stop")) else []
            snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers)
        assert snapshot.model_dump(exclude_none=True) == whole(row).model_dump(exclude_none=True)
        ends = ("content_block_start", "content_block_stop")
        assert nesting == [(end, index) for index in range(len(snapshot.content)) for end in ends]
        assert (b"Hm" in sent) <= (display != "omitted")


@pytest.mark.parametrize(
    ("arguments", "tokens", "finish", "expected"),
    [
        ('{"a": 1}', 2, ("stop", None), ("tool_use", None, {"a": 1})),
        ('{"a": 1}', 2, ("stop", "END"), ("tool_use", None, {"a": 1})),
        ('{"a": "', 2, ("stop", "END"), ("stop_sequence", "END", {})),
        ('{"a": 1', 3, ("length", None), ("max_tokens", None, {})),
        ("", 2, ("length", None), ("model_context_window_exceeded", None, {})),
        ('{"a": 1', 2, ("abort", None), (None, None, {})),
    ],
)
def test_only_a_whole_call_is_one_to_run(arguments, tokens, finish, expected):
    choice = ChoiceOutput([1] * tokens, "", [], *finish, calls=[CallPiece(0, "f", arguments)])
    message = whole(request(choice))
    assert (message.stop_reason, message.stop_sequence, message.content[0].input) == expected


@pytest.mark.parametrize(
    ("prompt", "cached", "cacheable", "expected"),
    [
        (50, 32, 48, (18, 0, 32)),
        (2005, 0, 2000, (5, 2000, 0)),
        (2005, 1600, 2000, (5, 400, 1600)),
        (2005, 0, 0, (2005, 0, 0)),
    ],
)
def test_a_prompts_tokens_are_each_counted_once(prompt, cached, cacheable, expected):
    choice = ChoiceOutput(finish_reason="stop", cached_tokens=cached, cacheable_tokens=cacheable)
    assert msgspec.structs.astuple(PROTOCOL.render(request(choice, prompt)).usage)[:3] == expected
