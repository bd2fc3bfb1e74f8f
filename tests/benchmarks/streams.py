"""Opens many streams at once and reads each to its end, and then freezes Redis. Quick routes are timed throughout."""

import asyncio
import json
import multiprocessing
import resource
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.benchmarks.batches import peak_memory, serving
from tests.checkpoints import make_checkpoint
from tests.e2e.service import PATIENCE, frozen, is_running, wait_for

TOKENS = 200
QUICK_ROUTES = {"health": "/health", "models": "/v1/models"}
FROZEN_STREAMS = 100
MAX_SEQS = 1024


def hold(folder, count):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    flags, env = ("--max-num-seqs", str(min(count, MAX_SEQS))), {"INFERENCE_MAX_QUEUE": str(max(count, FROZEN_STREAMS))}
    with serving(folder / "data", make_checkpoint(folder / "tiny"), *flags, **env) as service:
        result = asyncio.run(_hold(service, count))
        yield result | {"web_threads": (web := service.find("web")).num_threads(), "web_peak_mib": peak_memory(web)}
        yield asyncio.run(_freeze_redis(service))


async def _hold(service, count):
    """The engine is held still until every request is stored, and as many as it can run have their headers."""

    def all_are_open():
        stored = service.sql("SELECT count(*) FROM jobs_request") == [(count,)]
        return stored and sum(stream.done() for stream in streams) >= min(count, MAX_SEQS)

    with frozen(service.find("engine")), _timing_quick_routes(service, "opening") as opening:
        start = time.perf_counter()
        streams = [asyncio.create_task(_open(service, seed)) for seed in range(count)]
        await asyncio.to_thread(wait_for, all_are_open, "the streams to open")
        opening["opening_s"] = round(time.perf_counter() - start, 1)
    with _timing_quick_routes(service, "streaming") as streaming:
        start = time.perf_counter()
        whole = sum(await asyncio.gather(*map(_is_whole, streams)))
        streaming["streaming_s"] = round(time.perf_counter() - start, 1)
    return {"streams": count, "errors": count - whole, **opening, **streaming}


async def _freeze_redis(service):
    """Streams are opened while it is frozen, and read once `serve` has replaced it."""
    with _timing_quick_routes(service, "frozen") as times, frozen(redis := service.find("redis")):
        start = time.perf_counter()
        streams = [asyncio.create_task(_open(service, seed)) for seed in range(FROZEN_STREAMS)]
        await asyncio.to_thread(wait_for, lambda: not is_running(redis), "Redis to be replaced")
        times["replaced_after_s"] = round(time.perf_counter() - start, 1)
        whole = sum(await asyncio.gather(*map(_is_whole, streams)))
    return {"streams_with_redis_frozen": FROZEN_STREAMS, "errors": FROZEN_STREAMS - whole, **times}


async def _open(service, seed):
    """On a bare socket, since an HTTP library would take longer over each than the service does."""
    body = {"model": "m", "prompt": "Hello", "max_tokens": TOKENS, "ignore_eos": True, "seed": seed}
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    head = ["POST /v1/completions HTTP/1.1", "Host: benchmark", "Connection: close"]
    head += [f"Authorization: Bearer {service.key}", f"Content-Length: {len(content)}"]
    reader, writer = await asyncio.open_connection(service.http.base_url.host, service.http.base_url.port)
    writer.write("\r\n".join([*head, "", content]).encode())
    await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), PATIENCE)
    return reader, writer


async def _is_whole(stream):
    reader, writer = await stream
    rest = await reader.read()
    writer.close()
    return b"data: [DONE]" in rest and b'"completion_tokens":%d,' % TOKENS in rest


@contextmanager
def _timing_quick_routes(service, phase):
    """Yields a dict, which gets each route's worst time. Another process asks, since this one is busy."""
    context, times = multiprocessing.get_context("fork"), {}
    stop, (ours, theirs) = context.Event(), context.Pipe()
    asker = context.Process(target=_ask_until, args=(service.url, service.key, stop, theirs), daemon=True)
    asker.start()
    ours.recv()
    yield times
    stop.set()
    times |= {f"{phase}_{name}_worst_s": round(seconds, 2) for name, seconds in ours.recv().items()}
    asker.join()


def _ask_until(url, key, stop, pipe):
    """Each time on a new connection, as a load balancer does."""
    worst = defaultdict(float)

    def ask(name):
        while not stop.wait(0.05):
            start = time.perf_counter()
            client.get(QUICK_ROUTES[name]).raise_for_status()
            worst[name] = max(worst[name], time.perf_counter() - start)

    options = {"limits": httpx.Limits(max_keepalive_connections=0), "timeout": PATIENCE, "trust_env": False}
    headers = {"Authorization": f"Bearer {key}"}
    with httpx.Client(base_url=url, headers=headers, **options) as client, ThreadPoolExecutor() as threads:
        pipe.send("ready")
        list(threads.map(ask, QUICK_ROUTES))
    pipe.send(dict(worst))
