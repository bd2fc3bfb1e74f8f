"""Runs a workload against any server that streams OpenAI's completions."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from engine.bench.workloads import BenchmarkError, BenchRequest, Outcome, Workload

TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class RemoteServer:
    """An OpenAI-compatible server, as a benchmark's target."""

    url: str
    model: str
    key: str

    def run(self, workload: Workload) -> list[Outcome]:
        with ThreadPoolExecutor(workload.concurrency) as clients:
            try:
                return list(clients.map(self._stream, workload.jobs))
            except HTTPError as error:
                raise BenchmarkError(f"{error.url} answered {error.code}: {error.read(500)!r}") from error
            except (OSError, ValueError) as error:
                raise BenchmarkError(f"{self.url} can't be benchmarked: {error}") from error

    def _stream(self, job: BenchRequest) -> Outcome:
        body = {"model": self.model, **job._asdict(), "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        address = self.url.rstrip("/").removesuffix("/v1") + "/v1/completions"
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        start, first_token, usage = time.perf_counter(), None, None
        with urlopen(Request(address, json.dumps(body).encode(), headers), timeout=TIMEOUT_SECONDS) as response:
            for line in response:
                if not (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                    continue
                event = json.loads(data)
                if "error" in event:
                    raise BenchmarkError(f"The stream failed: {event['error']}")
                if first_token is None and event.get("choices"):
                    first_token = time.perf_counter() - start
                usage = event.get("usage") or usage
        if first_token is None or usage is None:
            raise BenchmarkError(f"{address} sent no tokens or no usage.")
        return Outcome(first_token, usage["prompt_tokens"], usage["completion_tokens"])
