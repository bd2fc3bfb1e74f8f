"""Adapters in the registry, with nodes whose answers the tests give."""

from dataclasses import replace

import pytest
from django.core.exceptions import ValidationError
from django.core.management import CommandError
from django.utils import timezone

from engine.types import LoraAdapter
from inference_site.jobs import dispatch
from inference_site.registry.adapters import Adapter, AdapterSource
from inference_site.registry.aliases import Alias
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.moves import change_alias
from inference_site.registry.nodes import NO_NODE, Check, Node
from tests.batch_files import jsonl
from tests.inference_site.conftest import INFO, answered, claim
from workers.serve.lora_flags import CommandLineAdapters, read_lora_modules

FOUND = LoraAdapter(name="sql", folder="/cache", digest="d" * 64, rank=8, revision="c" * 40)
LOAD = {"lora_name": "sql", "lora_path": "owner/sql"}


@pytest.fixture
def answers(monkeypatch, transactional_db):
    """What each node finds. The key "" is any node."""
    found = {"": FOUND}

    def poll(check):
        check.node, outcome = check.only_on or "some node", found.get(check.only_on, found[""])
        check.found_adapter, check.problem = (None, outcome) if isinstance(outcome, str) else (outcome, "")
        check.node = "" if outcome == NO_NODE else check.node
        return check

    monkeypatch.setattr(Check, "poll", poll)
    return found


@pytest.fixture
def adapter(model):
    return Adapter.objects.create(name="sql", model=model, source="owner/sql", found=FOUND)


def error_of(response):
    error = response.json()["error"]
    return response.status_code, error["param"], error["message"]


def test_vllms_routes_add_replace_and_remove_an_adapter_and_outdate_no_replica(answers, call, replica):
    assert call("POST", "/v1/load_lora_adapter", LOAD).status_code == 200
    assert error_of(call("POST", "/v1/load_lora_adapter", LOAD))[:2] == (400, "lora_name")
    assert (
        call("POST", "/v1/load_lora_adapter", LOAD | {"lora_path": "owner/v2", "load_inplace": True}).status_code == 200
    )
    assert Adapter.objects.get().located == AdapterSource("sql", "owner/v2", FOUND.revision)
    listed = [(one["id"], one["parent"], one["ready"]) for one in call("GET", "/v1/models").json()["data"]]
    assert listed == [("m", None, True), ("sql", "m", True)]
    assert not Replica.objects.get().is_outdated(ServedModel.objects.get())
    assert call("POST", "/v1/unload_lora_adapter", LOAD).status_code == 200
    assert error_of(call("POST", "/v1/unload_lora_adapter", LOAD))[:2] == (404, "lora_name")


def test_a_bad_body_is_refused_by_its_field(answers, call, model):
    Alias.objects.create(name="stable", model="m")
    for changes, param in (
        ({"lora_name": "m"}, "lora_name"),
        ({"lora_name": "stable"}, "lora_name"),
        ({"lora_name": "a\nb"}, "lora_name"),
        ({"lora_name": "a" * 1025}, "lora_name"),
        ({"lora_path": ""}, "lora_path"),
        ({"base_model_name": "absent"}, "base_model_name"),
        ({"revision": "r" * 201}, "revision"),
        ({"rank": 4}, "rank"),
    ):
        assert error_of(call("POST", "/v1/load_lora_adapter", LOAD | changes))[:2] == (400, param)
    ServedModel.objects.create(name="other", source="owner/other")
    assert error_of(call("POST", "/api/adapters", {"name": "sql", "source": "owner/sql"}))[:2] == (400, "model")
    added = call("POST", "/api/adapters", {"name": "sql", "source": "owner/sql", "model": "owner/other"}).json()
    assert added["model"] == "other" and call("PATCH", f"/api/adapters/{added['id']}", added).status_code == 200
    assert error_of(call("PATCH", f"/api/adapters/{added['id']}", {"name": "new"}))[:2] == (400, "name")


def test_every_node_of_the_base_must_find_the_same_adapter(answers, call, model):
    for name in ("east", "west"):
        Node.objects.create(name=name, cores=1, memories=[], heard_at=timezone.now())
        Replica.begin(model, name).become_ready(INFO)
    for west, status, reason in (
        ("It is missing.", 400, "On west: It is missing."),
        (replace(FOUND, digest="e" * 64), 400, "not the same on every node"),
        (NO_NODE, 503, "No node"),
    ):
        answers["west"] = west
        refusal = error_of(call("POST", "/v1/load_lora_adapter", LOAD))
        assert refusal[0] == status and reason in refusal[2] and not Adapter.objects.exists()


def test_no_model_or_alias_takes_an_adapters_name(adapter):
    with pytest.raises(ValidationError, match="name of an adapter"):
        ServedModel(name="sql", source="owner/other").clean()
    with pytest.raises(ValidationError, match="already a name"):
        change_alias(Alias(), name="sql", model="m")


