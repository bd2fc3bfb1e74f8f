"""What a later attempt carries on from when the model has been replaced, and the size of a reply."""

from dataclasses import replace

import pytest

from engine import InvalidRequest
from engine.types.messages import Prompt
from engine.types.params import NEUTRAL
from inference_site.common.errors import ApiError
from inference_site.jobs.models import Request
from inference_site.jobs.values import ChoiceOutput, StoredInputs
from tests.inference_site.conftest import INFO, app_key, claim, model, new_request, replica  # noqa: F401
from workers.replica.inputs.prompts import Prompts
from workers.replica.sampling_defaults import SamplingDefaults

INPUTS, BEGUN = StoredInputs(prompts=[Prompt((1,))], seeds=[7], max_tokens=[16], defaults={}), [ChoiceOutput([5], "a")]


@pytest.fixture
def prompts(replica, monkeypatch):
    monkeypatch.setattr("workers.replica.inputs.prompts.PromptBuilder", lambda *_: None)
    monkeypatch.setattr(Prompts, "_prompt", lambda *_: Prompt((1,)))
    defaults = SamplingDefaults(replica.model_id)
    return Prompts(replica, replace(INFO, sampling_defaults=NEUTRAL, fingerprint="ours", max_model_len=2**20), defaults)


@pytest.mark.parametrize(("fingerprint", "kept"), [("ours", BEGUN), ("another", None), (None, None)])
def test_an_unseen_answer_carries_on_only_with_the_model_that_began_it(
    prompts, new_request, replica, fingerprint, kept
):
    begun = new_request(checkpoint=prompts.checkpoint, fingerprint=fingerprint, inputs=INPUTS, output=BEGUN)
    row = claim(begun.id, replica)
    assert row.record_inputs(prompts.inputs(row), prompts.checkpoint, prompts.fingerprint)
    stored = Request.objects.get()
    assert (row.output, stored.output, stored.fingerprint, stored.inputs.seeds[0]) == (kept, kept, "ours", 7)


@pytest.mark.parametrize("output", [BEGUN, None], ids=["queued again", "its worker died"])
def test_a_stream_is_never_finished_by_another_model(prompts, new_request, output):
    row = new_request(checkpoint=prompts.checkpoint, fingerprint="another", stream=True, inputs=INPUTS, output=output)
    with pytest.raises(ApiError, match="replaced"):
        prompts.inputs(row)


def test_a_stream_that_was_handed_back_before_its_first_token_moves_to_another_model(prompts, new_request):
    assert prompts.inputs(new_request(fingerprint="another", stream=True, inputs=INPUTS, output=[ChoiceOutput()]))


def chat(**fields):
    return {"kind": "chat", "body": {"messages": [{"role": "user", "content": "a"}], **fields}}


@pytest.mark.parametrize(
    ("fields", "longest"),
    [({"n": 128, "logprobs": True, "top_logprobs": 20}, 390), ({"n": 128}, 2**17), ({"n": 2, "logprobs": True}, 2**19)],
)
def test_a_reply_has_a_limit_that_refuses_a_chosen_length_and_shortens_one_that_was_not(
    prompts, new_request, fields, longest
):
    for chosen in (None, longest):
        assert prompts.inputs(new_request(**chat(**fields, max_tokens=chosen)))[0].params.max_tokens == longest
    with pytest.raises(InvalidRequest, match=f"Lower max_tokens to {longest},"):
        prompts.inputs(new_request(**chat(**fields, max_tokens=longest + 1)))
