import base64
import gzip
import socket
import ssl
import subprocess
import threading
import time
from dataclasses import replace
from ipaddress import ip_network
from urllib.parse import quote

import pytest

from engine.media import urls
from engine.media.urls import FetchRule, read_url
from engine.types.errors import BadMedia
from tests.media import LOOPBACK, Reply, data_url, redirect, serving

CONTENT = bytes(range(256))
BASE64 = base64.b64encode(CONTENT).decode()
RULE = FetchRule(LOOPBACK)


@pytest.fixture
def site():
    with serving({"/a": CONTENT}) as site:
        yield site


@pytest.fixture
def names(monkeypatch):
    """Stands in for the resolver. Each look-up of a name takes the next of its answers."""
    answers = {}

    def resolve(host, port, **options):
        found = [host] if host == "127.0.0.1" else answers[host].pop(0) if answers.get(host) else None
        if not found:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return answers


@pytest.mark.parametrize(
    "address",
    """
    0.0.0.0 10.1.2.3 100.64.0.1 100.127.255.255 127.0.0.1 127.9.9.9 169.254.1.1 172.16.0.1 172.31.255.255 192.0.0.9
    192.0.2.1 192.88.99.1 192.168.1.1 198.19.0.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 ::ffff:8.8.8.8 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2001:db8::1 2002:a00:1::1
    fc00::1 fd12::1 fe80::1 fe80::1%eth0 fec0::1 ff0e::1 localhost 0x7f.1 2130706433
    """.split(),  # noqa: SIM905
)
def test_an_address_that_isnt_public_is_refused(address):
    assert not FetchRule().permits(address)


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "100.128.0.1", "172.32.0.1", "223.1.1.1", "2606:4700::1", "2001:200::1"]
)
def test_a_public_address_is_permitted(address):
    assert FetchRule().permits(address)


def test_an_operator_can_allow_more():
    rule = FetchRule((ip_network("10.1.0.0/16"), ip_network("fd12::/16")))
    assert all(map(rule.permits, ["10.1.2.3", "fd12::1", "8.8.8.8"]))
    assert not any(map(rule.permits, ["10.2.0.1", "fd13::1", "127.0.0.1"]))


@pytest.mark.parametrize(
    "url",
    [
        data_url(CONTENT, "text/plain"),
        f"data:;base64,{BASE64}",
        f" DATA:image/png; charset=utf-8; BASE64, {BASE64}\n",
        "data:image/png;base64," + base64.encodebytes(CONTENT).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + BASE64.rstrip("="),
        "data:image/png;base64," + base64.urlsafe_b64encode(CONTENT).decode(),
        "data:image/png;base64," + quote(BASE64, safe=""),
        "data:image/png," + quote(CONTENT),
    ],
    ids=range(8),
)
def test_data_urls_are_read_as_people_write_them(url, monkeypatch):
    monkeypatch.setattr(urls, "CHUNK_BYTES", 7)
    assert read_url(url, FetchRule(max_bytes=256)) == CONTENT
    with pytest.raises(BadMedia, match="larger than the limit of 255 bytes"):
        read_url(url, FetchRule(max_bytes=255))


@pytest.mark.parametrize(
    "url, message",
    [
        (BASE64, 'bare base64. Put its type before it, as in "data:image/jpeg;base64,"'),
        (f"data:image/png,{BASE64}", 'Put ";base64" before the comma'),
        ("data:image/png;base64", "without a comma"),
        ("data:image/png;base64,", "nothing in it"),
        *((f"data:;base64,{text}", "base64 is broken") for text in ("b'AAAA'", "AAAAA", "AAAé", "AAA\ud800")),
        *((url, "must be a data:, http") for url in ("", "cat.png", "file:///cat.png", "ftp://cats.test/cat.png")),
        *(
            (url, "isn't a valid URL")
            for url in ("http://", "http://[", "http://a.test:x/", "http://a b/", "http://a..b")
        ),
        ("http://unknown.test/", "host name isn't known"),
    ],
)
def test_a_bad_url_says_what_is_wrong(url, message, names):
    with pytest.raises(BadMedia, match=message):
        read_url(url)


def test_a_url_is_fetched_once_and_directly(site, monkeypatch):
    with serving({}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.origin)
        assert read_url(site.url("/a#part"), RULE) == CONTENT
    assert (site.hits, proxy.hits) == ({"/a": 1}, {})
    assert site.headers[0]["User-Agent"].startswith("inference-site/")


def test_a_path_is_escaped_once(site):
    site.routes["/caf%C3%A9%20x%2F?sig=a%2Bb&c=d"] = b"found"
    site.routes["/moved"] = redirect("/café x%2F?sig=a%2Bb&c=d")
    assert read_url(site.url("/café x%2F?sig=a%2Bb&c=d"), RULE) == read_url(site.url("/moved"), RULE) == b"found"


def test_loopback_is_refused_by_default_before_connecting(site, names):
    names["inner.test"] = [["127.0.0.1"]]
    for host in ("127.0.0.1", "inner.test"):
        with pytest.raises(BadMedia, match="isn't public") as refusal:
            read_url(site.url("/a").replace("127.0.0.1", host))
        assert "127" not in str(refusal.value)
    assert not site.hits


