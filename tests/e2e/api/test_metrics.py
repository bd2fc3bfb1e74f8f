"""/metrics of a real service, as promtool and the dashboards read it."""

import re

import pytest

from tests.e2e.conftest import ENDLESS
from tests.e2e.service import events, wait_for
from tests.prometheus import ALERTS, Scrape, dashboard_queries, promtool, run_rule_tests

TOKENS = 12
BODY = {"model": "tiny", "prompt": [5, 6, 7], "max_tokens": TOKENS, "ignore_eos": True, "n": 2}
# What the queries of vLLM's dashboards select, and how much one request with that body adds. None is any amount.
VLLM = {
    "prompt_tokens_total": 3,
    "generation_tokens_total": 2 * TOKENS,
    "request_success_total": 2,
    "request_prompt_tokens_sum": 3,
    "request_generation_tokens_sum": 2 * TOKENS,
    "request_max_num_generation_tokens_sum": TOKENS,
    "iteration_tokens_total_count": None,
    "inter_token_latency_seconds_sum": None,
    "e2e_request_latency_seconds_sum": None,
    "time_to_first_token_seconds_sum": None,
    "request_time_per_output_token_seconds_sum": None,
    "request_queue_time_seconds_sum": None,
    "request_prefill_time_seconds_sum": None,
    "request_decode_time_seconds_sum": None,
}


@pytest.fixture(scope="module")
def scrape(shared_service):
    scraper = shared_service.client(shared_service.manage("key", "create", "prometheus", "--metrics-only").strip())
    return lambda: Scrape(scraper.get("/metrics"))


def test_vllms_dashboards_and_ours_find_what_a_request_did(service, scrape, tmp_path):
    def gained(name):
        return after(f"vllm:{name}", model_name="tiny") - before(f"vllm:{name}", model_name="tiny")

    wait_for(lambda: not service.sql("SELECT id FROM jobs_request WHERE finished_at IS NULL"), "other tests' work")
    before = scrape()
    assert service.http.post("/v1/completions", json=BODY).status_code == 200
    assert service.client("wrong").get("/v1/models").status_code == 401
    gaps = "inter_token_seconds_count"
    after = wait_for(lambda: (now := scrape())(gaps) >= before(gaps) + 2 * (TOKENS - 1) and now, "the engine's steps")
    for name, amount in VLLM.items():
        assert gained(name) > 0 if amount is None else gained(name) == amount, name
    phases = sum(gained(f"request_{phase}_time_seconds_sum") for phase in ("queue", "prefill", "decode"))
    assert phases == pytest.approx(gained("e2e_request_latency_seconds_sum"), abs=1e-4)

    first = before.series()
    series = [{"series": name, "values": f"{first.get(name, 0)} {value}"} for name, value in after.series().items()]
    has_data = {"eval_time": "1m", "exp_samples": [{"value": 1}]}
    checks = [{"expr": f"count(({query}) >= 0) > bool 0", **has_data} for query in dashboard_queries()]
    run_rule_tests(tmp_path, [{"interval": "1m", "input_series": series, "promql_expr_test": checks}])


def test_promtool_objects_only_to_vllms_names_and_the_alerts_use_none_that_is_missing(service, scrape):
    now = scrape()
    _, said = promtool("check", "metrics", text=now.text)
    assert said and all(line.startswith("vllm:") for line in said.splitlines()), said
    ours = "".join(line for line in now.text.splitlines(keepends=True) if "vllm:" not in line)
    assert promtool("check", "metrics", text=ours) == (0, "")
    assert set(re.findall(r"inference_\w+", ALERTS.read_text())) <= {sample.name for sample in now.samples}


def test_a_workers_refusal_and_an_error_within_a_stream_are_counted_and_are_not_our_failures(service, scrape):
    before = scrape()
    assert service.http.post("/v1/completions", json=BODY | {"prompt": [10**8]}).status_code == 400
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        request_id = next(stream := events(response))["id"]
        wait_for(lambda: scrape()("vllm:num_requests_running", model_name="tiny"), "the load")
        service.http.post(f"/v1/requests/{request_id}/cancel")
        assert list(stream)[-1]["error"]["code"] == "request_cancelled"
    after = scrape()

    def gained(name, status):
        def count(scraped):
            wanted = {"model": "tiny", "status": status}.items()
            return sum(one.value for one in scraped.samples if one.name == name and wanted <= one.labels.items())

        return count(after) - count(before)

    assert [gained("inference_requests_total", status) for status in ("refused", "failed")] == [1, 0]
    assert [gained("inference_api_errors_total", status) for status in ("400", "409")] == [1, 1]
