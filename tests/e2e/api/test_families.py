"""A Gemma, a mixture of experts and a hybrid in one service, against transformers."""

import pytest
import torch

from tests.checkpoints import make_checkpoint
from tests.e2e.service import CREDENTIALS, Service
from tests.engine.driving import load_reference
from tests.engine.models.families import FAMILIES
from tests.media import picture
from tests.vision import Oracle, make_gemma4, make_vision_checkpoint, user

QUESTION = ["Look closely, and tell me everything that you can see here.", picture(200, 150, seed=1), "What is it?"]
SCORED = {"temperature": 0, "max_tokens": 6, "logprobs": True, "top_logprobs": 5, "ignore_eos": True}
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
NOTICE = "This checkpoint's vision tower isn't run"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, (family, config) = tmp_path_factory.mktemp("models"), FAMILIES["qwen3.5"]
    return {
        "gemma": make_vision_checkpoint(root / "gemma", "gemma3"),
        "experts": make_gemma4(root / "experts"),
        "hybrid": make_checkpoint(root / "hybrid", family, **config),
    }


@pytest.fixture(scope="module")
def service(folders, tmp_path_factory):
    flags = "--model", folders["experts"], "--served-model-name", "experts", "--max-num-batched-tokens", "40"
    with (
        Service(tmp_path_factory.mktemp("families") / "data", *flags, **CREDENTIALS) as service,
        service.client(service.manage("key", "create", "operator", "--operator").strip()) as service.operator,
    ):
        for name in ("gemma", "hybrid"):
            settings = {"name": name, "source": str(folders[name]), "max_num_batched_tokens": 40}
            assert service.operator.post("/api/models", json=settings).status_code == 201
        yield service


def chat(service, model, content):
    body = {"model": model, "messages": [user(*content)], **SCORED, **IDS}
    return service.wait_until_ready(model).http.post("/v1/chat/completions", json=body)


def worst_error(model, inputs, answer):
    """Of the logprobs in an answer, against transformers' on the same tokens."""
    (choice,) = answer["choices"]
    assert answer["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    more = torch.tensor([choice["token_ids"][:-1]])
    for name in inputs.keys() & {"input_ids", "token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], more * (name == "input_ids")], dim=1)
    inputs.pop("attention_mask", None)
    with torch.no_grad():
        expected = model(**inputs).logits[0, -SCORED["max_tokens"] :].log_softmax(-1)
    pairs = zip(expected, choice["logprobs"]["content"], strict=True)
    tops = [(row, one) for row, place in pairs for one in place["top_logprobs"]]
    return max(abs(row[int(one["token"].removeprefix("token_id:"))] - one["logprob"]) for row, one in tops)


def test_gemmas_logprobs_with_a_picture_are_transformers_and_the_same_from_the_cache(service, folders):
    (cold, warm), oracle = (chat(service, "gemma", QUESTION).json() for _ in range(2)), Oracle(folders["gemma"])
    assert worst_error(oracle.model, dict(oracle.inputs(QUESTION)), cold) < 2e-4
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 and warm["choices"] == cold["choices"]


@pytest.mark.parametrize(("model", "variant"), [("experts", "gemma4 with experts"), ("hybrid", "qwen3.5")])
def test_logprobs_of_text_are_transformers(service, tmp_path, model, variant):
    family, config = FAMILIES[variant]
    answer, twin = chat(service, model, QUESTION[:1]).json(), make_checkpoint(tmp_path, family, **config)
    inputs = {"input_ids": torch.tensor([answer["prompt_token_ids"]])}
    assert worst_error(load_reference(twin), inputs, answer) < 2e-4


def test_a_tower_that_is_not_run_is_named_by_the_check_the_log_the_model_and_the_refusal(service, folders):
    refusal = chat(service, "experts", QUESTION)
    assert refusal.status_code == 400 and NOTICE in refusal.json()["error"]["message"]
    assert f"experts: {NOTICE}" in service.log
    check = service.operator.post("/api/models/check", json={"source": str(folders["experts"])}).json()
    assert check["servable"] and NOTICE in check["findings"]["unused_towers"]
    (model,) = (one for one in service.operator.get("/api/models").json()["data"] if one["name"] == "experts")
    assert NOTICE in model["replicas"][0]["unused_towers"]
