"""Runs a workload on an engine in this process, with as many requests open at once as its clients would have."""

import time
from collections import deque
from collections.abc import Sequence

from engine.bench.workloads import Outcome, Workload
from engine.chat.prompts import PromptBuilder
from engine.core import Engine
from engine.types.config import EngineConfig
from engine.types.lora import LoraAdapter
from engine.types.messages import EngineRequest
from engine.types.params import SamplingParams


class LocalEngine:
    """An engine in this process, as a benchmark's target."""

    def __init__(self, config: EngineConfig) -> None:
        self._engine = Engine(config)
        self._prompts = PromptBuilder(self._engine.info)

    def run(self, workload: Workload, loras: Sequence[LoraAdapter | None] = (None,)) -> list[Outcome]:
        """Runs a workload, whose requests take these adapters in turn."""
        waiting, outcomes = deque(enumerate(workload.jobs)), []
        started: dict[str, tuple[float, int]] = {}
        first_token: dict[str, float] = {}
        while waiting or self._engine.has_work:
            while waiting and len(started) < workload.concurrency:
                number, job = waiting.popleft()
                now, prompt = time.perf_counter(), self._prompts.from_text(job.prompt)
                params = SamplingParams(temperature=0, max_tokens=job.max_tokens, ignore_eos=True)
                started[str(number)] = now, len(prompt.token_ids)
                self._engine.add(EngineRequest(str(number), prompt, params, lora=loras[number % len(loras)]))
            for delta in self._engine.step():
                first = first_token.setdefault(delta.request_id, time.perf_counter())
                if delta.finish_reason:
                    start, prompt_tokens = started.pop(delta.request_id)
                    outcomes.append(Outcome(first - start, prompt_tokens, delta.offset + len(delta.token_ids)))
        return outcomes
