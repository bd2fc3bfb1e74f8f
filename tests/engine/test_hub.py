"""Downloads from a small hub of our own on loopback. Its client reads the environment once, hence the processes."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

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
from engine.hub import fetch_weights, find_checkpoint

try:
    checkpoint, progress = find_checkpoint(*sys.argv[1:]), []
    fetch_weights(sys.argv[1], checkpoint, lambda *counts: progress.append(counts))
    print(json.dumps([checkpoint.revision, sorted(path.name for path in checkpoint.folder.iterdir()), progress]))
except LoadError as error:
    print(json.dumps(str(error)))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.split("?")[0]
        if "owner/gated" not in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and self.headers["Authorization"] != "Bearer hf_good":
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path:
            content = FILES[path.rsplit("/", 1)[1]]
            self.answer(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in FILES.items()
            ]
            self.answer(200, json.dumps(tree).encode(), {})
        elif path.endswith("/absent"):
            self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        else:
            info = {"id": "owner/gated", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            self.answer(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@pytest.fixture
def fetch(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}

        def run(*arguments, **env):
            command = [sys.executable, "-c", FETCH, *arguments]
            return json.loads(subprocess.check_output(command, env=inherited | ours | env))

        yield run
        server.shutdown()


def test_a_gated_model_needs_the_token_and_then_only_its_shards_are_fetched_with_progress_and_kept(fetch):
    assert "HF_TOKEN" in fetch("owner/gated")
    revision, files, progress = fetch("owner/gated", HF_TOKEN="hf_good")
    assert (revision, files) == (COMMIT, sorted(["config.json", "model.safetensors.index.json", *SHARDS]))
    assert progress[-1] == [600_000, 600_000]
    assert fetch("owner/gated", HF_HUB_OFFLINE="1") == [revision, files, []]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["owner/typo"], "isn't on the hub"), (["owner/gated", "absent"], "no revision absent"), (["./a/b/c"], "neither")],
)
def test_a_model_that_is_not_there_gets_one_line_that_says_so(fetch, arguments, words):
    assert words in (message := fetch(*arguments)) and "\n" not in message
