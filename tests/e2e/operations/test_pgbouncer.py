"""The service on PostgreSQL through a PgBouncer in transaction mode, which has its default settings otherwise."""

import os
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.batch_files import ended, jsonl, results, submit
from tests.e2e.operations.test_serve import one_line
from tests.e2e.service import CREDENTIALS, Service, _server, free_port, is_listening, manage, postgres_server, wait_for

TEXT = {"model": "tiny", "prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
SETTINGS = """
[databases]
* = host=127.0.0.1 port={server}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
default_pool_size = 4
server_round_robin = 1
"""
SHOW_TIMEOUT = """
from django.db import connection, transaction
show = lambda: print(*connection.cursor().execute("SHOW idle_in_transaction_session_timeout").fetchone())
transaction.atomic(show)()
show()
"""


@contextmanager
def pgbouncer(server_url):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "these tests need PgBouncer"
    server, port = urlsplit(server_url).port, free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "pgbouncer.ini").write_text(SETTINGS.format(server=server, port=port))
        Path(folder, "users.txt").write_text('"tests" ""\n')
        options = {"cwd": folder}
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(folder, options.setdefault("user", "nobody"))
        with _server([program, "pgbouncer.ini"], signal.SIGKILL, **options):
            wait_for(lambda: is_listening(port), "PgBouncer")
            yield server_url.replace(f":{server}/", f":{port}/")


@pytest.fixture(scope="module")
def database_url():
    with postgres_server() as direct, pgbouncer(direct) as pooled:
        yield pooled


@pytest.fixture(scope="module")
def shared_service(checkpoint, tmp_path_factory, database_url):
    flags = ["--model", checkpoint, "--served-model-name", "tiny"]
    with Service(tmp_path_factory.mktemp("pgbouncer"), *flags, DATABASE_URL=database_url, **CREDENTIALS) as service:
        yield service


def test_requests_and_batches_are_served(service):
    answer = service.http.post("/v1/completions", json=TEXT).json()
    assert service.stored(answer["id"])["response"] == answer
    batch = ended(service.sdk, submit(service.sdk, jsonl([TEXT] * 20)))
    assert len(results(service.sdk, batch.output_file_id)) == 20
    assert "the database" not in service.log


def test_an_idle_transaction_has_a_time_limit_that_other_clients_do_not_inherit(service):
    assert service.manage("shell", "--no-imports", "-c", SHOW_TIMEOUT).split() == ["10s", "0"]


def test_backup_says_what_to_do_on_postgresql(service, tmp_path):
    assert "pg_dump" in one_line(manage("backup", "copy", cwd=tmp_path, **service.env))
    assert list(tmp_path.iterdir()) == []


def test_a_database_with_no_tables_is_no_installation(database_url, tmp_path):
    empty = database_url.removesuffix("postgres") + "template1"
    assert "no installation" in one_line(manage("key", "create", "an app", cwd=tmp_path, DATABASE_URL=empty))