def test_the_address_that_was_checked_is_the_one_used(site, names):
    names["shifty.test"] = [["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]]
    assert read_url(site.url("/a").replace("127.0.0.1", "shifty.test"), RULE) == CONTENT
    assert names["shifty.test"] == [["127.0.0.2"]]
    assert site.headers[0]["Host"].startswith("shifty.test:")


def test_every_hop_is_checked(site):
    site.routes |= {"/inner": redirect(site.url("/a").replace(".1:", ".2:")), "/file": redirect("file:///cat.png")}
    with pytest.raises(BadMedia, match="isn't public"):
        read_url(site.url("/inner"), RULE)
    with pytest.raises(BadMedia, match="redirects to a URL that isn't http"):
        read_url(site.url("/file"), RULE)


def test_redirects_are_followed_up_to_the_limit(site):
    site.routes |= {"/1": redirect("a", 301), "/2": redirect(site.url("/1"), 308), "/3": redirect("/2")}
    assert read_url(site.url("/2"), replace(RULE, redirects=2)) == CONTENT
    with pytest.raises(BadMedia, match="redirects more than 2 times"):
        read_url(site.url("/3"), replace(RULE, redirects=2))


def test_a_password_goes_only_to_its_own_host(site):
    with serving({"/": redirect(site.url("/a"))}) as first:
        assert read_url(first.origin.replace("//", "//me:p%40ss@"), RULE) == CONTENT
    assert first.headers[0]["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert "Authorization" not in site.headers[0]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(CONTENT),
        Reply(CONTENT, headers={"Content-Length": None}),
        Reply(
            b"100\r\n" + CONTENT + b"\r\n0\r\n\r\n", headers={"Content-Length": None, "Transfer-Encoding": "chunked"}
        ),
        Reply(b"HTTP/1.1 200 OK\r\n\r\n" + CONTENT, 103, {"Content-Length": None}),
    ],
)
def test_the_size_limit_holds_however_a_body_is_sent(site, reply):
    site.routes["/b"] = reply
    assert read_url(site.url("/b"), replace(RULE, max_bytes=256)) == CONTENT
    with pytest.raises(BadMedia, match="larger than the limit of 255 bytes"):
        read_url(site.url("/b"), replace(RULE, max_bytes=255))


def test_the_size_limit_holds_after_decompression(site):
    site.routes["/b"] = Reply(gzip.compress(bytes(100_000)), headers={"Content-Encoding": "gzip"})
    assert read_url(site.url("/b"), RULE) == bytes(100_000)
    with pytest.raises(BadMedia, match="larger than the limit"):
        read_url(site.url("/b"), replace(RULE, max_bytes=1000))


@pytest.mark.parametrize(
    "reply, message",
    [
        (Reply(b"secret", 403), "answered with status 403"),
        (Reply(b"secret", 302), "answered with status 302"),
        (Reply(b"secret", "secret"), "answer is broken"),
        (Reply(b"secret", headers={"Content-Length": 100}), "cut short"),
        (Reply(b"secret", headers={"Content-Length": 2**40}), "larger than the limit of 256 MiB"),
        (Reply(b"secret", headers={"Transfer-Encoding": "chunked"}), "answer is broken"),
        (Reply(b"secret", headers={"Content-Encoding": "gzip"}), "answer is broken"),
        (Reply(gzip.compress(b"secret")[:-4], headers={"Content-Encoding": "gzip"}), "cut short"),
    ],
)
def test_a_bad_answer_is_refused_and_not_repeated(site, reply, message):
    site.routes["/b"] = reply
    with pytest.raises(BadMedia, match=message) as refusal:
        read_url(site.url("/b"), RULE)
    assert "secret" not in str(refusal.value)


def test_a_closed_port_is_refused():
    with socket.socket() as unused, pytest.raises(BadMedia, match="connection failed"):
        unused.bind(("127.0.0.1", 0))
        read_url(f"http://127.0.0.1:{unused.getsockname()[1]}/", RULE)


def assert_times_out(url):
    start = time.monotonic()
    with pytest.raises(BadMedia, match=r"within the limit of 0\.1 seconds"):
        read_url(url, replace(RULE, seconds=0.1))
    assert time.monotonic() - start < 5


@pytest.mark.parametrize(
    "reply", [Reply(bytes(999), body_pause=0.01), Reply(headers={"X": "x" * 999}, head_pause=0.01)]
)
def test_a_dripping_server_cant_outlast_the_deadline(site, reply):
    site.routes["/b"] = reply
    assert_times_out(site.url("/b"))


def test_a_silent_handshake_cant_outlast_the_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert_times_out(f"https://127.0.0.1:{silent.getsockname()[1]}/")


def test_a_slow_resolver_cant_outlast_the_deadline(monkeypatch):
    done = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: done.wait(10))
    assert_times_out("http://slow.test/")
    done.set()


def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path, names, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=cats.test -addext"
    arguments = [*command.split(), "subjectAltName=DNS:cats.test", "-keyout", key, "-out", certificate]
    subprocess.run(arguments, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    names["cats.test"] = [["127.0.0.1"]] * 2
    with serving({"/a": CONTENT}, tls) as site:
        url = site.url("/a").replace("127.0.0.1", "cats.test")
        with pytest.raises(BadMedia, match="certificate"):
            read_url(url, RULE)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert read_url(url, RULE) == CONTENT
        with pytest.raises(BadMedia, match="certificate"):
            read_url(site.url("/a"), RULE)
