"""Two web processes and two nodes, on PostgreSQL, a shared Redis and an S3 server."""

import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest

from inference_site.api.schema.views import document
from tests.batch_files import ended, jsonl, submit
from tests.e2e.api.test_batches import *  # noqa: F403 (they run here too)
from tests.e2e.asking import fitting
from tests.e2e.chaos import LONG_RUN, Chaos
from tests.e2e.cluster import Cluster
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import ROOT, wait_for
from tests.media import data_url, encoded, picture

SHORT = {"model": "tiny", "prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
SPECIAL = re.compile("x-request-id|x-ratelimit-|retry-after")
IN_PROCESS = [
    "inference_site/accounts/test_teams",
    "inference_site/jobs/test_jobs",
    "inference_site/jobs/test_migration",
    "inference_site/jobs/test_waiter",
    "inference_site/batches/test_batches",
    "inference_site/jobs/test_limits",
    "inference_site/metrics/test_counting",
    "inference_site/test_usage",
    "workers/test_claims",
]


@pytest.fixture(scope="module")
def shared_service(checkpoint, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), "--model", checkpoint, "--served-model-name", "tiny") as cluster:
        wait_for(lambda: len(cluster.ready_replicas()) == 2, "both nodes")
        yield cluster


def test_the_job_and_batch_suites_pass_on_postgresql(service):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        *(f"tests/{name}.py" for name in IN_PROCESS),
    ]
    env = os.environ | {"TESTS_DATABASE_URL": service.env["DATABASE_URL"]}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_what_one_web_process_stored_in_the_bucket_another_serves_and_removes(service):
    content = encoded(picture(20, 10))
    file = service.sdk.files.create(file=("a.png", content), purpose="vision")
    bucket = f"{service.env['AWS_ENDPOINT_URL']}/bucket"
    assert file.id in httpx.get(bucket, trust_env=False).text
    assert service.http.get(f"{service.other_url}/v1/files/{file.id}/content").content == content
    part = {"type": "image_url", "image_url": {"url": data_url(content)}}
    chat = {"model": "tiny", "messages": [{"role": "user", "content": [part]}]}
    assert "only text" in service.http.post("/v1/chat/completions", json=chat).json()["error"]["message"]
    service.http.delete(f"{service.other_url}/v1/files/{file.id}")
    wait_for(lambda: not any(name in httpx.get(bucket, trust_env=False).text for name in (file.id, "media/")))
    assert not list(service.folder.glob("*/storage"))


def test_two_web_processes_hold_a_key_to_one_limit_and_report_the_same_metrics(service):
    operator = service.client(service.manage("key", "create", "a script", "--operator").strip())
    limits = {"name": "limited", "concurrent_requests": 3, "requests_per_minute": 100, "tokens_per_minute": 10**6}
    app, urls = service.client(operator.post("/api/keys", json=limits).json()["key"]), [service.url, service.other_url]
    with ThreadPoolExecutor(12) as pool:
        body = ENDLESS | {"background": True}
        responses = list(pool.map(lambda url: app.post(f"{url}/v1/completions", json=body), urls * 6))
    admitted, refused = ([r for r in responses if r.status_code == status] for status in (202, 429))
    for response in admitted:
        app.post(f"/v1/requests/{response.json()['id']}/cancel")
    assert (len(admitted), len(refused)) == (3, 9)
    for response in refused:
        assert fitting("Error", response.json())["error"]["code"] == "rate_limit_exceeded"
        described = document()["paths"]["/v1/completions"]["post"]["responses"]["429"]["headers"]
        assert {name.lower() for name in described} == {name for name in response.headers if SPECIAL.match(name)}

    wait_for(lambda: not service.sql("SELECT id FROM jobs_request WHERE finished_at IS NULL"), "their ends")
    for url in urls:
        operator.get(f"{url}/metrics")  # which writes that process's counts of errors
    counters = [re.findall(r"^inference_\w+_total.*", operator.get(f"{url}/metrics").text, re.M) for url in urls]
    [(cancelled,)] = service.sql("SELECT COUNT(*) FROM jobs_request WHERE status = 'cancelled' AND model_name = 'tiny'")
    assert counters[0] == counters[1]
    assert f'inference_requests_total{{model="tiny",status="cancelled"}} {cancelled}.0' in counters[0]
    assert 'inference_api_errors_total{code="rate_limit_exceeded",model="tiny",status="429"} 9.0' in counters[0]


def test_requests_go_to_the_node_with_the_most_room(service):
    def start():
        request_id = service.http.post("/v1/completions", json=ENDLESS | {"background": True}).json()["id"]
        wait_for(lambda: request_id in placed())

    def placed():
        return dict(service.sql("SELECT id, replica_id FROM jobs_request WHERE status = 'running'"))

    def cancel(replicas):
        for request_id in [pk for pk, replica in placed().items() if replica in replicas]:
            service.http.post(f"/v1/requests/{request_id}/cancel")
            service.wait_until_finished(request_id)

    first, second = service.ready_replicas()
    try:
        for _ in range(6):
            start()
        cancel([first])
        busy = len(placed())
        for _ in range(busy):
            start()
        assert Counter(placed().values())[first] >= busy - 1 >= 1
    finally:
        cancel([first, second])


def test_with_the_database_down_new_work_gets_a_503_and_accepted_work_waits(service):
    replicas, batch = service.ready_replicas(), submit(service.sdk, jsonl([SHORT] * 300))
    wait_for(lambda: service.sql(f"SELECT id FROM jobs_request WHERE batch_id = '{batch.id}' AND attempt = 1"))
    with psycopg.connect(service.env["DATABASE_URL"], dbname="template1", autocommit=True) as control:
        control.execute("ALTER DATABASE postgres ALLOW_CONNECTIONS false")
        try:
            control.execute("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = 'postgres'")
            refusals = [service.http.post("/v1/completions", json=SHORT), service.http.get("/v1/batches")]
        finally:
            control.execute("ALTER DATABASE postgres ALLOW_CONNECTIONS true")
    assert [(r.status_code, r.json()["error"]["code"]) for r in refusals] == [(503, "database_unavailable")] * 2
    batch = ended(service.sdk, batch)
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (300, 2400)
    assert service.ready_replicas() == replicas


def test_chaos(service, pytestconfig):
    kills = pytestconfig.getoption("--chaos-kills")
    victims = [*LONG_RUN, "leaving node"] if kills else ["worker + web", "redis"]
    Chaos(service, pytestconfig.getoption("--chaos-seed")).run(victims, kills or len(victims))
