from dataclasses import replace

import pytest
from django.core.exceptions import ValidationError

from inference_site.registry.models import Replica, ServedModel
from tests.inference_site.conftest import INFO

pytestmark = [pytest.mark.django_db, pytest.mark.filterwarnings("ignore:No directory at")]


def test_a_command_line_replaces_the_models_of_the_last_one_and_leaves_the_admins_alone(model):
    ServedModel.apply_command_line({"old": "owner/old"}, {})
    ServedModel.apply_command_line({"new": "owner/new"}, {})
    assert dict(ServedModel.objects.values_list("name", "enabled")) == {"m": True, "old": False, "new": True}


def test_a_dropped_flag_returns_to_its_default_and_an_edit_in_the_admin_stays():
    ServedModel.apply_command_line({"a": "owner/a"}, {"max_model_len": 64, "enable_prefix_caching": False})
    edited = ServedModel.named("a")
    edited.max_num_seqs = 3
    edited.save()
    ServedModel.apply_command_line({"a": "owner/a"}, {"dtype": "float32"})
    config = ServedModel.named("a").engine_config()
    assert (config.max_model_len, config.enable_prefix_caching) == (None, True)
    assert (config.max_num_seqs, config.dtype) == (3, "float32")


def test_a_relative_folder_keeps_its_name_and_is_found_from_anywhere(tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    monkeypatch.chdir(tmp_path)
    model = ServedModel(source="./folder")
    model.full_clean()
    assert (model.name, model.source) == ("./folder", str(tmp_path / "folder"))


@pytest.mark.parametrize("named", ["./folder", "owner/draft"])
def test_a_draft_models_folder_is_found_from_anywhere_too(tmp_path, monkeypatch, named):
    (tmp_path / "folder").mkdir()
    monkeypatch.chdir(tmp_path)
    model = ServedModel(source="owner/a", speculative_config={"model": named, "num_speculative_tokens": 3})
    model.full_clean()
    assert model.speculative_config == {"model": named.replace(".", str(tmp_path)), "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    "bad", [{"max_num_seqs": 0}, {"limit_mm_per_prompt": [1]}, {"chat_template": "{% if"}, {"name": "two\nlines"}]
)
def test_a_bad_setting_is_refused_beside_its_field(bad):
    with pytest.raises(ValidationError) as raised:
        ServedModel(source="owner/a", **bad).full_clean()
    assert raised.value.message_dict.keys() == bad.keys()


def test_an_ended_replica_stays_ended(model):
    replica = Replica.begin(model, "a node")
    assert replica.end("why")
    replica.report_download(1, 2)
    replica.become_ready(INFO)
    assert not replica.end("another reason")
    assert list(model.replicas.values_list("state", "error")) == [("stopped", "why")]


def test_a_model_that_failed_to_load_is_broken_until_it_loads_or_is_saved(model):
    Replica.begin(model, "a node").end("no such file", failed=True)
    retry = Replica.begin(model, "a node")
    assert model.is_broken()
    retry.become_ready(INFO)
    retry.end("killed")
    assert not model.is_broken()
    Replica.begin(model, "a node").end("no such file", failed=True)
    model.save()
    assert not model.is_broken()


def test_the_admin_shows_how_far_a_download_is(model, admin_client):
    Replica.begin(model, "a node").report_download(2**20, 2**30)
    page = admin_client.get("/admin/registry/servedmodel/").text.replace("\xa0", " ")
    assert "downloading" in page and "1.0 MB of 1.0 GB" in page


def test_the_admin_shows_names_and_errors_as_text(admin_client):
    model = ServedModel.objects.create(name="<i>name</i>", source="<i>source</i>")
    Replica.begin(model, "<i>node</i>").end("<i>error</i>", failed=True)
    for path in ("", f"{model.pk}/change/", f"{model.pk}/delete/"):
        page = admin_client.get(f"/admin/registry/servedmodel/{path}").text
        assert "&lt;i&gt;name" in page and "<i>" not in page


def test_a_model_can_be_deleted_in_the_admin_and_its_requests_are_kept(model, replica, new_request, admin_client):
    request = new_request(status="completed", replica=replica)
    assert admin_client.post(f"/admin/registry/servedmodel/{model.pk}/delete/", {"post": "yes"}).status_code == 302
    request.refresh_from_db()
    assert (request.model, request.model_name) == (None, "m")


def test_a_name_that_defaults_to_a_taken_one_is_refused_in_the_form(admin_client):
    ServedModel.objects.create(name="owner/a", source="owner/a")
    choices = dict.fromkeys(["dtype", "device", "kernels", "load_format"], "auto")
    form = {"source": "owner/a", "name": "", "replica_count": 1, **choices}
    assert "already exists" in admin_client.post("/admin/registry/servedmodel/add/", form).text


def test_the_admin_shows_what_a_replica_is_doing_and_then_what_it_loaded(model, admin_client):
    replica = Replica.begin(model, "a node")
    replica.report_stage("loading weights")
    assert "Loading weights" in admin_client.get("/admin/registry/servedmodel/").text
    replica.become_ready(replace(INFO, revision="c" * 40, fingerprint="f" * 32))
    page = admin_client.get(f"/admin/registry/servedmodel/{model.pk}/status/").text
    assert "c" * 40 in page and "f" * 32 in page and "Update from the hub" in page and "Loading weights" not in page
