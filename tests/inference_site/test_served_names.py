"""One model that answers to several names."""

import pytest
from django.core.exceptions import ValidationError
from django.test import Client

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError
from inference_site.jobs.dispatch import find_name
from inference_site.registry.aliases import Alias
from inference_site.registry.models import ServedModel
from tests.batch_files import jsonl

pytestmark = [pytest.mark.django_db, pytest.mark.filterwarnings("ignore:No directory at")]


@pytest.fixture(autouse=True)
def served(model):
    ServedModel.apply_command_line({"a": "owner/a"}, {"other_names": ["b", "c"]})
    return ServedModel.named("a")


def client_of(**key):
    return Client(headers={"Authorization": f"Bearer {ApiKey(name='an app', **key).issue()}"})


@pytest.mark.parametrize(("allowed", "listed"), [([], "mabc"), (["a"], "abc"), (["m"], "m")])
def test_a_key_has_all_of_a_models_names_or_none(allowed, listed):
    client = client_of(allowed_models=allowed)
    assert "".join(model["id"] for model in client.get("/v1/models").json()["data"]) == listed
    for name in "mabc":
        assert client.get(f"/v1/models/{name}").json().get("id") == (name if name in listed else None)


def test_a_key_that_is_limited_by_another_name_gets_the_first():
    made = client_of(operator=True).post("/api/keys", {"name": "k", "allowed_models": ["c"]}, "application/json")
    assert made.json()["allowed_models"] == ["a"]


@pytest.mark.parametrize(("allowed", "status"), [("a", "queued"), ("m", "failed")])
def test_a_batch_keeps_to_its_keys_limit_under_any_name(new_batch, app_key, allowed, status):
    ApiKey.objects.filter(pk=app_key.pk).update(allowed_models=[allowed])
    row = new_batch(jsonl([{"model": "b", "prompt": "a"}])).requests.get()
    assert (row.model_name, row.status) == ("a", status)


def test_names_last_as_long_as_the_command_line_gives_them(served):
    ServedModel.apply_command_line({"b": "owner/a"}, {"other_names": ["a"]})
    assert find_name("a").target.model == find_name("b").target.model == served
    ServedModel.apply_command_line({"b": "owner/a"}, {})
    for name in "ac":
        with pytest.raises(ApiError):
            find_name(name)


@pytest.mark.parametrize(("alias_has_the_name", "name"), [(False, "a"), (True, "a-v1")])
def test_a_restart_finds_its_model_though_that_was_renamed(served, alias_has_the_name, name):
    key = ApiKey.objects.create(name="an app", allowed_models=["a"])
    served.name = "a-v1"
    served.save()
    if alias_has_the_name:
        Alias.objects.create(name="a", model="a-v1")
    ServedModel.apply_command_line({"a": "owner/a"}, {"max_model_len": 64})
    key.refresh_from_db()
    assert (find_name("a").target.model, find_name("a").target.name, key.allowed_models) == (served, name, [name])


@pytest.mark.parametrize(("flags", "is_renamed"), [({}, True), ({"quantization": "int8"}, False)])
def test_a_new_name_renames_a_model_only_if_its_settings_are_the_same(served, flags, is_renamed):
    key = ApiKey.objects.create(name="an app", allowed_models=["a"])
    ServedModel.apply_command_line({"new": "owner/a"}, flags)
    key.refresh_from_db()
    assert (ServedModel.named("new") == served) == key.may_use("new") == served.row().get().enabled == is_renamed


@pytest.mark.parametrize("names", [["m"], [""], ["two\nlines"], list(map(str, range(64)))])
def test_a_bad_name_or_another_models_is_refused(served, names):
    with pytest.raises(ValidationError, match="name"):
        ServedModel.apply_command_line({"a": "owner/a"}, {"other_names": names})
    assert find_name("b").target.model == served


def test_a_new_model_cant_take_one_of_them():
    with pytest.raises(ValidationError, match="already a name of the model a"):
        ServedModel(name="b", source="owner/b").full_clean()
