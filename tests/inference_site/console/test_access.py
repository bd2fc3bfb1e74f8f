"""Who may see and do what, and that no one's text becomes markup."""

import json
import logging
from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, User
from django.test import Client
from django.utils import timezone

from engine import SamplingParams
from inference_site.accounts import console_keys
from inference_site.accounts.models import ApiKey, LoginAttempt, Team
from inference_site.batches.models import Batch
from inference_site.common.errors import Failure
from inference_site.common.logs import Formatter, current_request
from inference_site.files.models import File
from inference_site.jobs.spec import Conversation, RequestSpec
from inference_site.registry.aliases import Alias, Routing
from inference_site.registry.models import Replica, ServedModel
from inference_site.registry.nodes import Memory, Node
from tests.batch_files import jsonl
from tests.inference_site.conftest import answered, claim, process_batches
from tests.inference_site.console.conftest import REQUESTS, exported, streamed

NAME = "\"'><i>name</i>"
SECRET = "</script><i>private</i>"
MODELS, KEYS, BATCHES = "/admin/registry/servedmodel/", "/admin/accounts/apikey/", "/admin/batches/batch/"
ALIASES, TEAMS = "/admin/registry/alias/", "/admin/accounts/team/"


@pytest.fixture
def site(model, replica, app_key, new_request, new_batch, admin_user, redis):
    """One of everything. Each name is markup, and so is all that is private."""
    batch = new_batch(jsonl([{"model": "m", "prompt": SECRET}, {"model": "m", "prompt": "a", "top_p": SECRET}]))
    answered(batch.requests.claim(replica)[0], SECRET)
    process_batches()
    settings = {"chat_template": NAME, "limit_mm_per_prompt": {NAME: 1}}
    ServedModel.objects.update(name=NAME, source=NAME, engine_settings=settings)
    team = Team.objects.create(name=NAME, monthly_tokens=10**6)
    alias = Alias.objects.create(name=f"{NAME}2", model="gone", fallback=NAME, previous=Routing(model=NAME))
    ApiKey.objects.update(name=NAME, allowed_models=[NAME], team=team)
    File.objects.update(filename=NAME)
    Batch.objects.update(model_name=NAME, metadata={NAME: SECRET})
    Node.objects.create(name=NAME, cores=1, memories=[Memory("RAM", 2, 1)], heard_at=timezone.now())
    (failed := Replica.begin(model, NAME)).end(NAME, failed=True)
    failed.keep_log(NAME)
    LogEntry.objects.log_actions(admin_user.pk, ApiKey.objects.all(), 2, NAME)
    call = {"function": {"name": SECRET, "arguments": SECRET}}
    messages = [{"role": "assistant", "content": SECRET, "reasoning": SECRET, "tool_calls": [call]}]
    body = {"messages": messages, "tools": [call]}
    spec = RequestSpec(sources=[Conversation(**body)], params=SamplingParams(stop=[SECRET]))
    good = new_request(kind="chat", model_name=NAME, body=body, spec=spec, ignored_fields=[SECRET])
    answered(claim(good.pk, replica), SECRET, prompt=SECRET, stop=[SECRET], bad_words=[SECRET])
    bad = new_request(status="failed", error=Failure(400, "invalid_value", SECRET), body={"prompt": SECRET})
    rows = [good, bad, *batch.requests]
    return {
        "viewing": [
            *(f"/admin/{page}" for page in ("", "usage/", "usage/?by=model", "usage/export/", "history/")),
            *(MODELS, f"{MODELS}{model.pk}/change/", f"{MODELS}{model.pk}/status/", f"{MODELS}{model.pk}/history/"),
            *(KEYS, f"{KEYS}{app_key.pk}/change/", BATCHES, f"{BATCHES}{batch.pk}/change/"),
            *(ALIASES, f"{ALIASES}{alias.pk}/change/", TEAMS, f"{TEAMS}{team.pk}/change/", "/admin/usage/?by=team"),
            *(REQUESTS, *(f"{REQUESTS}{row.pk}/change/" for row in rows)),
        ],
        "reading": [
            f"{REQUESTS}{good.pk}/curl/",
            f"{REQUESTS}{good.pk}/beside/{bad.pk}/",
            *(f"{BATCHES}{batch.pk}/{role}.jsonl" for role in ("input", "output", "errors")),
        ],
        "operating": [
            *(f"{MODELS}add/", f"{MODELS}{model.pk}/delete/", f"{KEYS}add/", "/admin/playground/"),
            *(f"{ALIASES}add/", f"{ALIASES}{alias.pk}/delete/", f"{TEAMS}add/", f"{TEAMS}{team.pk}/delete/"),
        ],
        "changing": [
            *(f"{MODELS}{model.pk}/control/", f"{MODELS}check/", f"{KEYS}{app_key.pk}/revoke/", "/admin/token/"),
            *(f"{BATCHES}start/", f"{BATCHES}{batch.pk}/cancel/", f"{BATCHES}{batch.pk}/retry/"),
            *(f"{REQUESTS}{good.pk}/cancel/", f"{ALIASES}{alias.pk}/undo/"),
        ],
        "both": (f"/admin/playground/?request={good.pk}", f"{REQUESTS}{good.pk}/replay/"),
    }


