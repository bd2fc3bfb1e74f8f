"""Adapters from the command line, across crashes and restarts, and on two nodes."""

import json

import pytest

from tests.adapters import make_adapter
from tests.e2e.asking import answer
from tests.e2e.cluster import Cluster
from tests.e2e.service import CREDENTIALS, Service, events, manage, wait_for
from tests.hub import REPOSITORY, hub_server

pytestmark = pytest.mark.long

LONG = {"prompt": "Hello", "max_tokens": 3000, "ignore_eos": True, "seed": 1}
SHORT = LONG | {"max_tokens": 20}


def text_of(service, body):
    return answer(service, body)["choices"][0]["text"]


def test_the_command_lines_adapters_outlive_crashes_and_one_from_the_hub_keeps_its_commit(checkpoint, tmp_path):
    for seed, name in enumerate(("a", "b")):
        make_adapter(checkpoint, tmp_path / name, seed=seed)
    refused = manage(
        "serve", checkpoint, "--lora-modules", f"x={checkpoint}", "--port", 0, "--data-dir", tmp_path / "no"
    )
    assert refused.returncode and "--lora-modules: x can't be served" in refused.stderr
    modules = [f"a={tmp_path / 'a'}", json.dumps({"name": "b", "path": REPOSITORY, "base_model_name": "any"})]
    flags = [checkpoint, "--enable-lora", "--max-loras", "1", "--lora-modules", *modules]
    with hub_server(tmp_path / "cache") as hub:
        hub.push(tmp_path / "b")
        with Service(tmp_path / "data", *flags, **CREDENTIALS, **hub.variables) as service:
            expected = text_of(service.wait_until_ready(), LONG | {"model": "a"})
            with service.http.stream("POST", "/v1/completions", json=LONG | {"model": "a", "stream": True}) as running:
                chunks = events(running)
                first = next(chunks)
                service.find("engine").kill()
                other = text_of(service, SHORT | {"model": "b"})
                *rest, _ = chunks
            assert "".join(chunk["choices"][0]["text"] for chunk in (first, *rest)) == expected
            assert service.sql(f"SELECT attempt FROM jobs_request WHERE id = '{first['id']}'")[0][0] > 1
            hub.push(tmp_path / "a")
            service.process.terminate()
            service.start_again()
            assert text_of(service.wait_until_ready(), SHORT | {"model": "b"}) == other
            (row,) = service.sql("SELECT id FROM registry_adapter WHERE name = 'b'")
            with service.client(service.manage("key", "create", "deploy", "--operator").strip()) as operator:
                assert operator.patch(f"/api/adapters/{row[0]}", json={}).json()["found"]["revision"] == hub.main
            assert text_of(service, SHORT | {"model": "b"}) == text_of(service, SHORT | {"model": "a"}) != other


def test_each_node_checks_and_serves_an_adapter(checkpoint, tmp_path):
    make_adapter(checkpoint, tmp_path / "a")
    with Cluster(tmp_path / "cluster", "--model", checkpoint) as cluster:
        wait_for(lambda: len(cluster.ready_replicas()) == 2, "both nodes")
        with cluster.client(cluster.manage("key", "create", "deploy", "--operator").strip()) as operator:
            operator.post("/api/adapters", json={"name": "a", "source": str(tmp_path / "a")}).raise_for_status()
        assert cluster.sql("SELECT count(DISTINCT node) FROM registry_check") == [(2,)]
        texts, used = set(), "SELECT count(DISTINCT replica_id) FROM jobs_request"
        wait_for(lambda: texts.add(text_of(cluster, SHORT | {"model": "a"})) or cluster.sql(used) == [(2,)], "both")
        assert len(texts) == 1
