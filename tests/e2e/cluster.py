"""Several machines, as far as one can tell: processes with folders of their own, which share only the three servers."""

import sys
import tempfile
from contextlib import ExitStack

from tests.e2e.service import (
    CREDENTIALS,
    ROOT,
    Service,
    free_port,
    is_listening,
    manage,
    postgres_server,
    redis_at,
    s3_server,
    wait_for,
)

NODES = ("node-a", "node-b")


class Cluster(Service):
    """Its clients talk to the first of its two web processes. Nothing restarts a part but `start`."""

    def __init__(self, folder, *model_flags, memory=None):
        """Each node has its name here as a label. `memory` limits them, by that name."""
        self._memory = memory or {}
        self.folder, self.data_dir, self._flags, self._cwd = folder, folder / "web", model_flags, None
        self._log = tempfile.NamedTemporaryFile("a", suffix=".log")  # noqa: SIM115
        self._ports = {name: free_port() for name in ("redis", "web", "other-web")}
        self.other_url = f"http://127.0.0.1:{self._ports['other-web']}"
        self.parts = {}

    def __enter__(self):
        with ExitStack() as stack:
            servers = {"DATABASE_URL": stack.enter_context(postgres_server()), **stack.enter_context(s3_server())}
            self.env = CREDENTIALS | servers | {"REDIS_URL": redis_at(self._ports["redis"])[1]}
            stack.callback(self._stop)
            done = manage("setup", *self._flags, "--data-dir", self.data_dir, **self.env)
            assert done.stdout == "Set up.\n", done.stderr
            for name in ("redis", *NODES, "web", "other-web"):
                self.start(name)
            wait_for(lambda: all(map(is_listening, self._ports.values())), "the web processes")
            self._connect(f"http://127.0.0.1:{self._ports['web']}")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.http.close()
        self.sdk.close()
        self._stack.close()

    def start(self, name):
        role = ["worker", "--label", name] if name in NODES else ["web", "--port", str(self._ports[name])]
        ours = [sys.executable, ROOT / "manage.py", *role, "--data-dir", self.folder / name]
        if name in self._memory:
            ours = ["env", f"INFERENCE_NODE_MEMORY_BYTES={self._memory[name]}", *ours]
        self.parts[name] = self._spawn(redis_at(self._ports[name])[0] if name == "redis" else ours)

    def ready_replicas(self):
        return [pk for (pk,) in self.sql("SELECT id FROM registry_replica WHERE state = 'ready' ORDER BY id")]

    def _stop(self):
        for process in self.parts.values():
            process.kill()
            process.wait()
        print(self.log[-5000:])
        self._log.close()
