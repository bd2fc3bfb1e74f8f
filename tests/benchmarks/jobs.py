"""`python -m tests.benchmarks.jobs tables|trials`: the two jobs over batches, through the console's own routes."""

import argparse
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import psutil

from tests.benchmarks.batches import ROLES, WORDS, peak_memory, serving
from tests.checkpoints import SMOLLM2, make_checkpoint
from tests.e2e.service import PASSWORD, ROOT, environment
from tests.tables import as_csv, as_workbook, csv_rows

SHEETS, TRIALS = "/admin/console/spreadsheet/", "/admin/console/trialbatch/"
WRITERS = {"csv": as_csv, "xlsx": as_workbook}
PROMPT = "Mood of: {Text}"
QUESTIONS = [
    "What is the capital of France?",
    "Name three rivers in Europe.",
    "Why is the sky blue?",
    "Write a line of a poem about winter.",
    "What is 17 plus 25?",
    "How do I boil an egg?",
]
MOOD = {"type": "object", "properties": {"mood": {"enum": ["happy", "angry"]}}, "required": ["mood"]}


class Console:
    """A logged-in administrator, who sends what the pages' forms and scripts do."""

    def __init__(self, service):
        self.http = service.client()
        self.http.follow_redirects = True
        self.http.get("/admin/login/")
        self.post("/admin/login/", username="admin", password=PASSWORD)

    def post(self, path, **fields):
        response = self.http.post(path, data=fields, headers={"X-CSRFToken": self.http.cookies["inference_csrf"]})
        assert response.status_code == 200, response.text
        return response

    def upload(self, name, content):
        headers = {"Authorization": f"Bearer {self.post('/admin/token/').json()['token']}"}
        file = self.http.post(
            "/v1/files", data={"purpose": "user_data"}, files={"file": (name, content)}, headers=headers
        )
        return self.post(f"{SHEETS}upload/", file_id=file.json()["id"])

    def wait_for_link(self, page, name):
        while not (found := re.search(rf'id="{name}"[^>]* href="([^"]+)"', self.http.get(page).text)):
            time.sleep(1)
        return found[1]


def timed(action, *arguments, **options):
    start = time.perf_counter()
    return action(*arguments, **options), round(time.perf_counter() - start, 2)


def tickets(count):
    draw = random.Random(0)
    return [["Id", "Text"], *([f"{n:06}", " ".join(draw.choices(WORDS, k=draw.randint(3, 8)))] for n in range(count))]


def tables(folder, sizes, formats, command):
    model = make_checkpoint(folder / "tiny")
    for kind, size in ((kind, size) for kind in formats for size in sizes):
        content = WRITERS[kind](rows := tickets(size))
        with serving(folder / f"{kind}-{size}", model, "--kv-cache-memory-bytes", str(2**23)) as service:
            run = _by_command if command else _in_console
            (output, figures), seconds = timed(run, service, folder / f"in.{kind}", content)
            peaks = {role: peak_memory(service.find(role)) for role in ROLES}
            found = (
                csv_rows(output) if kind == "csv" else openpyxl.load_workbook(io.BytesIO(output), True).active.values
            )
            assert [list(row[:2]) for row in found] == rows
            pace = {"seconds": seconds, "rows_a_second": round(size / seconds)}
            yield {"format": kind, "rows": size, **pace, **figures, "peak_mib": peaks}
            if size == sizes[-1]:
                yield from _refusals(Console(service), kind)


def _in_console(service, path, content):
    console = Console(service)
    draft, reading = timed(console.upload, path.name, content)
    question = {"model": "m", "prompt": PROMPT, "max_tokens": 2, "all": 1}
    _, starting = timed(console.post, draft.url.path.replace("change/", "run/"), **question)
    output, writing = timed(console.http.get, console.wait_for_link(draft.url, "download"))
    steps = {"upload_s": reading, "start_s": starting, "download_s": writing}
    return output.content, steps | {"page_s": timed(console.http.get, draft.url)[1]}


