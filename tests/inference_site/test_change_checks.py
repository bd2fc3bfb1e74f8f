"""A node checks a change to a working model before it is saved, from the console and the API alike."""

import shutil

import msgspec
import pytest
from django.utils import timezone

from engine import InvalidConfig, LoadError
from engine.loader.preflight import ModelFiles
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Check, Findings, Node
from tests.checkpoints import make_checkpoint
from tests.inference_site.api.test_automation import call  # noqa: F401
from tests.inference_site.conftest import INFO
from workers.devices.node_report import NodeMeter
from workers.node import checker

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:No directory at")

FITS = {
    "family": "llama",
    "route": "own",
    "media_limits": {},
    "has_chat_template": True,
    **dict.fromkeys(["context", "weight_bytes", "cache_bytes", "total_bytes"], 1),
    "room": {"device": "RAM", "total_bytes": 2, "free_bytes": 1},
}
BAD = [
    {"max_model_len": 513},
    {"source": "/no/such/folder"},
    {"chat_template": "{{ (7 ** 8000000) > 1 }}"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("working"))


@pytest.fixture
def working(db, folder, monkeypatch):
    """A running model, whose node answers a check when it is first polled."""
    poll = Check.poll

    def answer_and_poll(check):
        assert Check.claim("another node") is None
        assert checker.answer_check("a node", NodeMeter("a node"))
        return poll(check)

    def examine(config, *_):
        """In this process, which is quicker."""
        try:
            ModelFiles(config)
        except InvalidConfig as error:
            raise LoadError(str(error)) from error
        return msgspec.convert(FITS, Findings)

    monkeypatch.setattr(checker, "_examine", examine)
    monkeypatch.setattr(Check, "poll", answer_and_poll)
    monkeypatch.setattr("inference_site.common.threads.close_old_connections", lambda: None)
    Node.objects.create(name="a node", cores=1, memories=[], heard_at=timezone.now())
    model = ServedModel.objects.create(name="m", source=str(folder))
    Replica.begin(model, "a node").become_ready(INFO)
    Replica.objects.update(heartbeat_at=timezone.now().replace(year=3000))
    return model


def save_form(client, model, **changes):
    form = {name: value for name, value in model.settings.items() if value is not None} | {"name": "m"}
    return client.post(f"/admin/registry/servedmodel/{model.pk}/change/", form | changes)


@pytest.mark.parametrize("change", BAD)
def test_what_a_check_catches_is_refused_beside_its_field(working, call, admin_client, change):
    (field,) = change
    refused = call("PATCH", f"/api/models/{working.pk}", change)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, field)
    assert list(save_form(admin_client, working, **change).context["adminform"].form.errors) == [field]
    assert ServedModel.objects.get().settings == working.settings


def test_a_new_model_is_checked_if_the_caller_asks(working, call):
    assert call("POST", "/api/models?check=true", {"source": "/no/such/folder"}).json()["error"]["param"] == "source"
    assert call("POST", "/api/models?check=yes", {"source": working.source}).json()["error"]["param"] == "check"
    assert call("POST", "/api/models?check=true", {"source": working.source}).status_code == 201
    assert ServedModel.objects.count() == 2


def test_a_good_change_is_saved(working, call, admin_client):
    assert call("PATCH", f"/api/models/{working.pk}", {"max_model_len": 64}).json()["max_model_len"] == 64
    assert save_form(admin_client, working, max_model_len=32).status_code == 302
    assert (ServedModel.objects.get().max_model_len, Check.objects.count()) == (32, 2)


def test_with_no_node_to_ask_a_change_is_saved_untested(working, call):
    Node.objects.all().delete()
    assert call("PATCH", f"/api/models/{working.pk}", {"max_model_len": 513}).status_code == 200
    assert ServedModel.objects.get().is_untested


def test_a_running_model_whose_weights_are_half_copied_is_not_reloaded(working, call, admin_client, folder, tmp_path):
    weights = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    ServedModel.objects.update(source=weights.parent)
    assert "incomplete" in call("PATCH", f"/api/models/{working.pk}", {"max_num_seqs": 2}).text
    assert call("POST", f"/api/models/{working.pk}/restart").status_code == 409
    page = admin_client.post(f"/admin/registry/servedmodel/{working.pk}/control/", {"action": "restart"}, follow=True)
    assert "It was left running as it is" in page.text and ServedModel.objects.get().restarts == 0


def test_web_compiles_no_template(model, call, admin_client, monkeypatch):
    monkeypatch.delattr("jinja2.Environment._parse")
    template = {"chat_template": "{{ (7 ** 8000001) > 1 }}"}
    assert call("POST", "/api/models", {"source": "owner/a", **template}).status_code == 201
    assert call("PATCH", f"/api/models/{model.pk}", template).status_code == 200
    assert save_form(admin_client, model, **template).status_code == 302
    form = {name: value for name, value in model.settings.items() if value is not None} | template
    assert "checking" in admin_client.post(f"/admin/registry/servedmodel/check/?model={model.pk}", form).text
