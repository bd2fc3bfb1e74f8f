"""Failed logins behind real proxies, set up as the docs and `compose.yaml` say. Each browser has its own address."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.compose import compose
from tests.e2e.service import PASSWORD, PATIENCE, ROOT, free_port, is_listening, wait_for

NGINX, CADDY = (shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("nginx", "caddy"))
needs_nginx = pytest.mark.skipif(not NGINX, reason="nginx isn't installed")
needs_caddy = pytest.mark.skipif(not CADDY, reason="Caddy isn't installed")


def documented(language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[1]


@contextmanager
def running(command, port, folder):
    with subprocess.Popen(command, cwd=folder, env={"HOME": folder}) as process:
        try:
            wait_for(lambda: is_listening(port) or process.poll() is not None, "the proxy")
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def nginx(upstream, folder):
    port, location = free_port(), documented("nginx").replace("http://127.0.0.1:8000", upstream)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    http = f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid pid; error_log stderr; events {{}} {http}")
    return running([NGINX, "-e", "stderr", "-p", folder, "-c", "nginx.conf"], port, folder)


def caddy(site, folder):
    port, body = free_port(), site.partition("{")[2]
    (folder / "Caddyfile").write_text(f"{{\nadmin off\n}}\nhttp://:{port} {{\nbind 127.0.0.1{body}")
    return running([CADDY, "run", "--config", "Caddyfile"], port, folder)


def compose_proxy(upstream, folder, **variables):
    site = compose(**variables)["configs"]["proxy"]["content"]
    return caddy(re.sub(r"dynamic a web 8000 \{.*?\}", f"to {upstream}", site, flags=re.S), folder)


def log_in(url, address, password, claiming=None):
    transport = httpx.HTTPTransport(local_address=address)
    headers = {"X-Forwarded-For": claiming} if claiming else {}
    with httpx.Client(base_url=url, headers=headers, transport=transport, timeout=PATIENCE, trust_env=False) as browser:
        token = browser.get("/admin/login/").cookies["inference_csrf"]
        form = {"username": "admin", "password": password, "csrfmiddlewaretoken": token}
        return browser.post("/admin/login/", data=form)


def assert_each_address_counts_alone(url, guesser):
    for number in range(5):  # a blank password counts as a guess, and takes no time to hash
        log_in(url, guesser, "", claiming=f"192.0.2.{number}" if number % 2 else None)
    assert "Too many failed logins" in log_in(url, guesser, PASSWORD, claiming="192.0.2.100").text
    assert log_in(url, "127.0.0.2", PASSWORD).status_code == 302


@needs_nginx
def test_behind_the_documented_nginx(service, tmp_path):
    with nginx(service.url, tmp_path) as url:
        assert_each_address_counts_alone(url, "127.0.0.11")


@needs_caddy
def test_behind_the_documented_caddy(service, tmp_path):
    with caddy(documented("caddyfile").replace("127.0.0.1:8000", service.url), tmp_path) as url:
        assert_each_address_counts_alone(url, "127.0.0.12")


@needs_caddy
def test_behind_the_proxy_of_compose(service, tmp_path):
    with compose_proxy(service.url, tmp_path) as url:
        assert_each_address_counts_alone(url, "127.0.0.13")


@needs_nginx
@needs_caddy
def test_behind_the_documented_nginx_in_front_of_compose(service, tmp_path):
    public = {"INFERENCE_PUBLIC_URL": "https://llm.example.com"}
    with compose_proxy(service.url, tmp_path, **public) as inner, nginx(inner, tmp_path) as url:
        assert_each_address_counts_alone(url, "127.0.0.14")
