"""Where an alias sends a request, now and after things change."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from inference_site.jobs import failover
from inference_site.jobs.models import Request
from inference_site.monitoring.reaper import Reaper
from inference_site.registry.adapters import Adapter
from inference_site.registry.aliases import Alias
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Node
from inference_site.registry.placements import PlacementStatus
from tests.batch_files import jsonl
from tests.inference_site.accounts.conftest import new_key
from tests.inference_site.conftest import INFO, answered, claim, process_batches

ALIASES = "/admin/registry/alias/"


def start(name, info=INFO, **fields):
    """Returns a ready replica of the named model."""
    model, _ = ServedModel.objects.get_or_create(name=name, source=f"owner/{name}", **fields)
    (replica := Replica.begin(model, "a node")).become_ready(info)
    return replica


@pytest.fixture
def other(replica):
    return start("other", output_price=2)


@pytest.fixture
def alias(call, other):
    """Gives the path of the alias "chat", which leads to "m"."""
    return f"/api/aliases/{call('POST', '/api/aliases', {'name': 'chat', 'model': 'm'}).json()['id']}"


def waiting():
    return Counter(Request.objects.queued().values_list("model_name", flat=True))


def test_a_move_applies_to_the_next_request_and_is_undone_and_usage_names_the_model(call, alias, ask, replica):
    before = ask("chat")
    assert call("PATCH", alias, {"model": "other"}).json()["previous"]["model"] == "m"
    after = ask("chat")
    Reaper().reap()
    assert call("POST", f"{alias}/undo").json()["answering"] == "m"
    rows = [Request.objects.get(pk=one.pk) for one in (before, after, ask("chat"))]
    assert [(row.alias, row.model_name) for row in rows] == [("chat", "m"), ("chat", "other"), ("chat", "m")]
    answered(claim(before.pk, replica))
    assert [line["model"] for line in call("GET", "/api/usage").json()["data"]] == ["m"]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"name": "other"}, "name"),
        ({"name": "stopped"}, "name"),
        ({"name": "second"}, "name"),
        ({"name": "two\nlines"}, "name"),
        ({"model": "misspelt"}, "model"),
        ({"model": "second"}, "model"),
        ({"model": "stopped"}, "model"),
        ({"model": None}, "model"),
        ({"fallback": "m"}, "fallback"),
        ({"fallback": "embedder"}, "fallback"),
        ({"candidate_share": 0.5}, "candidate"),
        ({"candidate": "other", "candidate_share": 10}, "candidate_share"),
        ({"candidate": "other", "candidate_share": "nan"}, "candidate_share"),
        ({"falback": "other"}, "falback"),
    ],
)
def test_a_bad_change_is_refused_by_name(call, alias, change, field):
    ServedModel.objects.create(name="stopped", source="owner/stopped", enabled=False)
    start("embedder", replace(INFO, task="embed"))
    Alias.objects.create(name="second", model="m")
    before = call("GET", alias).json()
    refusal = call("PATCH", alias, change)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
    assert (
        call("GET", alias).json()
        == before
        == call("PATCH", alias, before).json() | {"updated_at": before["updated_at"]}
    )


def test_a_model_cant_take_an_aliass_name_or_be_deleted_from_under_it(call, alias, model, admin_client):
    assert call("POST", "/api/models", {"source": "owner/x", "name": "chat"}).json()["error"]["param"] == "name"
    assert call("DELETE", f"/api/models/{model.pk}").json()["error"]["code"] == "model_in_use"
    admin_client.post(f"/admin/registry/servedmodel/{model.pk}/delete/", {"post": "yes"})
    assert model.row().exists()
    assert call("DELETE", alias).status_code == call("DELETE", f"/api/models/{model.pk}").status_code == 200


def test_a_key_has_an_alias_or_its_model_and_neither_gives_the_other(call, alias, ask, new_batch):
    for allowed, refused in (("chat", "m"), ("m", "chat")):
        made = call("POST", "/api/keys", {"name": "k", "allowed_models": [allowed]}).json()
        assert [one["id"] for one in call("GET", "/v1/models", secret=made["key"]).json()["data"]] == [allowed]
        key = new_key(allowed_models=[allowed])
        assert (ask(allowed, key).model_name, ask(refused, key)) == ("m", "model_not_allowed")
        rows = new_batch(jsonl([{"model": refused, "prompt": "a"}, {"prompt": "a"}]), key=key).requests
        assert [row.status for row in rows.order_by("line")] == ["failed", "queued"]


def test_a_renamed_alias_keeps_its_keys(call, alias, ask):
    key = new_key(allowed_models=["chat"])
    call("PATCH", alias, {"name": "assistant"})
    assert ask("assistant", key).model_name == "m"


@pytest.mark.parametrize("how", ["crashed", "failed", "stopped"])
def test_new_and_waiting_work_goes_to_the_fallback_and_comes_back(
    call, alias, ask, replica, new_batch, how, monkeypatch
):
    monkeypatch.setattr(failover, "MOVED_ROWS", 2)
    call("PATCH", alias, {"fallback": "other"})
    early = ask("chat")
    new_batch(jsonl([{"model": "chat", "prompt": "a"}] * 3))
    replica.model.stop() if how == "stopped" else replica.end("It died.", failed=how == "failed")
    assert ask("chat").model_name == "other"
    for _ in range(2):
        Reaper().reap()
    early.refresh_from_db()
    assert (waiting(), early.model_name, early.prices.output) == ({"other": 5}, "other", 2)
    replica.model.start()
    start("m")
    while failover.follow_aliases():
        pass
    assert waiting() == {"m": 5}


def test_a_stream_that_has_begun_and_a_request_for_the_model_itself_stay(call, alias, ask, replica):
    call("PATCH", alias, {"fallback": "other"})
    ask("m"), ask("chat", stream=True, fingerprint="of m")
    replica.end("It died.")
    Reaper().reap()
    assert waiting() == {"m": 2}


def test_work_follows_a_move_once_the_old_model_is_deleted(call, alias, ask, model, new_batch):
    ask("chat"), new_batch(jsonl([{"model": "chat", "prompt": "a"}]))
    call("PATCH", alias, {"model": "other"})
    call("DELETE", f"/api/models/{model.pk}")
    process_batches()
    Reaper().reap()
    assert waiting() == {"other": 2}


def test_with_all_its_models_stopped_it_is_listed_and_unavailable(call, alias, ask, model):
    model.stop()
    assert (ask("chat"), call("GET", "/v1/models/chat").json()["ready"]) == ("model_unavailable", False)


def test_a_candidate_gets_its_share_of_text_while_it_is_up_until_it_is_promoted(call, alias, ask, other, new_batch):
    random.seed(1)
    call("PATCH", alias, {"candidate": "other", "candidate_share": 0.25})
    new_batch(jsonl([{"model": "chat", "prompt": "a"}] * 400))
    assert 70 < waiting()["other"] < 130
    call("PATCH", alias, {"candidate_share": 1})
    assert [ask("chat", prompt=prompt).model_name for prompt in ("a", [1, 2])] == ["other", "m"]
    other.end("It died.")
    assert ask("chat").model_name == "m"
    promoted = call("PATCH", alias, {"model": "other"}).json()
    assert (promoted["candidate"], promoted["candidate_share"]) == (None, 0)
    assert call("POST", f"{alias}/undo").json()["candidate_share"] == 1


def test_a_second_click_on_undo_doesnt_make_the_move_again(call, alias, admin_client):
    call("PATCH", alias, {"model": "other"})
    stored = Alias.objects.get()
    for _ in range(2):
        admin_client.post(f"{ALIASES}{stored.pk}/undo/", {"seen": stored.updated_at.isoformat()})
        assert Alias.objects.get().model == "m"


def test_accepted_work_stays_when_its_model_becomes_the_fallback(call, alias, ask, new_batch):
    ask("chat"), new_batch(jsonl([{"model": "chat", "prompt": "a"}]))
    call("PATCH", alias, {"model": "other", "fallback": "m"})
    Reaper().reap()
    assert waiting() == {"m": 2}


def test_a_candidate_that_is_also_the_fallback_keeps_its_share(call, alias, ask, new_batch):
    call("PATCH", alias, {"fallback": "other", "candidate": "other", "candidate_share": 1})
    ask("chat"), new_batch(jsonl([{"model": "chat", "prompt": "a"}]))
    Reaper().reap()
    assert waiting() == {"other": 2}


@pytest.mark.parametrize("fallback", ["m", "other"])
def test_waiting_work_leaves_an_adapter_that_has_failed_until_it_is_mended(
    call, alias, ask, model, new_batch, admin_client, fallback
):
    adapter = Adapter.objects.create(name="sql", model=model, source="owner/sql")
    call("PATCH", alias, {"model": "sql", "fallback": fallback})
    ask("chat"), new_batch(jsonl([{"model": "chat", "prompt": "a"}]))
    Adapter.report(adapter.located, "It is gone.")
    Reaper().reap()
    assert waiting() == {fallback: 2} and not Request.objects.filter(adapter__isnull=False)
    Adapter.objects.update(failed_at=None)  # new requests may try it again, but no backlog is risked on that
    Reaper().reap()
    assert waiting() == {fallback: 2}
    Adapter.objects.update(problem="")
    Reaper().reap()
    assert waiting() == {"sql": 2} and Request.objects.first().adapter == adapter.located


def test_an_adapter_that_has_failed_is_shown_so_and_takes_no_move(call, alias, model, admin_client):
    adapter = Adapter.objects.create(name="sql", model=model, source="owner/sql")
    Alias.objects.create(name="tuned", model="sql")
    Adapter.report(adapter.located, "It is gone.")
    assert [row["state"] for row in admin_client.get(ALIASES).context["rows"]] == ["ready", "failed"]
    assert call("PATCH", alias, {"model": "sql"}).json()["error"]["param"] == "model"


def test_a_key_with_an_alias_of_an_adapter_has_neither_it_nor_its_base(call, alias, ask, model, replica):
    Adapter.objects.create(name="sql", model=model, source="owner/sql")
    call("PATCH", alias, {"model": "sql"})
    key = new_key(allowed_models=["chat"])
    assert [ask(name, key) for name in ("sql", "m")] == ["model_not_allowed"] * 2
    answered(claim(ask("chat", key).pk, replica))
    assert [line["model"] for line in call("GET", "/api/usage").json()["data"]] == ["sql"]


def unloaded(name, info):
    """Returns a model that loads on demand, has been loaded before, and could be again."""
    Node.objects.get_or_create(name="a node", defaults={"cores": 1, "memories": [], "heard_at": timezone.now()})
    model = ServedModel.objects.create(name=name, source=f"owner/{name}", on_demand=True)
    PlacementStatus.record(model.pk, info=info, info_version=model.version)
    return model


def test_an_unloaded_model_is_waited_for_until_no_node_can_take_it(call, alias, ask, admin_client):
    sleeper = unloaded("sleeper", INFO)
    call("PATCH", alias, {"model": "sleeper", "fallback": "other"})
    ask("chat")
    Reaper().reap()
    assert waiting() == {"sleeper": 1} and admin_client.get(ALIASES).context["rows"][0]["state"] == "unloaded"
    PlacementStatus.record(sleeper.pk, is_blocked=True)
    Reaper().reap()
    assert waiting() == {"other": 1}


def test_an_unloaded_fallback_must_have_the_models_task(call, alias):
    unloaded("embedder", replace(INFO, task="embed"))
    assert call("PATCH", alias, {"fallback": "embedder"}).json()["error"]["param"] == "fallback"


def test_the_playground_offers_aliases_and_adapters_on_the_page_for_their_task(alias, model, admin_client):
    Adapter.objects.create(name="sql", model=model, source="owner/sql")
    start("embedder", replace(INFO, task="embed"))
    for name, target in (("tuned", "sql"), ("vectors", "embedder"), ("dead", "gone")):
        Alias.objects.create(name=name, model=target)
    chat, ranking = (admin_client.get(f"/admin/playground/?model={name}").context["setup"] for name in ("m", "vectors"))
    assert list(chat["models"]) == ["m", "other", "sql", "chat", "tuned"]
    assert ranking["models"] == {"embedder": "embed", "vectors": "embed"}


@pytest.mark.skipif(connection.vendor != "sqlite", reason="It reads SQLite's plans.")
def test_an_aliass_requests_are_found_without_reading_others(call, alias, ask, replica, admin_client, files):
    answered(claim(ask("chat").pk, replica))
    trial = {"alias": Alias.objects.get().pk, "candidate": "other", "count": 9}
    for action, index in (
        (lambda: call("GET", "/v1/chat/completions?model=chat"), "chat_by_alias"),
        (lambda: admin_client.post("/admin/console/trialbatch/start/", trial), "request_by_alias"),
        (failover.follow_aliases, "COVERING INDEX request_by_route"),
    ):
        with CaptureQueriesContext(connection) as captured:
            action()
        queries = [one["sql"] for one in captured if '"jobs_request"."alias"' in one["sql"].partition("WHERE")[2]]
        plans = [str(connection.cursor().execute(f"EXPLAIN QUERY PLAN {sql}").fetchall()) for sql in queries]
        assert plans and all(index in plan for plan in plans), plans
