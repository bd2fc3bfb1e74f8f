"""`serve` replaces a Redis that has stopped answering, and nothing is lost meanwhile."""

from tests.e2e.service import events, frozen, is_running, wait_for

BODY = {"model": "tiny", "prompt": "Hello", "max_tokens": 800, "ignore_eos": True, "temperature": 0}


def test_a_frozen_redis_is_replaced_and_its_streams_are_whole(service):
    engine, redis = service.find("engine", "tiny"), service.find("redis")
    with service.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
        with frozen(engine):  # so that the stream is still running
            redis.suspend()
        late = service.http.post("/v1/completions", json=BODY | {"background": True}).json()
        assert [service.http.get(route).status_code for route in ("/health", "/v1/models")] == [200, 200]
        wait_for(lambda: not is_running(redis), "the frozen Redis to be ended")
        *chunks, done = events(response)
    (choice,) = service.wait_until_finished(late["id"])["response"]["choices"]
    assert (done, "".join(chunk["choices"][0]["text"] for chunk in chunks)) == ("[DONE]", choice["text"])
    assert service.wait_until_ready().find("redis").pid != redis.pid
    assert "The redis process hasn't answered" in service.log
