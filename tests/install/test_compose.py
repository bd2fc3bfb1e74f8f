"""What `docker compose up` would start. No container runs here."""

import shlex

import pytest
import yaml
from asgiref.sync import async_to_sync
from django.core.management import call_command
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from inference_site.registry.models import ServedModel
from tests.compose import compose
from tests.e2e.service import ROOT

OURS = ("setup", "web", "worker")


@pytest.mark.django_db(transaction=True)
def test_a_plain_up_keeps_the_model_of_the_last_one():
    def up(**variables):
        command = compose(**variables)["services"]["setup"]["command"]
        call_command("setup", *(shlex.split(command) if isinstance(command, str) else command))
        return list(ServedModel.objects.filter(enabled=True).values_list("source", flat=True))

    assert up(MODEL="/models/my model") == up() == ["/models/my model"]
    assert up(MODEL="owner/next") == ["owner/next"]
    assert "--model" not in (ROOT / "Dockerfile").read_text()


def test_every_process_gets_all_of_the_env_file_but_the_paths_of_its_volumes():
    given = {"DATABASE_URL": "postgres://db/ours", "REDIS_URL": "redis://ours", "INFERENCE_SECRET_KEY": "ours"}
    for name in OURS:
        service = compose(**given, FORWARDED_ALLOW_IPS="192.0.2.1")["services"][name]
        assert [file["path"] for file in service["env_file"]] == [".env"]
        overriding = {name: value for name, value in service["environment"].items() if value is not None}
        assert "192.0.2.1" in overriding.pop("FORWARDED_ALLOW_IPS").split(",")
        assert overriding == given | {
            "INFERENCE_DATA_DIR": "/data",
            "INFERENCE_STORAGE_DIR": "/storage",
            "HF_HOME": "/models",
        }


def test_the_worker_alone_asks_for_the_gpus_and_the_file_for_cpus_takes_that_back():
    asking = {name: service["deploy"] for name, service in compose()["services"].items() if "deploy" in service}
    gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
    assert asking == {"worker": {"resources": {"reservations": {"devices": [gpus]}}}}
    cpu = yaml.safe_load((ROOT / "compose.cpu.yaml").read_text().replace("!reset null", "reset"))["services"]
    assert cpu == {"worker": {"deploy": "reset"}, "setup": {"build": {"args": {"TORCH": "cpu"}}}}


def test_one_service_builds_the_image_and_no_other_pulls_a_strangers():
    services = compose()["services"]
    assert [name for name in services if "build" in services[name]] == ["setup"]
    assert [(services[name]["image"], services[name]["pull_policy"]) for name in OURS] == [
        ("inference-site", policy) for policy in ("build", "never", "never")
    ]


@pytest.mark.parametrize("proxy", ["172.18.0.5", "192.168.16.2"])
@pytest.mark.parametrize("browser", ["203.0.113.7", "192.168.1.20"])
def test_a_web_process_believes_the_proxy_on_dockers_networks(proxy, browser):
    async def application(scope, *_):
        assert scope["client"][0] == browser

    trusted = compose()["services"]["web"]["environment"]["FORWARDED_ALLOW_IPS"]
    for forwarded in (browser, f"{browser}, 172.18.0.1"):  # the second has also come through a proxy on the host
        scope = {"type": "http", "client": (proxy, 1), "headers": [(b"x-forwarded-for", forwarded.encode())]}
        async_to_sync(ProxyHeadersMiddleware(application, trusted))(scope, None, None)