def test_accepted_requests_and_rows_keep_their_adapter_when_it_is_removed(adapter, ask, new_batch, model):
    request, batch = ask("sql"), new_batch(jsonl([{"model": name, "prompt": "a"} for name in ("sql", "m")]))
    source = adapter.located
    adapter.delete()
    request.refresh_from_db()
    assert (request.model, request.model_name, request.adapter) == (model, "sql", source)
    assert [row.adapter for row in batch.rows.order_by("line")] == [source, None]
    assert ask("sql") == "model_not_found"


def test_an_adapter_is_unknown_while_its_base_is_stopped_and_is_no_keys_default(adapter, ask, model, app_key):
    assert dispatch.only_model_name(app_key.pk) == "m"
    model.stop()
    assert ask("sql") == "model_not_found"


def test_an_alias_leaves_an_adapter_that_has_failed_for_its_fallback(adapter, replica, ask):
    change_alias(Alias(), name="stable", model="sql", fallback="m")
    assert ask("stable").adapter == adapter.located
    Adapter.report(AdapterSource("sql", "its/earlier-source"), "It is gone.")
    assert ask("stable").model_name == "sql"
    Adapter.report(adapter.located, "It is gone.")
    assert (ask("stable").model_name, ask("stable").adapter, ask("sql").model_name) == ("m", None, "sql")
    Adapter.report(adapter.located, FOUND)
    assert ask("stable").model_name == "sql"


def test_neither_an_adapter_that_an_alias_leads_to_nor_its_base_is_deleted(
    transactional_db, adapter, call, admin_client
):
    change_alias(alias := Alias(), name="stable", model="sql")
    adapter.model.stop()
    for route in (f"/api/adapters/{adapter.pk}", f"/api/models/{adapter.model_id}"):
        assert call("DELETE", route).status_code == 409
    assert "Alias: stable" in admin_client.post(f"/admin/registry/adapter/{adapter.pk}/delete/", {"post": "yes"}).text
    alias.delete()
    assert "Adapter: sql" in admin_client.get(f"/admin/registry/servedmodel/{adapter.model_id}/delete/").text
    assert call("DELETE", f"/api/models/{adapter.model_id}").status_code == 200 and not Adapter.objects.exists()


def test_an_adapter_that_takes_its_bases_old_name_has_its_own_usage(call, model, replica, ask):
    call("PATCH", f"/api/models/{model.pk}", {"name": "base"})
    Adapter.objects.create(name="m", model=model, source="owner/sql")
    answered(claim(ask("m").pk, replica))
    dispatch.cancel(ask("m"))
    assert [(line["model"], line["requests"]) for line in call("GET", "/api/usage").json()["data"]] == [("m", 2)]


def test_stored_chats_are_listed_by_the_adapter_that_answered(adapter, replica, new_request, call):
    key = call("POST", "/api/keys", {"name": "chats"}).json()
    chat = {"kind": "chat", "body": {"messages": [{"role": "user", "content": "Hi"}]}}
    for columns in ({}, {"model_name": "sql", "adapter": adapter.located}):
        row = new_request(**chat, **columns)
        type(row).objects.filter(pk=row.pk).update(key=key["id"])
        answered(claim(row.id, replica))
    for name in ("m", "sql"):
        listed = call("GET", f"/v1/chat/completions?model={name}", secret=key["key"]).json()["data"]
        assert [one["model"] for one in listed] == [name]


@pytest.mark.parametrize(
    ("values", "sources"),
    [
        (["a"], {"m": "s"}),
        (["=b"], {"m": "s"}),
        (["a=b", "a=c"], {"m": "s"}),
        (["m=b"], {"m": "s"}),
        (['{"name": "a"}'], {"m": "s"}),
        (['{"name": "a", "path": "b", "rank": 1}'], {"m": "s"}),
        (["a=b"], {}),
        (["a=b"], {"m": "s", "n": "t"}),
    ],
)
def test_a_bad_value_of_the_flag_is_refused(values, sources):
    with pytest.raises(CommandError, match="--lora-modules"):
        read_lora_modules(values, sources)


def test_a_command_line_replaces_only_the_adapters_of_the_last(adapter):
    ServedModel.objects.create(name="n", source="owner/n")

    def serve(*values, **sources):
        (adapters := CommandLineAdapters(read_lora_modules(values, sources))).remove_others()
        adapters.register()
        return list(Adapter.objects.values_list("name", "source", "model__name"))[:-1]

    assert serve("a=x/a=1", "b=x/b", m="owner/m") == [("a", "x/a=1", "m"), ("b", "x/b", "m")]
    assert serve('{"name": "b", "path": "x/c", "base_model_name": "owner/n"}', m="", n="owner/n") == [("b", "x/c", "n")]
    assert serve(m="owner/m") == [] and Adapter.objects.get() == adapter