def statuses(send, paths):
    return {send(path).status_code for path in paths}


def test_a_viewer_sees_every_page_and_nothing_private_and_changes_nothing(site, member):
    viewer = member("Viewer")
    for path in site["viewing"]:
        page = viewer.get(path)
        assert (page.status_code, "private" in page.text) == (200, False), path
        assert "<i>name" not in page.text or "csv" in page["Content-Type"], path
    assert statuses(viewer.get, site["reading"] + site["operating"]) == {403}
    assert statuses(viewer.post, [*site["changing"], *(p for p in site["viewing"] if "/1/change/" in p)]) == {403}
    assert "needs the permission" in viewer.get(REQUESTS, {"q": "priv"}).text


@pytest.mark.parametrize(
    "setting",
    [
        {"bad_words": ["mark-987654"]},
        {"logit_bias": {987654: 1}},
        *({name: [987654]} for name in ("allowed_token_ids", "logprob_token_ids", "stop_token_ids")),
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_has_words_or_their_ids_is_content(setting, new_request, replica, member):
    row = new_request(spec=RequestSpec(sources=[[1]], params=SamplingParams(min_tokens=7, **setting)))
    answered(claim(row.pk, replica), min_tokens=7, **setting)
    hidden, shown = (member(role).get(f"{REQUESTS}{row.pk}/change/").text for role in ("Viewer", "Prompt reader"))
    assert "987654" in shown and "987654" not in hidden and "<code>7</code>" in hidden


@pytest.mark.django_db(transaction=True)
def test_an_export_has_content_only_for_those_who_may_read_it(site, member):
    hidden, shown = exported(member("Viewer")), exported(member("Prompt reader"))
    assert len(hidden) == len(shown) == 4
    assert "private" not in str(hidden) and all("private" in str(line) for line in shown)


def test_an_operator_changes_things_only_by_post_and_reads_no_one_elses_prompts(site, member):
    operator = member("Operator")
    assert statuses(operator.get, site["operating"]) == {200}
    assert statuses(operator.get, site["changing"]) == {405}
    assert statuses(operator.post, site["changing"]) == {200, 302}
    assert statuses(operator.get, [*site["reading"], site["both"][0], "/admin/auth/user/"]) == {403}
    assert operator.post(site["both"][1]).status_code == 403
    assert not any("private" in operator.get(path).text for path in site["viewing"])


def test_rotation_opens_no_prompts_to_an_operator_who_may_not_read_them(member, app_key, client):
    def call(secret, path, method="POST", **body):
        headers = {"Authorization": f"Bearer {secret}"}
        return client.generic(method, f"/api/keys{path}", json.dumps(body), "application/json", headers=headers)

    operator, reader = member("Operator"), member("Operator", "Prompt reader")
    assert operator.get(f"{KEYS}{app_key.pk}/rotation/").status_code == 403
    assert operator.post(f"{KEYS}{app_key.pk}/rotate/", {"overlap": 0}).status_code == 403
    assert reader.get(f"{KEYS}{app_key.pk}/rotation/").status_code == 200

    older = [(key := ApiKey(name=name), key.issue()) for name in ("promoted in the console", "promoted by the API")]
    for user, secret in ((operator, "the-operators"), (reader, "the-readers")):
        user.post(f"{KEYS}add/", {"name": secret, "secret": secret, "operator": "on"})
    operator.post(f"{KEYS}{older[0][0].pk}/change/", {"name": "promoted", "operator": "on"})
    call("the-operators", f"/{older[1][0].pk}", "PATCH", operator=True)
    child = call("the-operators", "", name="child", operator=True).json()
    for secret in ("the-operators", child["key"], older[0][1], older[1][1]):
        assert call(secret, f"/{app_key.pk}/rotate").json()["error"]["code"] == "not_a_prompt_reader"
    assert call(child["key"], f"/{child['id']}/rotate").status_code == 200
    assert call("the-readers", f"/{app_key.pk}/rotate").status_code == 200


def test_no_one_changes_anything_from_another_site_and_a_stranger_sees_only_the_login(site, admin_user, member):
    (forged := Client(enforce_csrf_checks=True)).force_login(admin_user)
    assert statuses(forged.post, site["changing"]) == {403}
    everything = site["viewing"] + site["reading"] + site["operating"]
    assert {Client().get(path).url.partition("?")[0] for path in everything} == {"/admin/login/"}
    assert statuses(member().get, everything[1:]) == {403}


def test_names_prompts_and_answers_are_text_on_every_page_and_no_download_is_a_page(site, admin_client):
    pages = ""
    for path in [*site["viewing"], *site["reading"], *site["operating"], site["both"][0], f"{REQUESTS}?q=<i>priv"]:
        response = admin_client.get(path)
        assert response.status_code == 200, path
        if response.streaming:
            assert b"private" in streamed(response) and "sandbox" in response["Content-Security-Policy"]
        if "html" in response["Content-Type"]:
            assert "<i>" not in response.text, path
            pages += response.text
        assert response["X-Content-Type-Options"] == "nosniff"
    assert "&lt;i&gt;name" in pages and "&lt;i&gt;private" in pages


def test_a_consoles_token_is_its_users_key_for_only_so_long_and_while_the_user_may_call(member, monkeypatch):
    token = member("Operator").post("/admin/token/").json()["token"]
    user = User.objects.get()
    assert (console_keys.key_of(token).owner, console_keys.key_of(token + "0")) == (user, None)
    with monkeypatch.context() as patch:
        patch.setattr(console_keys, "LIFE", timedelta(seconds=-1))
        assert console_keys.key_of(token) is None
    User.objects.update(is_active=False)
    assert console_keys.key_of(token) is None


def test_failed_logins_shut_out_their_address_for_a_while_and_no_other(admin_user):
    def log_in(password, address="127.0.0.1", name="admin"):
        return Client(REMOTE_ADDR=address).post("/admin/login/", {"username": name, "password": password})

    assert [log_in(word).status_code for word in ["wrong"] * 4 + ["password"] + ["wrong"] * 5].count(302) == 1
    assert "Too many failed logins" in log_in("password").text
    assert log_in("password", "127.0.0.2").status_code == 302
    for number in range(30):
        log_in("wrong", "127.0.0.3", f"user-{number}")
    assert "Too many failed logins" in log_in("password", "127.0.0.3").text
    LoginAttempt.objects.update(at=timezone.now() - timedelta(minutes=16))
    assert log_in("password").status_code == 302


def test_a_logged_fault_names_its_request_and_quotes_none_of_it():
    token = current_request.set("chatcmpl-1")
    try:
        int(SECRET)
    except ValueError as error:
        record = logging.makeLogRecord({"msg": "A request failed.", "exc_info": (ValueError, error, None)})
    line = Formatter().format(record)
    current_request.reset(token)
    assert line.startswith("chatcmpl-1: A request failed.") and line.endswith("ValueError") and "private" not in line


def test_a_roles_form_offers_every_permission_that_it_has(admin_client, member):
    member("Operator")
    for role in Group.objects.all():
        form = admin_client.get(f"/admin/auth/group/{role.pk}/change/").context["adminform"].form
        assert set(form.fields["permissions"].queryset) > set(role.permissions.all())
