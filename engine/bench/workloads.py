"""The standard workloads, and the figures that every way of running them reports."""

import random
import statistics
from dataclasses import dataclass
from typing import NamedTuple

# Common enough to be one token each in nearly any vocabulary, so a word count is a token count.
WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work number night point home water room mother area money "
    "story fact month book eye job word business side kind head house service friend father power hour game line end"
).split()


class BenchRequest(NamedTuple):
    """One request of a workload. Its fields are named as in a completions body."""

    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    """Requests to run, of which `concurrency` are open at once."""

    concurrency: int
    jobs: list[BenchRequest]


class Outcome(NamedTuple):
    """What was measured of one request."""

    first_token_seconds: float
    prompt_tokens: int
    output_tokens: int


class BenchmarkError(Exception):
    """The run can't give a fair figure."""


def workloads(seed: int) -> dict[str, Workload]:
    """Returns the workloads by name.

    The seed picks the words, so a new one defeats a prefix cache; lengths are fixed.
    """
    words, sizes = random.Random(seed), random.Random(0)

    def text(length: int) -> str:
        return " ".join(words.choices(WORDS, k=length))

    prefix = text(1024)
    return {
        "warm-up": Workload(2, [BenchRequest(text(16), 8) for _ in range(2)]),
        "single": Workload(1, [BenchRequest(text(128), 128) for _ in range(3)]),
        "mixed": Workload(16, [BenchRequest(text(sizes.randint(32, 256)), sizes.randint(32, 128)) for _ in range(32)]),
        "prefix": Workload(16, [BenchRequest(f"{prefix} {text(32)}", 32) for _ in range(32)]),
    }


def summarise(workload: Workload, outcomes: list[Outcome], seconds: float) -> dict[str, float]:
    """Returns a run's figures. Raises `BenchmarkError` if it generated fewer or more tokens than were asked for."""
    asked, got = sum(job.max_tokens for job in workload.jobs), sum(outcome.output_tokens for outcome in outcomes)
    if got != asked:
        raise BenchmarkError(f"Asked for {asked} tokens and got {got}. The server must honour ignore_eos.")
    return {
        "tokens_per_s": round(got / seconds, 1),
        "first_token_ms": round(1000 * statistics.median(outcome.first_token_seconds for outcome in outcomes)),
        "prompt_tokens": sum(outcome.prompt_tokens for outcome in outcomes),
        "output_tokens": got,
    }
