"""What a later attempt carries on from, when the model has been replaced since the last."""

from dataclasses import replace

import pytest

from engine import SamplingParams
from engine.messages import Prompt
from engine.params import NEUTRAL
from inference_site.api.parsing import parse
from inference_site.errors import ApiError
from inference_site.jobs.models import Request
from inference_site.jobs.values import Choice, Input
from tests.inference_site.conftest import INFO, app_key, model, new_request, replica  # noqa: F401
from workers.prompts import Prompts

ORDER = parse({"model": "m", "prompt": "a"}, chat=False)
BEGUN = {"inputs": [Input(Prompt((1,)), SamplingParams())], "output": [Choice([5], "a")]}


@pytest.fixture
def prompts(replica, monkeypatch):
    monkeypatch.setattr("workers.prompts.PromptBuilder", lambda *_: None)
    monkeypatch.setattr(Prompts, "_prompt", lambda *_: Prompt((1,)))
    return Prompts(replica, replace(INFO, sampling_defaults=NEUTRAL))


@pytest.mark.parametrize(("checkpoint", "kept"), [("owner/m", BEGUN["output"]), ("owner/earlier", None)])
def test_an_unseen_answer_carries_on_only_with_the_model_that_began_it(prompts, new_request, replica, checkpoint, kept):
    row = Request.claim(new_request(checkpoint=checkpoint, **BEGUN).id, replica)
    assert row.accept(prompts.inputs(row, ORDER), prompts.checkpoint)
    assert row.output == Request.objects.get().output == kept


def test_a_stream_is_never_finished_by_another_model(prompts, new_request):
    with pytest.raises(ApiError, match="replaced"):
        prompts.inputs(new_request(checkpoint="owner/earlier", stream=True, **BEGUN), ORDER)
