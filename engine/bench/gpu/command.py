"""Runs each part in a process of its own, so that a CUDA fault or a hang costs only that part."""

import json
import os
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

from engine.bench.gpu.plan import FULL, REHEARSAL, Result

# A stage's seconds, and its parts' functions. Time that one leaves unused goes to the next, and all end within nine
# minutes. Checks spend most of theirs compiling, so those of one stage run side by side. A timed part runs alone.
STAGES = [
    (20, {"card": "card.describe"}),
    (90, {"kernels": "checks.kernels", "quantized": "quantized.checks", "operands": "operands.checks"}),
    (60, {"graphs": "checks.graphs", "model": "checks.model", "general": "checks.transformers_backend"}),
    (95, {"families": "families.families", "adapters": "families.adapters", "vision": "vision.families"}),
    (15, {"attention": "speeds.attention"}),
    (20, {"products": "quantized.speeds"}),
    (25, {"layers": "operands.speeds"}),
    (45, {"large": "speeds.large_model"}),
    (35, {"int4": "speeds.rounded_model"}),
    (60, {"shapes": "speeds.shapes"}),
    (70, {"throughput": "speeds.throughput"}),
]
PARTS = {name: function for _, parts in STAGES for name, function in parts.items()}


def run_parts(names: list[str], output: Path, *, rehearse: bool) -> bool:
    """Runs these parts, and returns whether all ran and every check passed.

    Results go to standard output and to the file, as they come.
    """
    output.write_text("")
    deadline = time.monotonic()
    for seconds, parts in STAGES:
        if chosen := [name for name in parts if name in names]:
            deadline += seconds
            supervise = partial(_supervise, output=output, deadline=deadline, rehearse=rehearse)
            with ThreadPoolExecutor(len(chosen)) as pool:
                list(pool.map(supervise, chosen))
    return all(json.loads(line).get("passed", True) for line in output.read_text().splitlines())


def _supervise(name: str, output: Path, deadline: float, *, rehearse: bool) -> None:
    """Runs a part's process, and reports it if it dies or is late. A rehearsal is never late."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | ({"TRITON_INTERPRET": "1"} if rehearse else {})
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
    module, function = PARTS[name].split(".")
    try:
        if not rehearse and not import_module("torch").cuda.is_available():
            raise RuntimeError("Torch finds no GPU. --rehearse tries this command without one.")
        for result in getattr(import_module(f"{__package__}.{module}"), function)(REHEARSAL if rehearse else FULL):
            if rehearse and "speed" in result:  # a toy's figures must not pass for the card's
                result = {"rehearsed": result["speed"]}
            _report(output, {"part": name} | result)
    except Exception as error:
        traceback.print_exc()
        _report(output, {"part": name, "passed": False, "error": f"{type(error).__name__}: {error}"[:500]})


if __name__ == "__main__":
    _run_part(sys.argv[1], Path(sys.argv[2]), rehearse="rehearse" in sys.argv[3:])
