"""Runs each part in a process of its own, so that a CUDA fault or a hang costs only that part."""

import json
import os
import subprocess
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

from engine.bench.gpu.plan import FULL, REHEARSAL, Result

# A part's function, and its seconds. Time that one leaves unused goes to the next, and all end within nine minutes.
PARTS = {
    "card": ("card.describe", 25),
    "kernels": ("checks.kernels", 70),
    "quantized": ("quantized.checks", 60),
    "graphs": ("checks.graphs", 35),
    "model": ("checks.model", 55),
    "general": ("checks.transformers_backend", 40),
    "vision": ("vision.families", 50),
    "attention": ("speeds.attention", 15),
    "products": ("quantized.speeds", 20),
    "large": ("speeds.large_model", 50),
    "int4": ("speeds.rounded_model", 35),
    "throughput": ("speeds.throughput", 80),
}


def run_parts(names: list[str], output: Path, *, rehearse: bool) -> bool:
    """Runs these parts, and returns whether all ran and every check passed.

    Results go to standard output and to the file, as they come.
    """
    output.write_text("")
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | ({"TRITON_INTERPRET": "1"} if rehearse else {})
    deadline = time.monotonic()
    for name in names:
        deadline += PARTS[name][1]
        command = [sys.executable, "-m", __name__, name, str(output), *["rehearse"] * rehearse]
        try:
            status = subprocess.run(command, env=environment, timeout=None if rehearse else deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            _report(output, {"part": name, "passed": False, "error": "It ran out of time."})
        else:
            if status.returncode:
                _report(output, {"part": name, "passed": False, "error": f"It exited with {status.returncode}."})
    return all(json.loads(line).get("passed", True) for line in output.read_text().splitlines())


def _report(output: Path, result: Result) -> None:
    print(line := json.dumps(result), flush=True)
    with output.open("a") as file:
        print(line, file=file)


def _run_part(name: str, output: Path, *, rehearse: bool) -> None:
    """Runs one part in this process, and reports each result or the error that ended it."""
    module, function = PARTS[name][0].split(".")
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
