"""The service, with a model that is split over two ranks."""

import signal

import psutil
import pytest

from tests.e2e.service import Service, events, frozen, is_running, wait_for

pytestmark = pytest.mark.long

BODY = {"model": "tiny", "prompt": "Hello", "max_tokens": 400, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def split(checkpoint, tmp_path_factory):
    with Service(
        tmp_path_factory.mktemp("split") / "data", checkpoint, "--served-model-name", "tiny", "-tp", "2"
    ) as one:
        yield one


def ranks_of(service):
    listed = [psutil.Process(one["pid"]) for one in service.wait_until_ready().processes() if one["role"] == "engine"]
    leader, follower = sorted(listed, key=lambda process: process.parent() in listed)
    return leader, follower


@pytest.mark.parametrize(("rank", "number"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_stream_outlives_either_rank_and_none_is_left_behind(split, rank, number):
    ranks = ranks_of(split)
    text = split.http.post("/v1/completions", json=BODY).json()["choices"][0]["text"]
    with split.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
        first = next(chunks := events(response))
        with frozen(ranks[1 - rank]):  # so that it doesn't finish first
            ranks[rank].send_signal(number)
        *rest, done = chunks
    assert done == "[DONE]" and "".join(chunk["choices"][0]["text"] for chunk in [first, *rest]) == text
    assert split.stored(first["id"])["attempts"] > 1
    wait_for(lambda: not any(map(is_running, ranks)))


def test_an_idle_replica_is_replaced_when_it_loses_a_rank(split):
    leader, follower = ranks_of(split)
    follower.terminate()
    wait_for(lambda: not is_running(leader) and "Rank 1 was killed by signal 15" in split.log)
    assert split.http.post("/v1/completions", json=BODY).status_code == 200
