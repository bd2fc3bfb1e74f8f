"""Budgets and rate limits in two web processes and two nodes, whose clocks pass the end of a month."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.cluster import Cluster
from tests.e2e.service import wait_for

# Every process starts with this. Its clock all but stands in February's last second, until a file says since when it
# has been March.
CLOCK = """
import pathlib, time
from datetime import UTC, datetime, timedelta
from django.utils import timezone

def now():
    march, turned = datetime(2032, 3, 1, tzinfo=UTC), pathlib.Path(__file__).with_name("turned")
    if turned.exists():
        return march + timedelta(seconds=max(time.time() - turned.stat().st_mtime, 0))
    return march + timedelta(seconds=(time.time() - pathlib.Path(__file__).stat().st_mtime) / 1000 - 1)

timezone.now = now
"""
TEN_TOKENS = {"model": "tiny", "prompt": [5, 6], "max_tokens": 8, "ignore_eos": True}


@pytest.mark.long
def test_limits_and_the_turn_of_the_month_hold_across_two_web_processes(checkpoint, tmp_path, monkeypatch):
    (clock := tmp_path / "clock").mkdir()
    (clock / "sitecustomize.py").write_text(CLOCK)
    monkeypatch.setenv("PYTHONPATH", str(clock), prepend=os.pathsep)
    with Cluster(tmp_path, "--model", checkpoint, "--served-model-name", "tiny") as service:
        wait_for(lambda: len(service.ready_replicas()) == 2, "both nodes")
        operator = service.client(service.manage("key", "create", "a script", "--operator").strip())
        team = operator.post("/api/teams", json={"name": "search", "monthly_tokens": 100}).json()["id"]

        def key(**fields):
            return service.client(operator.post("/api/keys", json={"name": "app", **fields}).json()["key"])

        def burst(*apps):
            """Sends 24 requests at once, spread over the keys and the web processes, and counts how they end."""
            calls = [(app, url) for app in apps for url in (service.url, service.other_url)] * (12 // len(apps))
            with ThreadPoolExecutor(len(calls)) as pool:
                sent = pool.map(lambda call: call[0].post(f"{call[1]}/v1/completions", json=TEN_TOKENS), calls)
            return Counter(response.json().get("error", {}).get("code", "answered") for response in sent)

        def gauge():
            line = f'inference_budget_used_tokens{{id="{team}",kind="team",name="search"}} '
            texts = (operator.get(f"{url}/metrics").text for url in (service.url, service.other_url))
            return {float(text.split(line)[1].split()[0]) for text in texts}

        members, alone, limited = [key(team=team) for _ in range(3)], key(monthly_tokens=50), key(requests_per_minute=2)
        assert burst(limited) == {"answered": 2, "rate_limit_exceeded": 22}
        for _ in ("February", "March"):
            assert gauge() == {0}
            assert burst(*members) == {"answered": 10, "insufficient_quota": 14}
            assert burst(alone) == {"answered": 5, "insufficient_quota": 19}
            assert gauge() == {100}
            (clock / "turned").exists() or (clock / "turned").touch()
        days = operator.get(f"/api/usage?since=&by=day&team={team}").json()["data"]
        assert [(day["day"], day["completion_tokens"]) for day in days] == [("2032-02-29", 80), ("2032-03-01", 80)]
        assert "Traceback" not in service.log
