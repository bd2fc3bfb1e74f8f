"""Reads /metrics as Prometheus does, and runs promtool."""

import json
import subprocess

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.service import PATIENCE, ROOT

ALERTS = ROOT / "observability/alerts.yaml"
DASHBOARD = ROOT / "observability/dashboard.json"


class Scrape:
    """One response of /metrics. Calling it sums the samples of a name that have the given labels."""

    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.text = response.text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]

    def __call__(self, name, **labels):
        name = name if ":" in name else f"inference_{name}"
        values = [one.value for one in self.samples if one.name == name and labels.items() <= one.labels.items()]
        assert values, f"there is no {name} with {labels}"
        return sum(values)

    def series(self):
        """Returns each value by its series, in Prometheus's notation."""
        return dict(line.rsplit(" ", 1) for line in self.text.splitlines() if not line.startswith("#"))


def promtool(*arguments, text=None):
    """Returns its exit status and all that it printed."""
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True, timeout=PATIENCE)
    return done.returncode, done.stdout + done.stderr


def run_rule_tests(folder, tests):
    """Runs these cases of `promtool test rules` on our alerts, with a sample every minute."""
    (path := folder / "cases.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    status, said = promtool("test", "rules", path)
    assert status == 0, said


def dashboard_queries(model=".*"):
    """Returns every query of the dashboard, with its variables filled in as Grafana does."""
    targets = [target for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    return [target["expr"].replace("$model", model).replace("$__rate_interval", "5m") for target in targets]
