"""Sizes models: reads their configs and a node's devices on standard input, and writes a line of JSON for each."""

import sys
import traceback
from contextlib import redirect_stdout

import msgspec

from engine.resources import DeviceMemory
from engine.types import EngineConfig, InvalidConfig, LoadError, MemoryNeeds


class SizingJob(msgspec.Struct, frozen=True):
    """A model, and one device of each kind that it would run on."""

    config: EngineConfig
    devices: dict[str, DeviceMemory]


class SizingAnswer(msgspec.Struct, frozen=True):
    """The fields of a `Sizing` that the model's files decide."""

    needs: dict[str, MemoryNeeds] = {}
    advice: str = ""
    problem: str = ""


def size(job: SizingJob) -> SizingAnswer:
    """Estimates a model's memory on each kind of device, from its configs, which it may download."""
    from engine.preflight import resolve_model  # slow to import, and the node itself doesn't need it

    try:
        model, found, advice, problem = resolve_model(job.config), {}, "", ""
        for kind, memory in sorted(job.devices.items(), key=lambda item: item[1].free_bytes):
            needs = (estimate := model.estimate(memory)).needs(memory)
            try:
                estimate.fit(needs.modest_bytes)  # a share or a cache size that was asked for may be too small
            except LoadError as error:
                problem = str(error)
                continue
            found[kind], advice = needs, ""
            if memory.is_gpu and job.config.gpu_memory_utilization:
                advice = "Lower its gpu_memory_utilization or another model's."
            elif needs.least_bytes > memory.free_bytes:
                advice = estimate.advice(memory.free_bytes)
    except (LoadError, InvalidConfig) as error:
        found, problem = {}, str(error)
    except Exception as error:  # the models after it are still to be sized
        traceback.print_exc()
        found, problem = {}, f"{type(error).__name__}: {error}"
    text = problem.replace("\0", "").encode(errors="replace").decode()
    return SizingAnswer(found, advice) if found else SizingAnswer(problem=text)


if __name__ == "__main__":
    answers = sys.stdout.buffer
    with redirect_stdout(sys.stderr):
        for one in msgspec.json.decode(sys.stdin.buffer.read(), type=list[SizingJob]):
            answers.write(msgspec.json.encode(size(one)) + b"\n")
            answers.flush()