def _by_command(service, path, content):
    path.write_bytes(content)
    flags = ["-o", output := path.with_stem("out"), "--model", "m", "--prompt", PROMPT, "--max-tokens", "2"]
    line = [sys.executable, ROOT / "manage.py", "batch", path, *flags, "--url", service.url, "--key", service.key]
    peak = 0
    with subprocess.Popen(line, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(StopIteration, OSError, psutil.Error):  # it has just ended
                peak = peak_memory(psutil.Process(process.pid))
            time.sleep(0.1)
    return output.read_bytes(), {"command_peak_mib": peak}


def _refusals(console, kind):
    cases = {"more than the limit": WRITERS[kind](tickets(50_001))}
    if kind == "xlsx":
        with ZipFile(bomb := io.BytesIO(as_workbook(tickets(1))), "a", ZIP_DEFLATED) as archive:
            archive.writestr("xl/worksheets/sheet2.xml", b" " * 2**28)
        cases["unpacks to"] = bomb.getvalue()
    for message, content in cases.items():
        response, seconds = timed(console.upload, f"refused.{kind}", content)
        assert message in response.text
        yield {"format": kind, "refused": message, "seconds": seconds}


def trials(folder, model, larger, requests, max_tokens):
    with serving(folder / "data", model, "--max-model-len", "512", OMP_NUM_THREADS=str(os.cpu_count())) as service:
        console, operator = (
            Console(service),
            service.client(service.manage("key", "create", "op", "--operator").strip()),
        )
        for number in range(requests):
            messages = [{"role": "user", "content": QUESTIONS[number % len(QUESTIONS)]}]
            body = {"model": "m", "messages": messages, "max_tokens": max_tokens, "temperature": 0.7 * (number % 2)}
            body |= {"structured_outputs": {"json": MOOD}} if number % 4 == 3 else {}
            service.http.post("/v1/chat/completions", json=body).raise_for_status()
        others = {"m": None, "int8": {"source": model, "quantization": "int8"}, "larger": {"source": larger}}
        for name, settings in others.items():
            if settings:
                made = operator.post("/api/models", json={"name": name, "max_model_len": 512, **settings})
                made.raise_for_status()
                service.wait_until_ready(name)
            page = console.post(f"{TRIALS}start/", candidate=name, count=requests).url
            export, seconds = timed(console.wait_for_link, page, "export")
            head, *pairs = map(json.loads, console.http.get(export).text.split("\n")[:-1])
            assert len(pairs) == requests and (settings or head["identical"] == requests)
            yield {
                "candidate": name,
                **{figure: head[figure] for figure in ("pairs", "identical", "structured")},
                **{figure: head["candidate"][figure] for figure in ("valid_structured", "errors")},
                "part_after_characters": [
                    one["differences"][0]["after_characters"] for one in pairs if one["differences"]
                ],
                "seconds": seconds,
                "page_s": timed(console.http.get, page)[1],
            }
            if settings:
                operator.post(f"/api/models/{made.json()['id']}/stop").raise_for_status()


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.inference_site.settings"
    commands = (parser := argparse.ArgumentParser(prog="python -m tests.benchmarks.jobs")).add_subparsers(required=True)
    one = commands.add_parser("tables", help="time and memory for tables of several sizes, on a tiny model")
    one.add_argument("--sizes", type=int, nargs="+", default=[5000, 50_000])
    one.add_argument("--formats", nargs="+", choices=WRITERS, default=list(WRITERS))
    one.add_argument("--command", action="store_true", help="by the batch command, in place of the console")
    one.set_defaults(run=tables)
    one = commands.add_parser("trials", help="a model compared with itself, with its int8 form and with a larger one")
    one.add_argument("--model", default=SMOLLM2)
    one.add_argument("--larger", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    one.add_argument("--requests", type=int, default=12)
    one.add_argument("--max-tokens", type=int, default=32)
    one.set_defaults(run=trials)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        for result in options.pop("run")(Path(scratch), **options):
            print(json.dumps(result), flush=True)
