"""`python -m tests.benchmarks NAME`. Each starts a service of its own, and prints its results as lines of JSON."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from tests.benchmarks import batches, console, cost, embeddings, fairness, families, generate, planner, streams, waking
from tests.checkpoints import SMOLLM2

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.inference_site.settings"
parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
commands = parser.add_subparsers(required=True)

command = commands.add_parser("throughput", help="a batch beside the offline engine, and first tokens during one")
command.add_argument("--model", default=SMOLLM2)
command.add_argument("--rows", type=int, default=256)
command.set_defaults(run=batches.throughput)

command = commands.add_parser("fairness", help="what one key gets while another crowds the model")
command.add_argument("--model", default=SMOLLM2)
command.add_argument("--chats", type=int, default=30)
command.set_defaults(run=fairness.beside_a_crowd)

command = commands.add_parser("rows", help="time and memory for batches of several sizes, on a tiny model")
command.add_argument("--sizes", type=int, nargs="+", default=[5000, 50_000])
command.add_argument("--kv-cache-memory-bytes", help="a small one is full at once, so that it hides no growth")
command.set_defaults(run=batches.scaling)

command = commands.add_parser("cost", help="each process's processor time for a one-token chat, on a tiny model")
command.add_argument("--requests", type=int, default=400)
command.add_argument("--rows", type=int, default=2000)
command.add_argument("--rounds", type=int, default=3)
command.add_argument("--against", type=Path, help="another checkout, whose service takes turns with this one's")
command.add_argument("--postgres", action="store_true", help="a PostgreSQL server of its own, in place of SQLite")
command.set_defaults(run=cost.per_request)

command = commands.add_parser("embeddings", help="passages as a batch beside the offline engine, and their memory")
command.add_argument("--model", default=embeddings.MINILM)
command.add_argument("--sizes", type=int, nargs="+", default=[5000, 50_000])
command.add_argument("--per-row", type=int, nargs="+", default=[1, 1000], help="how many passages a row has")
command.add_argument("--words", type=int, nargs=2, default=[20, 200], help="the least and the most in a passage")
command.add_argument("--encoding", choices=["float", "base64"], default="float")
command.set_defaults(run=embeddings.throughput)

command = commands.add_parser("streams", help="many open streams, on a tiny model")
command.add_argument("--count", type=int, default=500)
command.set_defaults(run=streams.hold)

command = commands.add_parser("generate", help="the `mixed` workload, beside transformers' batched generate")
command.add_argument("--model", default="openai-community/gpt2")
command.set_defaults(run=generate.compare)

command = commands.add_parser("families", help="decoding in Gemma's, an expert model's and a hybrid's shape")
command.add_argument("--names", nargs="+", choices=families.SHAPES, default=list(families.SHAPES))
command.set_defaults(run=families.measure)

command = commands.add_parser("console", help="the console's pages, over many stored requests")
command.add_argument("--rows", type=int, default=1_000_000)
command.add_argument("--repeats", type=int, default=5)
command.add_argument("--data-dir", type=Path, help="a folder for this alone, whose rows are kept for the next run")
command.add_argument("--database-url", help="a PostgreSQL database for this alone, in place of SQLite")
command.set_defaults(run=console.pages)

command = commands.add_parser("waking", help="the first token of an unloaded model, and the memory kept idle for it")
command.add_argument("--model", default=SMOLLM2)
command.add_argument("--wakes", type=int, default=10)
command.set_defaults(run=waking.first_tokens)

command = commands.add_parser("planner", help="one plan for a simulated fleet")
command.add_argument("--models", type=int, default=1000)
command.add_argument("--nodes", type=int, default=200)
command.add_argument("--seed", type=int, default=1)
command.set_defaults(run=planner.at_scale)

options = vars(parser.parse_args())
with tempfile.TemporaryDirectory() as folder:
    for result in options.pop("run")(Path(folder), **options):
        print(json.dumps(result), flush=True)
