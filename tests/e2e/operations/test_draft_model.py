"""The service, with a draft model."""

import pytest

from tests.e2e.service import Service, wait_for
from tests.prometheus import Scrape

BODY = {"model": "tiny", "prompt": "Hello", "max_tokens": 60, "ignore_eos": True, "seed": 1, "logprobs": 2}


@pytest.mark.long
def test_a_draft_model_is_served_and_counted_and_a_bad_one_changes_nothing(service, checkpoint, tmp_path):
    expected = service.http.post("/v1/completions", json=BODY).json()["choices"]
    flags = [checkpoint, "--served-model-name", "tiny", "--speculative-config", f'{{"model": "./{checkpoint.name}"}}']
    with Service(tmp_path / "data", *flags, cwd=checkpoint.parent) as drafting:
        assert drafting.wait_until_ready().http.post("/v1/completions", json=BODY).json()["choices"] == expected
        key = drafting.manage("key", "create", "operator", "--operator").split()[-1]
        with drafting.client(key) as operator:
            counted = "vllm:spec_decode_num_accepted_tokens_total"
            wait_for(lambda: Scrape(operator.get("/metrics"))(counted), "accepted draft tokens")
            (model,) = operator.get("/api/models").json()["data"]
            assert model["speculative_config"] == {"model": str(checkpoint)}
            refusal = operator.patch(
                f"/api/models/{model['id']}", json={"speculative_config": {"model": str(tmp_path)}}
            )
            assert refusal.status_code == 400 and refusal.json()["error"]["param"] == "speculative_config"
