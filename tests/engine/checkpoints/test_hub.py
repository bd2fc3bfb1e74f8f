"""Downloads from a small hub of our own on loopback. Its client reads the environment once, hence the processes."""

import json
import os
import subprocess
import sys

import pytest

from tests.hub import REPOSITORY, Handler, hub_server

COMMIT = "c" * 40
SHARDS = {f"model-0000{i}-of-00002.safetensors": bytes([i]) * 300_000 for i in (1, 2)}
FILES = SHARDS | {
    "config.json": b"{}",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode(),
    "consolidated.safetensors": b"the same weights in another layout",
    "modeling.py": b"raise SystemExit",
}
FETCH = """
import json, sys
from engine import LoadError
from engine.checkpoints.hub import fetch_weights, find_checkpoint

try:
    checkpoint, progress = find_checkpoint(*sys.argv[1:]), []
    fetch_weights(sys.argv[1], checkpoint, lambda *counts: progress.append(counts))
    print(json.dumps([checkpoint.revision, sorted(path.name for path in checkpoint.folder.iterdir()), progress]))
except LoadError as error:
    print(json.dumps(str(error)))
"""


class Gated(Handler):
    def do_GET(self):
        path = self.path.split("?")[0]
        if "/resolve/" in path and REPOSITORY in path and self.headers["Authorization"] != "Bearer hf_good":
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif path.endswith("/absent"):
            self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        else:
            super().do_GET()

    do_HEAD = do_GET


@pytest.fixture
def fetch(tmp_path):
    with hub_server(tmp_path) as hub:
        hub.RequestHandlerClass, hub.commits, hub.main = Gated, {COMMIT: FILES}, COMMIT
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}

        def run(*arguments, **env):
            command = [sys.executable, "-c", FETCH, *arguments]
            return json.loads(subprocess.check_output(command, env=inherited | hub.variables | env))

        yield run


def test_a_gated_model_needs_the_token_and_then_only_its_shards_are_fetched_with_progress_and_kept(fetch):
    assert "HF_TOKEN" in fetch(REPOSITORY)
    revision, files, progress = fetch(REPOSITORY, HF_TOKEN="hf_good")
    assert (revision, files) == (COMMIT, sorted(["config.json", "model.safetensors.index.json", *SHARDS]))
    assert progress[-1] == [600_000, 600_000]
    assert fetch(REPOSITORY, HF_HUB_OFFLINE="1") == [revision, files, []]


def test_a_model_and_its_tokenizer_go_to_the_download_folder_with_a_few_lines_of_progress(tiny, tmp_path):
    script = "import sys, engine; engine.LLM(sys.argv[1], tokenizer_revision=sys.argv[2], download_dir=sys.argv[3])"
    with hub_server(tmp_path / "home") as hub:
        older, newer = hub.push(tiny), hub.push(tiny, **{"tokenizer.json": b"broken"})
        command = [sys.executable, "-c", script, REPOSITORY, older, tmp_path / "models"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub.variables
        done = subprocess.run(command, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert [path.parent.name for path in tmp_path.rglob("snapshots/*/model.safetensors")] == [newer]
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("tokenizer.json")} == {"models"}
    assert b"100%" in done.stderr and b"\r" not in done.stderr and done.stderr.count(b"\n") <= 12


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["owner/typo"], "isn't on the hub"), ([REPOSITORY, "absent"], "no revision absent"), (["./a/b/c"], "neither")],
)
def test_a_model_that_is_not_there_gets_one_line_that_says_so(fetch, arguments, words):
    assert words in (message := fetch(*arguments)) and "\n" not in message
