"""Runs each part in a process of its own, so that a CUDA fault or a hang costs only that part."""

import json
import os
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from engine.bench.gpu.plan import FULL, REHEARSAL, Result
from engine.host.machine import usable_cores

KERNEL_CHECKS = {"kernels": "checks.kernels", "quantized": "quantized.checks", "operands": "operands.checks"}
KERNEL_CHECKS |= {"cache": "attention.checks", "crowds": "invariance.operations"}
FAMILY_CHECKS = {"families": "families.families", "adapters": "families.adapters", "vision": "vision.families"}
MODEL_CHECKS = {"graphs": "checks.graphs", "model": "checks.model", "general": "checks.transformers_backend"}
MODEL_CHECKS |= {"fp8": "checks.fp8_model", "ranks": "checks.ranks"}
# A stage's seconds, and its parts' functions. Time that one leaves unused goes to the next, and each list ends within
# nine minutes. Checks spend most of theirs compiling, so those of a stage run side by side. A timed part runs alone.
STAGES = [
    (15, {"card": "card.describe"}),
    (130, KERNEL_CHECKS | FAMILY_CHECKS),
    (70, MODEL_CHECKS),
    (45, {"large": "speeds.large_model"}),
    (35, {"int4": "speeds.rounded_model"}),
    (20, {"attention": "attention.speeds"}),
    (20, {"products": "quantized.speeds"}),
    (25, {"layers": "operands.speeds"}),
    (45, {"invariance": "invariance.answers"}),
    (65, {"throughput": "speeds.throughput"}),
    (65, {"shapes": "speeds.shapes"}),
]
TUNING_STAGES = [
    (170, {"tune-products": "tuning.products"}),
    (240, {"tune-attention": "tuning.attention"}),
    (125, {"tune-experts": "tuning.experts"}),
]
PARTS, TUNING_PARTS = (
    {name: function for _, parts in stages for name, function in parts.items()} for stages in (STAGES, TUNING_STAGES)
)


def run_parts(names: list[str], output: Path, *, rehearse: bool) -> bool:
    """Runs these parts, and returns whether all ran and every check passed.

    Results go to standard output and to the file, as they come.
    """
    output.write_text("")
    deadline = time.monotonic()
    for seconds, parts in STAGES + TUNING_STAGES:
        if chosen := [name for name in parts if name in names]:
            deadline += seconds
            threads = max(usable_cores() // len(chosen), 1)
            supervise = partial(_supervise, output=output, deadline=deadline, threads=threads, rehearse=rehearse)
            with ThreadPoolExecutor(min(len(chosen), usable_cores())) as pool:
                list(pool.map(supervise, chosen))
    results = [json.loads(line) for line in output.read_text().splitlines()]
    if missed := [result["speed"] for result in results if not result.get("on_target", True)]:
        print(f"Under their targets: {'; '.join(missed)}.", file=sys.stderr)
    return all(result.get("passed", True) for result in results)


def _supervise(name: str, output: Path, deadline: float, threads: int, *, rehearse: bool) -> None:
    """Runs a part's process, and reports it if it dies or is late. A rehearsal is never late."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(threads)}
    environment |= {"TRITON_INTERPRET": "1"} if rehearse else {}
    command = [sys.executable, "-m", __name__, name, str(output), *["rehearse"] * rehearse]
    try:
        status = subprocess.run(command, env=environment, timeout=None if rehearse else deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        _report(output, {"part": name, "passed": False, "error": "It ran out of time."})
    else:
        if status.returncode:
            _report(output, {"part": name, "passed": False, "error": f"It exited with {status.returncode}."})


def _report(output: Path, result: Result) -> None:
    """Writes a result's line all at once, so that parts that run side by side don't mix theirs."""
    print(line := json.dumps(result) + "\n", end="", flush=True)
    with output.open("a") as file:
        file.write(line)


def _run_part(name: str, output: Path, *, rehearse: bool) -> None:
    """Runs one part in this process, and reports each result or the error that ended it."""
    module, function = (PARTS | TUNING_PARTS)[name].split(".")
    plan = replace(REHEARSAL if rehearse else FULL, output=output)
    try:
        if not rehearse and not import_module("torch").cuda.is_available():
            raise RuntimeError("Torch finds no GPU. --rehearse tries this command without one.")
        for result in getattr(import_module(f"{__package__}.{module}"), function)(plan):
            if rehearse and "speed" in result:  # a toy's figures must not pass for the card's
                result = {"rehearsed": result["speed"]}
            _report(output, {"part": name} | result)
    except Exception as error:
        traceback.print_exc()
        _report(output, {"part": name, "passed": False, "error": f"{type(error).__name__}: {error}"[:500]})


if __name__ == "__main__":
    _run_part(sys.argv[1], Path(sys.argv[2]), rehearse="rehearse" in sys.argv[3:])
