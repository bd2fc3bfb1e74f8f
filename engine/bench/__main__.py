"""The benchmarks' command line. Each result is a line of JSON, printed as soon as it is known."""

import argparse
import json
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from engine.bench.gpu.command import PARTS, TUNING_PARTS, run_parts
from engine.bench.remote import RemoteServer
from engine.bench.workloads import BenchmarkError, Outcome, Workload, summarise, workloads
from engine.types.config import DEVICES, KV_CACHE_DTYPES, ROUNDINGS, EngineConfig
from engine.types.errors import InvalidValue, LoadError

NAMES = ("single", "mixed", "prefix")


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        for result in _run(options):
            print(json.dumps(result), flush=True)
    except (BenchmarkError, InvalidValue, LoadError, UnicodeDecodeError) as error:
        raise SystemExit(str(error)) from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m engine.bench")
    commands = parser.add_subparsers(required=True, dest="command")
    http = commands.add_parser("http", help="the standard workloads against any OpenAI-compatible server")
    http.add_argument("url")
    http.add_argument("--key", default="none")
    offline = commands.add_parser("offline", help="the same workloads on the engine alone")
    offline.add_argument("--quantization", choices=ROUNDINGS)
    offline.add_argument("--tensor-parallel-size", "-tp", type=int, default=1, metavar="N")
    offline.add_argument("--kv-cache-dtype", choices=KV_CACHE_DTYPES, default="auto")
    for command in (http, offline):
        command.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
        command.add_argument("--seed", type=int, help="picks the prompts' words (default: new ones for each run)")
    vision = commands.add_parser("vision", help="a picture's first token, beside transformers in float32")
    vision.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    cpu = commands.add_parser("cpu", help="Llama-3.2-1B's shape, as a share of this machine's measured limits")
    cpu.add_argument("--prompts", nargs="*", type=int, choices=range(1, 8192), default=[512, 8000], metavar="TOKENS")
    perplexity = commands.add_parser(
        "perplexity", help="of a text, with and without rounded weights or a float16 cache"
    )
    speculation = commands.add_parser("speculation", help="answers that copy and that don't, with and without it")
    speculation.add_argument(
        "--draft", metavar="MODEL", help="measure this draft model on eight chat questions instead"
    )
    speculation.add_argument("--draft-tokens", type=int, default=4, metavar="N", help="the most in a step (default: 4)")
    speculation.add_argument("--draft-quantization", choices=ROUNDINGS)
    structure = commands.add_parser("structure", help="a batch held to a JSON schema, beside a free one")
    for command in (http, offline, vision, perplexity, speculation, structure):
        command.add_argument("model")
    for command in (offline, vision, perplexity, speculation, structure):
        command.add_argument("--device", choices=DEVICES, default="auto")
    perplexity.add_argument("text", type=argparse.FileType(encoding="utf-8-sig"))
    perplexity.add_argument("--tokens", type=int, default=8192, help="how much of the text to score")
    perplexity.add_argument("--narrow", choices=(*ROUNDINGS, "cache"), default="int8")
    host = commands.add_parser("host", help="the host's work in a decode step, with a runner that computes nothing")
    lengths = [128, 1024, 4096, 16384]
    host.add_argument("--lengths", nargs="+", type=int, choices=range(1, 2**17 + 1), default=lengths, metavar="TOKENS")
    host.add_argument("--sequences", type=int, choices=range(1, 1025), default=256, metavar="N")
    host.add_argument("--rounds", type=int, choices=range(1, 101), default=12, metavar="N", help="of 32 steps each")
    host.add_argument("--extra", choices=("stop", "thinking"), help="add a stop string, or parse replies for thinking")
    gpu = commands.add_parser("gpu", help="check and measure the GPU path, with no network, in under nine minutes")
    parts = gpu.add_mutually_exclusive_group()
    parts.add_argument("--only", nargs="+", choices=PARTS | TUNING_PARTS, default=list(PARTS))
    parts.add_argument("--tune", action="store_true", help="instead, find the quickest tile sizes and write them down")
    gpu.add_argument("--output", type=Path, default=Path("gpu-results.jsonl"))
    gpu.add_argument("--rehearse", action="store_true", help="try the command on the CPU, at a toy size")
    return parser


def _run(given: argparse.Namespace) -> Iterator[object]:
    """Runs the command and yields its results. Each imports what it needs, since `http` needs no torch."""
    match given.command:
        case "http":
            yield from _measure(RemoteServer(given.url, given.model, given.key).run, given)
        case "offline":
            from engine.bench.local import LocalEngine

            names = ("model", "device", "quantization", "kv_cache_dtype", "tensor_parallel_size")
            settings = {name: getattr(given, name) for name in names}
            yield from _measure(LocalEngine(EngineConfig(**settings)).run, given)
        case "cpu":
            from engine.bench.cpu import large

            yield from large.measure(given.prompts)
        case "host":
            from engine.bench import host

            yield from host.measure(given.lengths, given.sequences, given.rounds, given.extra)
        case "vision":
            from engine.bench import vision

            yield from vision.measure(given.model, given.device, given.rounds)
        case "gpu":  # its parts print their own results
            if not run_parts(list(TUNING_PARTS) if given.tune else given.only, given.output, rehearse=given.rehearse):
                raise BenchmarkError(f"A check or a part failed: see {given.output}.")
        case "speculation" if given.draft:
            from engine.bench.options import draft_model

            config = {"model": given.draft, "num_speculative_tokens": given.draft_tokens}
            yield from draft_model(given.model, given.device, config | {"quantization": given.draft_quantization})
        case command:
            from engine.bench import options

            more = (given.text.read(), given.tokens, given.narrow) if command == "perplexity" else ()
            yield from getattr(options, command)(given.model, given.device, *more)


def _measure(run: Callable[[Workload], list[Outcome]], options: argparse.Namespace) -> Iterator[object]:
    """Warms up, then runs each chosen workload and yields its figures."""
    work = workloads(secrets.randbits(32) if options.seed is None else options.seed)
    run(work["warm-up"])
    for name in options.only:
        start = time.perf_counter()
        outcomes = run(work[name])
        yield {"workload": name} | summarise(work[name], outcomes, time.perf_counter() - start)


if __name__ == "__main__":
    main()
