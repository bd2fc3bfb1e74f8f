"""A client that lags is sent many tokens in one delta, and must hear what a prompt one does."""

import json

import msgspec
import openai
import pydantic
import pytest
from django.utils import timezone
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from engine.types.messages import CallPiece
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceDelta, ChoiceOutput
from inference_site.protocols.openai.chat import ChatStream
from inference_site.protocols.openai.completions import CompletionStream, render
from tests.inference_site.api.test_parsing import CHAT, TEXT, parsed

ONE, TWO = CallPiece(0, "adopt", '{"legs": 4}'), CallPiece(1, "adopt", '{"legs": 2}')


class Pet(pydantic.BaseModel):
    legs: int


def heard(*deltas):
    chunks = ChatStream(Request(id="chatcmpl-1", kind="chat", created_at=timezone.now(), spec=parsed(CHAT).spec))
    sent = b"".join(chunks.add(ChoiceDelta(0, 0, added), prompt_tokens=1) for added in deltas)
    state = ChatCompletionStreamState(input_tools=[openai.pydantic_function_tool(Pet, name="adopt")])
    given = [json.loads(line.removeprefix(b"data: ")) for line in sent.split(b"\n") if line]
    return [event for chunk in given for event in state.handle_chunk(ChatCompletionChunk(**chunk))]


@pytest.mark.parametrize(
    "deltas",
    [
        [ChoiceOutput(calls=[ONE, TWO], finish_reason="stop")],
        [ChoiceOutput(calls=[ONE]), ChoiceOutput(calls=[TWO], finish_reason="stop")],
        [ChoiceOutput(text="Yes."), ChoiceOutput(calls=[ONE, TWO], finish_reason="stop")],
        [ChoiceOutput(calls=[ONE]), ChoiceOutput(calls=[TWO]), ChoiceOutput(finish_reason="stop")],
    ],
)
def test_the_sdk_hears_every_call_end(deltas):
    done = [event for event in heard(*deltas) if event.type == "tool_calls.function.arguments.done"]
    assert [event.parsed_arguments for event in done] == [Pet(legs=4), Pet(legs=2)]


def test_the_sdk_hears_that_an_answer_in_one_delta_was_cut_short():
    with pytest.raises(openai.LengthFinishReasonError):
        heard(ChoiceOutput(text="Once upon", finish_reason="length"))


@pytest.mark.parametrize("top", [None, 0, 2])
def test_logprobs_that_were_asked_for_are_lists_even_with_no_token(top):
    spec, empty = parsed(TEXT | {"max_tokens": 0, "logprobs": top}).spec, ChoiceOutput(finish_reason="length")
    request = Request(id="cmpl-1", kind="completion", created_at=timezone.now(), spec=spec, output=[empty])
    chunk = CompletionStream(request).add(ChoiceDelta(0, 0, empty), prompt_tokens=1).removeprefix(b"data: ")
    lists = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for sent in (chunk, msgspec.json.encode(render(request))):
        assert json.loads(sent)["choices"][0]["logprobs"] == (None if top is None else lists)
