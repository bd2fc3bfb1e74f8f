"""A real Redis that is frozen, full, restricted or oddly addressed: the service works, or /ready says why not."""

import shutil
import subprocess
import time
from contextlib import contextmanager

import msgspec
import psutil
import pytest
from django.core.exceptions import ImproperlyConfigured
from redis import Redis

from inference_site.jobs.messaging import outbox
from inference_site.jobs.messaging.broker import Broker, broker, listener_channel, queue_name, replica_channel
from inference_site.jobs.values import AttemptId, Ended
from tests.e2e.service import PATIENCE, free_port, frozen, is_listening, wait_for
from tests.web_server import bearer, web_server

PASSWORD, ENCODED = "p@ss/;?w", "p%40ss%2F%3B%3Fw"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Listens on a port, on a port with TLS, and on a socket."""
    folder, port, tls_port = tmp_path_factory.mktemp("redis"), free_port(), free_port()
    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert -subj /CN=x"
    )
    subprocess.run([*certify.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    flags = f"--port {port} --tls-port {tls_port} --bind 127.0.0.1 --unixsocket socket --save"
    tls = "--tls-cert-file cert --tls-key-file key --tls-auth-clients no"
    command = [shutil.which("redis-server") or "valkey-server", *flags.split(), "", *tls.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: is_listening(port) and (folder / "socket").exists(), "Redis")
            yield {"port": port, "tls_port": tls_port, "folder": folder, "pid": process.pid}
        finally:
            process.kill()


@pytest.fixture
def admin(server, settings):
    """A client that may do anything. The service's own is the user `app`."""
    with Redis("127.0.0.1", server["port"], db=2, protocol=2, socket_timeout=PATIENCE) as client:
        client.flushall()
        client.execute_command("ACL", "SETUSER", "app", "reset", "on", f">{PASSWORD}", "~*", "&*", "+@all")
        settings.REDIS_URL = f"redis://app:{ENCODED}@127.0.0.1:{server['port']}/2"
        broker.cache_clear()
        yield client
        broker.cache_clear()


@contextmanager
def changed(admin, change, undo):
    admin.execute_command(*change.split())
    try:
        yield
    finally:
        admin.execute_command(*undo.split())


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    ("change", "undo", "cause"),
    [
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "maxmemory"),
        ("ACL SETUSER app resetchannels", "ACL SETUSER app &*", "no permission for a channel"),
        ("ACL SETUSER app -subscribe", "ACL SETUSER app +subscribe", "no permission for a command"),
        ("ACL SETUSER app -brpop", "ACL SETUSER app +brpop", "no permission for a command"),
        ("ACL SETUSER app resetkeys ~model:*", "ACL SETUSER app ~*", "no permission for a key"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "NOREPLICAS"),
    ],
)
def test_ready_names_what_keeps_redis_from_working_and_requests_are_still_accepted(admin, model, change, undo, cause):
    with web_server() as web:
        client = web.client(bearer())
        with changed(admin, change, undo):
            response = client.get("/ready")
            assert (response.status_code, response.json()["error"]["code"]) == (503, "redis_unavailable")
            assert cause in response.json()["error"]["message"]
            body = {"model": "m", "prompt": "a", "background": True}
            assert client.post("/v1/completions", json=body).status_code == 202
        assert client.get("/ready").status_code == 200


def test_a_wrong_password_is_named(admin, settings):
    settings.REDIS_URL = settings.REDIS_URL.replace(ENCODED, "wrong")
    assert "password" in Broker().problem()


@pytest.mark.parametrize(
    "url",
    [
        "redis://{login}@127.0.0.1:{port}/2?socket_timeout=5",
        "redis://{login}@127.0.0.1:{port}?db=2&decode_responses=true&protocol=3&max_connections=1&client_name=ours",
        "redis://127.0.0.1:{port}/2?username=app&password={password}&health_check_interval=10&retry_on_timeout=1",
        "unix://{login}@{folder}/socket?socket_timeout=5&db=2",
        "rediss://{login}@127.0.0.1:{tls_port}/2?ssl_ca_certs={folder}/cert&socket_connect_timeout=5",
        "rediss://{login}@127.0.0.1:{tls_port}/2?ssl_cert_reqs=CERT_NONE",
    ],
)
def test_a_url_with_options_works(server, admin, settings, url):
    settings.REDIS_URL = url.format(**server, login=f"app:{ENCODED}", password=ENCODED)
    with changed(admin, "ACL SETUSER default off", "ACL SETUSER default on"):
        assert broker().problem() is None
        broker().enqueue("a request", 1)
        broker().flush(PATIENCE)
    assert b"a request" in admin.rpop(queue_name(1))


@pytest.mark.django_db(transaction=True)
def test_a_timeout_in_the_url_never_interrupts_the_wait_for_messages(admin, settings):
    settings.REDIS_URL += "?socket_timeout=0.01"
    with web_server():
        subscribers = wait_for(lambda: {client["id"] for client in admin.client_list("pubsub")})
        time.sleep(0.2)
        assert {client["id"] for client in admin.client_list("pubsub")} == subscribers


def test_a_certificate_is_checked_unless_the_url_says_otherwise(server, admin, settings):
    settings.REDIS_URL = f"rediss://127.0.0.1:{server['tls_port']}/2"
    broker().enqueue("a request", 1)
    broker().flush(PATIENCE)
    assert broker().problem() and not admin.keys()


@pytest.mark.parametrize(
    ("ending", "said"),
    [("?colour=red", "'colour'"), ("?ssl=true", "rediss://"), ("?db=two", "'db'"), (":secret/", "host and port")],
)
def test_a_url_that_cannot_work_is_refused_by_name(settings, ending, said):
    settings.REDIS_URL = f"redis://127.0.0.1{ending}"
    with pytest.raises(ImproperlyConfigured, match=said) as raised:
        Broker()
    assert "secret" not in str(raised.value)


def test_senders_never_wait_for_a_frozen_redis_and_what_waits_is_bounded_and_in_order(server, admin, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BYTES", 50_000)
    monkeypatch.setattr("inference_site.jobs.messaging.broker.client_options", lambda: options)
    options = {"port": server["port"], "host": "127.0.0.1", "socket_timeout": PATIENCE, "protocol": 2}
    with admin.pubsub(ignore_subscribe_messages=True) as subscription:
        subscription.subscribe(listener_channel("a"), replica_channel(1))
        wait_for(lambda: admin.pubsub_numsub(replica_channel(1))[0][1])
        with frozen(psutil.Process(server["pid"])):
            for number in range(0, 1000, 2):
                broker().tell_listener("a", [Ended(str(number))])
                broker().tell_replica(1, AttemptId(str(number + 1), 1))
            broker().enqueue("a request", 1)
        broker().flush(PATIENCE)
        broker().tell_replica(1, AttemptId("last", 1))
        heard = []
        for message in subscription.listen():
            content = msgspec.msgpack.decode(message["data"])
            if (name := content[0][1] if message["channel"] == b"web:a" else content[1]) == "last":
                break
            heard.append(int(name))
    assert 100 < len(heard) < 200 and heard == list(range(len(heard)))
