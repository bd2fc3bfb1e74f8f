"""Opens many streams at once, and reads each to its end."""

import asyncio
import json
import time

import httpx

from tests.benchmarks.batches import peak_memory, serving
from tests.checkpoints import make_checkpoint
from tests.e2e.service import PATIENCE, frozen

TOKENS = 200


def hold(folder, count):
    """The engine is held still until every stream has its headers, so all are open together."""
    with serving(folder / "data", make_checkpoint(folder / "tiny"), "--max-num-seqs", str(count)) as service:
        with frozen(engine := service.find("engine")):
            result = asyncio.run(_hold(service, count, engine))
        yield result | {"web_threads": (web := service.find("web")).num_threads(), "web_peak_mib": peak_memory(web)}


async def _hold(service, count, engine):
    all_open = asyncio.Barrier(count + 1)

    async def stream(seed):
        body = {"model": "m", "prompt": "Hello", "max_tokens": TOKENS, "ignore_eos": True, "seed": seed}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with client.stream("POST", "/v1/completions", json=body) as response:
            await all_open.wait()
            *_, usage, done = [b"", b"", *(await response.aread()).strip().split(b"\n\n")]
        return done == b"data: [DONE]" and json.loads(usage[6:])["usage"]["completion_tokens"] == TOKENS

    options = {"limits": httpx.Limits(max_connections=None), "timeout": PATIENCE, "trust_env": False}
    async with httpx.AsyncClient(base_url=service.url, headers=service.http.headers, **options) as client:
        start = time.perf_counter()
        streams = asyncio.gather(*map(stream, range(count)))
        await asyncio.wait_for(all_open.wait(), PATIENCE)
        opened = time.perf_counter()
        engine.resume()
        whole = sum(await streams)
    times = {"opening_s": round(opened - start, 1), "streaming_s": round(time.perf_counter() - opened, 1)}
    return {"streams": count, "errors": count - whole, **times}
