"""Times decoding in each of `SHAPES`, against the machine's limits and against the Transformers backend."""

import random
import statistics
import time
from unittest import mock

from engine.bench.cpu.limits import measure_limits
from engine.bench.gpu.plan import folder_with
from engine.bench.gpu.shapes import SHAPES, StepCosts
from engine.core import Engine
from engine.models.families import FAMILIES
from engine.types.config import EngineConfig
from engine.types.messages import EngineRequest, Prompt
from engine.types.params import SamplingParams

ROUNDS = 3
CROWD = 16
PROMPT_TOKENS, STEPS = 16, 16


def measure(_folder, names):
    """Yields each shape's medians over alternating rounds."""
    for name in names:
        costs, rounds = StepCosts(SHAPES[name]), []
        with folder_with(SHAPES[name]) as folder:
            config = EngineConfig(model=str(folder), device="cpu", load_format="dummy", max_model_len=1024)
            ours = Engine(config)
            with mock.patch.dict(FAMILIES, clear=True):
                backend = Engine(config)
        assert (ours.info.route, backend.info.route) == ("own", "general")
        for _ in range(ROUNDS):
            limits = measure_limits()
            one, crowd, theirs = step_seconds(ours, 1), step_seconds(ours, CROWD), step_seconds(backend, CROWD)
            least = max(costs.bytes_read(CROWD) / limits.bytes_per_second, costs.flops(CROWD) / limits.flops)
            rounds.append(
                {
                    "machine_gb_per_s": limits.bytes_per_second / 1e9,
                    "machine_gflops": limits.flops / 1e9,
                    "one_tokens_per_s": 1 / one,
                    "one_share": costs.bytes_read(1) / limits.bytes_per_second / one,
                    "crowd_tokens_per_s": CROWD / crowd,
                    "crowd_share": least / crowd,
                    "crowd_over_backend": theirs / crowd,
                }
            )
        del ours, backend
        medians = {key: round(statistics.median(one[key] for one in rounds), 2) for key in rounds[0]}
        yield {"shape": name, "billions": round(costs.parameters / 1e9, 2), **medians}


def step_seconds(engine, sequences):
    """Returns the median time of a step in which so many sequences decode."""
    for index in range(sequences):
        prompt = Prompt(tuple(random.choices(range(engine.info.vocab_size), k=PROMPT_TOKENS)))
        engine.add(
            EngineRequest(str(index), prompt, SamplingParams(temperature=0, max_tokens=STEPS + 1, ignore_eos=True))
        )
    seconds = []
    while engine.has_work:
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
