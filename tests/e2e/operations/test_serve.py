"""Starting, stopping and starting again."""

import json
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.e2e.service import PATIENCE, ROOT, Service, environment, free_port, is_running, manage, wait_for


def paste_curl(service):
    (line,) = (line for line in service.log.splitlines() if line.lstrip().startswith("curl "))
    done = subprocess.run(line, shell=True, env=environment(no_proxy="*"), capture_output=True, check=True)
    return json.loads(done.stdout)


def log_in(client, password, **headers):
    """Cookies are carried by hand, since a proxy's secure ones wouldn't be sent over plain HTTP."""
    token = client.get("/admin/login/", headers=headers).cookies["inference_csrf"]
    form = {"username": "admin", "password": password, "csrfmiddlewaretoken": token}
    return client.post("/admin/login/", data=form, headers={**headers, "Cookie": f"inference_csrf={token}"})


def one_line(done):
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def test_secrets_are_shown_once_state_is_kept_and_nothing_outlives_the_supervisor(checkpoint, tmp_path):
    data, template = tmp_path / "my data", tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}", encoding="utf-8-sig")
    with Service(data, "--model", checkpoint.name, "--chat-template", template, cwd=checkpoint.parent) as first:
        key, password = first.key, first.printed("Password")
        answer = paste_curl(first.wait_until_ready())
        assert (answer["model"], answer["object"]) == (checkpoint.name, "chat.completion")
        as_text = first.http.post("/v1/completions", json={"model": checkpoint.name, "prompt": "Hello!"}).json()
        assert answer["usage"]["prompt_tokens"] == as_text["usage"]["prompt_tokens"]
        assert log_in(first.client(), password).status_code == 302
        processes = psutil.Process(first.process.pid).children(recursive=True)
        files = [path for path in data.rglob("*") if path.is_file()]
        assert not any(secret.encode() in path.read_bytes() for path in files for secret in (key, password))
        assert not any(path.stat().st_mode & 0o077 for path in [data, *files])
    assert first.process.returncode == 0
    wait_for(lambda: not any(map(is_running, processes)), "Ctrl-C to stop everything")
    assert first.processes() == []

    flags = ["--model", checkpoint, "--served-model-name", "it's new", "--max-model-len", "64"]
    with Service(data, *flags) as second:
        assert key not in second.log and password not in second.log
        assert paste_curl(second.wait_until_ready())["choices"][0]["finish_reason"] in ("length", "stop")
        models = second.client(key).get("/v1/models").json()["data"]
        assert [(model["id"], model["max_model_len"]) for model in models] == [("it's new", 64)]
        assert second.client(key).get(f"/v1/requests/{answer['id']}").json()["response"] == answer
        processes = psutil.Process(second.process.pid).children(recursive=True)
        second.find("engine").suspend()
        second.process.kill()
        wait_for(lambda: not any(map(is_running, processes)), "everything to die with the supervisor")


def test_status_names_every_process_and_only_the_engine_has_torch(service):
    processes = service.processes()
    expected = [("web", None), ("redis", None), ("node", None), ("worker", "tiny"), ("engine", "tiny")]
    assert [(process["role"], process["model"]) for process in processes] == expected
    pids = [service.process.pid, *(process["pid"] for process in processes)]
    with_torch = [pid for pid in pids if any("libtorch" in m.path for m in psutil.Process(pid).memory_maps())]
    assert with_torch == [processes[-1]["pid"]]


def test_only_loopback_is_listened_on_and_redis_is_closed_to_other_users(service):
    assert {c.laddr.ip for c in service.find("web").net_connections("inet")} == {"127.0.0.1"}
    redis = service.find("redis")
    assert redis.net_connections("inet") == []
    (path,) = {Path(c.laddr) for c in redis.net_connections("unix")}
    assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)


def test_behind_a_proxy_the_admin_login_needs_one_setting(tmp_path):
    port = free_port()
    public = {"INFERENCE_PUBLIC_URL": f"https://localhost:{port}/", "INFERENCE_ADMIN_PASSWORD": "for the proxy"}
    with Service(tmp_path, "--port", str(port), **public) as service:
        direct = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)
        assert log_in(direct, "for the proxy", Origin="https://elsewhere.example").status_code == 403
        response = log_in(direct, "for the proxy", Origin=f"https://localhost:{port}")
        assert response.status_code == 302
        assert "Secure" in response.headers["set-cookie"]
        headers = {"Host": "inference.example", "Authorization": f"Bearer {service.key}"}
        assert direct.get("/v1/models", headers=headers).json()["data"] == []


def test_a_second_serve_on_one_data_folder_is_refused(service):
    assert "already using" in one_line(manage("serve", "--port", "0", "--data-dir", service.data_dir))
    assert service.is_ready()


def test_a_busy_port_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"Port {port} is already in use" in one_line(manage("serve", "--port", port, "--data-dir", tmp_path))


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"PATH": "/nonexistent"}, "redis-server"),
        ([], {"REDIS_URL": "unix:///dev/null"}, "Can't reach the Redis at REDIS_URL"),
        ([], {"DATABASE_URL": "sqlite:////dev/null/db"}, "Can't use the database"),
        ([], {"DATABASE_URL": "mysql://db"}, "DATABASE_URL must start with"),
        ([], {"INFERENCE_MAX_QUEUE": "many"}, "INFERENCE_MAX_QUEUE must be"),
        ([], {"INFERENCE_API_KEY": "two words"}, "INFERENCE_API_KEY must be"),
        (["--model", "m", "--quantization", "bitsandbytes"], {}, "--quantization"),
        (["--model", "m", "--chat-template", "{% if %}"], {}, "--chat-template"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(tmp_path, flags, env, words):
    assert words in one_line(manage("serve", "--port", "0", "--data-dir", tmp_path, *flags, **env))


def test_a_wheel_serves_from_anywhere_with_its_admin_styles(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    for package in ("engine", "inference_site", "workers"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target, source]
    subprocess.run([sys.executable, "-m", "pip", "-q", *install], check=True)
    shutil.rmtree(source)
    for pattern in ("*.html", "*.css", "*.js", "*.svg"):
        assets = [path.relative_to(ROOT) for path in (ROOT / "inference_site").rglob(pattern)]
        assert assets and all((target / path).exists() for path in assets)

    program = target / "bin" / "inference-site"
    with Service(tmp_path / "data", program=program, cwd=tmp_path, PYTHONPATH=str(target)) as service:
        assert paste_curl(service)["object"] == "list"
        assert service.find("web").environ()["PYTHONPATH"] == str(target)
        assert "/static/unfold/css/styles.css" in service.http.get("/admin/login/").text
        assert service.http.get("/static/unfold/css/styles.css").headers["content-type"].startswith("text/css")
        assert service.http.get("/static/console/playground.js").status_code == 200
