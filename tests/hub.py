"""A hub on loopback with one repository, whose main branch a test can move."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPOSITORY = "owner/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.main, self.asked = {}, None, []
        self.has_ranges, self.downloaded = True, []  # the files that were sent whole
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "no_proxy": "*",
        }

    def push(self, folder, **replaced):
        """Moves main to a new commit of the folder's files, and returns it."""
        self.main = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[self.main] = {path.name: path.read_bytes() for path in folder.iterdir()} | replaced
        return self.main


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(path := self.path.split("?")[0])
        commit = next((commit for commit in self.server.commits if commit in path), self.server.main)
        files = self.server.commits[commit]
        if REPOSITORY not in path:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            content = files[name := unquote(path.partition("/resolve/")[2].partition("/")[2])]
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
            if self.server.has_ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
                self.answer(206, content[int(wanted[1]) : int(wanted[2]) + 1], headers)
            else:
                self.server.downloaded += [name] if self.command == "GET" else []
                self.answer(200, content, headers)
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            self.answer(200, json.dumps(tree).encode(), {})
        else:
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def hub_server(cache):
    with Hub(cache) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
