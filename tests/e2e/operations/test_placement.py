"""Models that load on demand, take turns and move between nodes, in the real service."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import make_checkpoint
from tests.e2e.cluster import NODES, Cluster
from tests.e2e.many_models import LIMIT, ROOM, ManyModels
from tests.e2e.service import CREDENTIALS, Service, events, frozen, wait_for

GIB = 2**30
BODY = {"prompt": "Hello", "max_tokens": 20, "seed": 1, "ignore_eos": True}


def as_operator(service):
    return service.client(service.manage("key", "create", "deploy", "--operator").strip())


def answer(service, name, **changes):
    response = service.http.post("/v1/completions", json=BODY | {"model": name} | changes)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def test_two_models_share_the_room_of_one(checkpoint, tmp_path):
    other = make_checkpoint(tmp_path / "other", seed=1)
    flags = ["--model", checkpoint, "--model", other, "--served-model-name", "a", "b", "--on-demand", "--label", "x"]
    with Service(tmp_path / "data", *flags, **CREDENTIALS, INFERENCE_NODE_MEMORY_BYTES=str(GIB)) as service:
        operator = as_operator(service.wait_until_ready())
        assert [(one["id"], one["ready"]) for one in service.http.get("/v1/models").json()["data"]] == [
            ("a", False),
            ("b", False),
        ]
        assert service.http.post("/tokenize", json={"model": "a", "prompt": "Hello"}).json()["count"]
        sampled, engine = answer(service, "a"), service.find("engine")
        assert "workers.ipc.engine_launcher" in engine.parent().cmdline()

        changed = operator.patch("/api/models/1", json={"temperature": 0, "node_labels": ["x"]}).json()
        assert (greedy := answer(service, "a")) == answer(service, "a", temperature=0) != sampled
        assert changed["node_labels"] == ["x"] and service.find("engine") == engine

        long = BODY | {"model": "a", "max_tokens": 1000, "stream": True}
        with ThreadPoolExecutor() as pool, service.http.stream("POST", "/v1/completions", json=long) as response:
            first = next(chunks := events(response))
            with frozen(engine):
                waiting = pool.submit(answer, service, "b")
                service.sql("UPDATE registry_replica SET ready_at = '2000-01-01 00:00:00'")  # so its turn is over
                wait_for(lambda: operator.get("/api/models/1").json()["state"] == "draining", "the eviction")
                assert service.find("engine") == engine
            assert list(chunks)[-1] == "[DONE]" and waiting.result() != sampled
        assert service.stored(first["id"])["attempts"] == 1 and "Unloading a: b needs its room." in service.log

        assert answer(service, "a") == greedy
        operator.patch("/api/models/1", json={"idle_seconds": 0})
        wait_for(lambda: operator.get("/api/models/1").json()["state"] == "unloaded", "the idle model to go")
        assert service.http.get("/v1/models/a").json()["max_model_len"] == 65536 and service.is_ready("a")
        assert "Traceback" not in service.log


@pytest.mark.long
@pytest.mark.parametrize("strikes", [False, True], ids=["calm", "chaos"])
def test_ten_models_on_a_node_with_room_for_three(tmp_path, pytestconfig, strikes):
    with Service(tmp_path / "data", **CREDENTIALS, INFERENCE_NODE_MEMORY_BYTES=str(LIMIT)) as service:
        models = ManyModels(service, as_operator(service), tmp_path, pytestconfig.getoption("--chaos-seed"))
        print(json.dumps(figures := models.run(pytestconfig.getoption("--placement-seconds"), strikes=strikes)))
        assert figures["peaks"]["engines"] == ROOM and figures["batch_rows"]
        assert any(name.startswith("killed") for name in figures) == strikes
        assert "Traceback" not in service.log


@pytest.mark.long
def test_on_two_nodes_each_model_lands_where_it_fits_and_moves_when_its_node_dies(checkpoint, tmp_path):
    small, large = NODES
    with Cluster(tmp_path, memory={small: 2 * GIB, large: 6 * GIB}) as cluster:
        operator = as_operator(cluster)

        def names():
            nodes = cluster.sql("SELECT labels, name FROM registry_node")
            return {name: json.loads(labels)[0] for labels, name in nodes}

        def places():
            models = operator.get("/api/models").json()["data"]
            assert not any(replica["state"] == "failed" for model in models for replica in model["replicas"][:1])
            ready = {one["name"]: [r["node"] for r in one["replicas"] if r["state"] == "ready"] for one in models}
            return {name: sorted(labels[node] for node in nodes) for name, nodes in ready.items()}

        labels = wait_for(lambda: len(found := names()) == 2 and found, "both nodes")
        settings = {
            "labelled": {"node_labels": [small]},
            "large": {"kv_cache_memory_bytes": 2 * GIB},
            "anywhere": {"min_replicas": 1},
        }
        for name, own in settings.items():
            model = {"name": name, "source": str(checkpoint), "kv_cache_memory_bytes": 2**26} | own
            assert operator.post("/api/models", json=model).status_code == 201
            wait_for(lambda name=name: places()[name], name)
        assert places() == {"labelled": [small], "large": [large], "anywhere": [large]}
        expected = answer(cluster, "anywhere")

        cluster.parts[large].kill()
        assert answer(cluster, "anywhere") == expected
        model = next(one for one in operator.get("/api/models").json()["data"] if one["name"] == "large")
        assert "doesn't fit" in model["waiting_reason"]

        cluster.start(large)
        wait_for(lambda: cluster.is_ready("large"), "the large node's model")
        assert names() == labels and places() == {"labelled": [small], "large": [large], "anywhere": [small]}
