"""The real service, started as a user starts it, and the outside parts that it can be given."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import psycopg
from django.test import override_settings

from inference_site.common.datadir import DataDir
from workers.process import pid_files

ROOT = Path(__file__).resolve().parents[2]
KEY = "sk-the-first-key-of-these-tests-0123456789"
PASSWORD = "a password for these tests"
CREDENTIALS = {"INFERENCE_API_KEY": KEY, "INFERENCE_ADMIN_PASSWORD": PASSWORD}
PATIENCE = 240  # seconds; only a failing test waits this long


def wait_for(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(**changes):
    ours = ("INFERENCE_", "DATABASE_URL", "REDIS_URL", "DJANGO_", "AWS_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    one_thread = {"OMP_NUM_THREADS": "1"}  # a tiny model on a busy machine is faster so
    return inherited | one_thread | changes


def manage(*arguments, cwd=None, **env):
    command = [sys.executable, ROOT / "manage.py", *map(str, arguments)]
    return subprocess.run(command, env=environment(**env), cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def events(response):
    """The payloads of a stream, with "[DONE]" as it is."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield line[6:] if line == "data: [DONE]" else json.loads(line[6:])


def anthropic_client(service):
    import anthropic  # which is slow, and few tests need

    plain = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=service.url, api_key=service.key, max_retries=0, http_client=plain, timeout=PATIENCE
    )


class Service:
    def __init__(self, data_dir, *flags, program=ROOT / "manage.py", cwd=None, **env):
        self.data_dir, self.env = data_dir, env
        self._log = tempfile.NamedTemporaryFile("a", suffix=".log")  # noqa: SIM115
        self._command, self._cwd = (
            [sys.executable, program, "serve", "--port", "0", "--data-dir", data_dir, *flags],
            cwd,
        )
        self.process = self._spawn(self._command)

    def _spawn(self, command):
        return subprocess.Popen(command, env=environment(**self.env), cwd=self._cwd, stdout=self._log, stderr=self._log)

    def start_again(self):
        """On the same port, once it has exited and taken its processes along."""
        self.process.wait(PATIENCE)
        wait_for(lambda: not self.status(), "its processes to end")
        banners = self.log.count("curl ")
        self.process = self._spawn([*self._command, "--port", self.url.rpartition(":")[2]])
        wait_for(lambda: self.log.count("curl ") > banners or self.process.poll() is not None, "the banner")
        assert self.process.poll() is None, self.log

    def __enter__(self):
        try:
            wait_for(lambda: "curl " in self.log or self.process.poll() is not None, "the banner")
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        return self._connect(self.printed("API").removesuffix("/v1"))

    def _connect(self, url):
        self.url = url
        self.key = self.env.get("INFERENCE_API_KEY") or self.printed("API key")
        self.http = self.client(self.key)
        plain = openai.DefaultHttpxClient(trust_env=False)
        self.sdk = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, http_client=plain)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.sdk.close()
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            print(self.log[-5000:])
            self._log.close()
            shutil.rmtree(DataDir(self.data_dir).redis_socket.parent, ignore_errors=True)  # a killed one leaves it

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def printed(self, label):
        return self.log.split(f"  {label}:", 1)[1].split()[0]

    def client(self, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, limits=limits, trust_env=False)

    def manage(self, *arguments):
        done = manage(*arguments, "--data-dir", self.data_dir, **self.env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def new_client(self):
        return self.client(self.manage("key", "create", "another app").strip())

    def is_ready(self, model=None):
        return self.http.get("/ready", params={"model": model} if model else {}).status_code == 200

    def wait_until_ready(self, model=None):
        start = len(self.log)
        wait_for(lambda: self.is_ready(model) or "Traceback" in self.log[start:], "readiness")
        assert "Traceback" not in self.log[start:], self.log
        return self

    def processes(self):
        return json.loads(self.manage("status", "--json"))["processes"]

    def status(self, data_dir=None):
        """What `status` prints, without starting it."""
        with override_settings(DATA_DIR=DataDir(data_dir or self.data_dir)):
            return pid_files.running()

    def find(self, role, model=None):
        (entry,) = (p for p in self.status() if p["role"] == role and model in (None, p["model"]))
        return psutil.Process(entry["pid"])

    def sql(self, statement):
        if url := self.env.get("DATABASE_URL"):
            connection = psycopg.connect(url, autocommit=True)
        else:
            connection = sqlite3.connect(self.data_dir / "db.sqlite3", timeout=PATIENCE, isolation_level=None)
        with closing(connection):
            return connection.execute(statement).fetchall()

    def stored(self, request_id):
        return self.http.get(f"/v1/requests/{request_id}").json()

    def wait_until_finished(self, request_id):
        return wait_for(lambda: (row := self.stored(request_id))["finished_at"] and row, "the request's end")


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def _server(command, stop_signal, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield
        finally:
            process.send_signal(stop_signal)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def redis_at(port):
    """The command that runs one, and its URL."""
    program = shutil.which("redis-server") or "valkey-server"
    command = [program, "--port", str(port), "--bind", "127.0.0.1", "--save", "", "--requirepass", "for-tests"]
    return command, f"redis://:for-tests@127.0.0.1:{port}/3"


@contextmanager
def redis_server():
    command, url = redis_at(port := free_port())
    with _server(command, signal.SIGTERM):
        wait_for(lambda: is_listening(port), "Redis")
        yield url


@contextmanager
def s3_server():
    """Yields the variables that name a bucket on it."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with _server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], signal.SIGKILL):
        wait_for(lambda: is_listening(port), "the S3 server")
        httpx.put(f"{url}/bucket", trust_env=False, timeout=PATIENCE).raise_for_status()
        yield s3_variables(url)


def s3_variables(url):
    keys = {"AWS_ACCESS_KEY_ID": "tests", "AWS_SECRET_ACCESS_KEY": "tests", "AWS_DEFAULT_REGION": "us-east-1"}
    local = {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    return {"INFERENCE_STORAGE_URL": "s3://bucket/a prefix", **keys, **local}


@contextmanager
def postgres_server():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "these tests need PostgreSQL's server programs"
    programs, port = Path(initdb).resolve().parent, str(free_port())
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        options = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        create = [initdb, "-D", "db", "-U", "tests", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, **options)
        run = [programs / "postgres", "-D", "db", "-p", port, "-h", "127.0.0.1", "-k", folder, "-F"]
        with _server(run, signal.SIGINT, **options):
            probe = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port, "-U", "tests"]
            wait_for(lambda: subprocess.run(probe).returncode == 0, "PostgreSQL")
            yield f"postgres://tests@127.0.0.1:{port}/postgres"
