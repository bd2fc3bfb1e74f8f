"""The shipped alert rules, judged by promtool."""

import pytest
import yaml

from tests.prometheus import ALERTS, promtool, run_rule_tests

RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
UP, WANTED = 'up{job="inference"}', 'inference_replicas_wanted{model="m"}'
READY, FAILING = (f'inference_replicas{{model="m", state="{state}"}}' for state in ("ready", "failed"))
COMPLETED, FAILED, REFUSED = (
    f'inference_requests_total{{model="m", status="{status}"}}' for status in ("completed", "failed", "refused")
)
FULL, LIMITED = (
    f'inference_api_errors_total{{model="m", status="429", code="{code}"}}'
    for code in ("queue_full", "rate_limit_exceeded")
)
QUICK, FAIR, SLOW, ALL = (
    f'inference_first_token_seconds_bucket{{model="m", le="{bound}"}}' for bound in (1.0, 25.0, 50.0, "+Inf")
)
ZERO, ONE, FEW, MOST, MANY = "0x30", "1x30", "0+1x30", "0+99x30", "0+100x30"  # half an hour of each

# For each alert: series on which it fires after half an hour, and series on which it doesn't.
CASES = {
    "InferenceUnreachable": ([{UP: ZERO}, {WANTED: ONE}], [{UP: ONE}, {UP: "1x29 0"}]),
    "InferenceModelDown": (
        [{READY: ZERO, WANTED: ONE}],
        [{READY: ONE, WANTED: ONE}, {READY: ZERO, WANTED: ZERO}, {READY: "1x20 0x9", WANTED: ONE}],
    ),
    "InferenceReplicaFailing": ([{FAILING: ONE, READY: ONE}], [{FAILING: ZERO}, {FAILING: "0x29 1"}]),
    "InferenceRequestsFailing": (
        [{COMPLETED: MANY, FAILED: "0+10x30"}, {FAILED.replace('model="m", ', ""): FEW}],
        [{COMPLETED: MANY, FAILED: FEW}, {COMPLETED: FEW, FAILED: ZERO, REFUSED: MANY}, {COMPLETED: ONE, FAILED: ONE}],
    ),
    "InferenceQueueFull": ([{FULL: FEW}], [{FULL: ONE, LIMITED: MANY}, {FULL: "0x26 9x3"}]),
    "InferenceSlowFirstToken": (
        [{QUICK: FEW, FAIR: FEW, SLOW: MANY, ALL: MANY}],
        [{QUICK: MOST, FAIR: MOST, SLOW: MANY, ALL: MANY}, dict.fromkeys((QUICK, FAIR, SLOW, ALL), ZERO)],
    ),
}


def test_the_rules_are_valid():
    status, said = promtool("check", "rules", ALERTS)
    assert (status, f"{len(CASES)} rules found" in said) == (0, True), said


@pytest.mark.parametrize("alert", RULES)
def test_an_alert_fires_when_it_should_and_only_then(alert, tmp_path):
    def case(series, firing):
        count = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": count, "eval_time": "30m", "exp_samples": [{"value": firing}]}],
        }

    fires, rests = CASES[alert]
    run_rule_tests(tmp_path, [*(case(series, 1) for series in fires), *(case(series, 0) for series in rests)])
