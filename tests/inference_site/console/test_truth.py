"""Pages lead only where their user may go, use people's words, and give exact figures."""

import re
from datetime import timedelta
from urllib.parse import urljoin, urlsplit

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, Permission, User
from django.test import Client
from django.utils import timezone

from engine.types import Delta
from inference_site.accounts.console_keys import own_key
from inference_site.accounts.models import ApiKey
from inference_site.accounts.roles import ensure_roles
from inference_site.console.charts import PERIODS, Traffic
from inference_site.console.forms.wording import with_labels
from inference_site.registry.models import ServedModel
from inference_site.registry.nodes import Check, Node
from inference_site.usage import ledger
from inference_site.usage.models import Charge, DailyUsage
from tests.batch_files import jsonl
from tests.inference_site.conftest import answered, claim, process_batches
from tests.inference_site.console.conftest import REQUESTS, Page, opened
from workers.ipc.messages import Stepped
from workers.replica.load_meter import step_statistics

MODELS, KEYS = "/admin/registry/servedmodel/", "/admin/accounts/apikey/"
INTERNAL = re.compile(r"object \(\d+\)|pbkdf2|md5\$|algorithm|\[&quot;|\{&quot;changed|>\s*null\s*<")


@pytest.mark.parametrize(
    "granted",
    [
        "Viewer",
        "Operator",
        "Prompt reader",
        "view_batch",
        "view_dailyusage",
        "view_logentry",
        "add_request",
        "view_user",
    ],
)
def test_no_link_leads_where_its_user_may_not_go(granted, member, new_batch, replica, admin_user, app_key, model):
    batch = new_batch(jsonl([{"model": "m", "prompt": "a"}, {"model": "m"}]))
    answered(batch.requests.claim(replica)[0])
    process_batches()
    ApiKey.objects.update(allowed_models=["m"])
    client = member(*[granted] * granted[0].isupper())
    User.objects.get(is_superuser=False).user_permissions.set(Permission.objects.filter(codename=granted))
    for thing in (admin_user, Group.objects.first(), app_key, model, batch):
        LogEntry.objects.log_actions(admin_user.pk, [thing], 2, "Changed.")
    seen, waiting = set(), {"/admin/"}
    while waiting:
        seen.add(path := waiting.pop())
        response = client.get(path, follow=True)
        assert response.status_code == 200, path
        if "html" in response["Content-Type"]:
            assert not INTERNAL.search(response.text), path
            links = {urlsplit(urljoin(path, link)).path for link in Page(response).links}
            waiting |= {link for link in links - seen if "/export/" not in link}
    assert len(seen) > 1


def test_a_page_that_is_refused_or_missing_says_so_in_the_consoles_frame(member, new_request, admin_user):
    viewer = member("Viewer")
    (stale := Client(enforce_csrf_checks=True)).force_login(admin_user)
    for response, status, words in [
        (viewer.get("/admin/auth/user/"), 403, "An administrator can give you"),
        (viewer.get(f"{REQUESTS}{new_request().pk}/curl/"), 403, "prompts and answers"),
        (viewer.get("/admin/nothing/"), 404, "no such page"),
        (stale.post(f"{KEYS}add/"), 403, "reload the page"),
    ]:
        assert (response.status_code, words in response.text, "/admin/usage/" in response.text) == (status, True, True)


def test_a_role_that_was_renamed_or_deleted_stays_so_and_its_deletion_is_in_plain_words(admin_client, member):
    member("Operator")
    Group.objects.filter(name="Viewer").update(name="Auditor")
    path = f"/admin/auth/group/{Group.objects.get(name='Operator').pk}/delete/"
    page = admin_client.get(path).text
    assert "1 user will no longer have it" in page and not INTERNAL.search(page)
    admin_client.post(path, {"post": "yes"})
    ensure_roles()
    assert set(Group.objects.values_list("name", flat=True)) == {"Auditor", "Prompt reader"}


def test_a_users_page_has_no_hash(admin_client, admin_user):
    page = admin_client.get(f"/admin/auth/user/{admin_user.pk}/change/").text
    assert "Set a new password" in page and not INTERNAL.search(page)


def test_keys_of_one_name_are_told_apart_and_totals_are_exact(admin_client, new_request, app_key, member):
    (twin := ApiKey(name=app_key.name)).issue("short")
    for key in (app_key, twin):
        new_request(key=key)
        DailyUsage.objects.create(key=key, model_name="m", day=timezone.now().date(), prompt_tokens=1_234_567)
    for path in (KEYS, REQUESTS, "/admin/usage/"):
        table = admin_client.get(path).text.partition("<tbody>")[2]
        assert app_key.prefix in table and f"no. {twin.pk}" in table, path
    assert f"an app ({app_key.prefix}…)</option>" in admin_client.get(REQUESTS).text
    assert "2,469,134" in admin_client.get("/admin/usage/").text and "1,234,567" in admin_client.get(KEYS).text


def test_a_deactivated_users_key_says_so(admin_client, member):
    member("Operator")
    own_key(User.objects.get(is_superuser=False))
    User.objects.filter(is_superuser=False).update(is_active=False)
    assert ">deactivated<" in admin_client.get(KEYS).text


def test_tokens_are_charted_when_they_are_made_and_not_when_their_request_ends(app_key):
    def speeds():
        charts = Traffic(PERIODS["1h"], "m").charts()
        return next(chart["series"][chart["title"]] for chart in charts if chart["title"] == "Tokens a second")

    report = Stepped([Delta("a", 0, 0, (1,) * 120, "")], 1, 0, 0)
    ledger.record({(timezone.now() - timedelta(minutes=ago), "m"): step_statistics(report) for ago in (2, 3)})
    assert [speed for speed in speeds() if speed] == [2, 2]
    Charge.objects.create(key=app_key, model_name="m", status="completed", requests=1, completion_tokens=240)
    ledger.settle()
    assert [speed for speed in speeds() if speed] == [2, 2]


def test_get_started_stays_until_its_last_step_and_charts_of_two_lines_have_a_legend(
    admin_client, new_request, replica
):
    ApiKey.objects.update(first=True)
    answered(claim(new_request().pk, replica))
    page = admin_client.get("/admin/").text
    assert "Get started" in page and page.count("95th percentile</li>") == 2
    ApiKey(name="shop").issue()
    assert "Get started" not in admin_client.get("/admin/").text


@pytest.fixture
def checks(db, monkeypatch):
    """A node that finds no model whose id has a typo."""
    Node.objects.create(name="a node", cores=1, memories=[], heard_at=timezone.now())

    def poll(check):
        check.node, check.problem = "a node", "It isn't on the hub." * ("typo" in check.config.model)
        check.findings = not check.problem
        return check

    monkeypatch.setattr(Check, "poll", poll)


def test_a_model_that_fails_its_check_is_saved_only_on_purpose_and_its_typo_leaves_its_name(admin_client, checks):
    form = opened(admin_client, f"{MODELS}add/") | {"source": "owner/typo"}
    refused = admin_client.post(f"{MODELS}add/", form).text
    assert "on the hub" in refused and "Save it anyway" in refused and not ServedModel.objects.exists()
    path = admin_client.post(f"{MODELS}add/", form | {"_unchecked": "on"}).url
    assert "on the hub" in admin_client.post(path, opened(admin_client, path) | {"source": "owner/typo2"}).text
    admin_client.post(path, opened(admin_client, path) | {"source": "owner/right"})
    assert ServedModel.objects.values_list("name", "source").get() == ("owner/right", "owner/right")


def test_a_name_that_was_chosen_or_has_been_served_stays_when_the_source_changes(admin_client, checks, model, replica):
    ServedModel.objects.update(name=model.source)
    for one in (model, ServedModel.objects.create(name="chosen", source="owner/typo")):
        admin_client.post(path := f"{MODELS}{one.pk}/change/", opened(admin_client, path) | {"source": "owner/new"})
    assert set(ServedModel.objects.filter(source="owner/new").values_list("name", flat=True)) == {"owner/m", "chosen"}


def test_errors_name_a_setting_by_its_label(admin_client, db):
    form = opened(admin_client, f"{MODELS}add/") | {"source": "a/b", "max_model_len": "-1"}
    assert "“Context length” must" in admin_client.post(f"{MODELS}add/", form).text
    assert "“Context length” must" in admin_client.post(f"{MODELS}check/", form).text
    said = "Lower max_num_seqs, give it one with --chat-template, or set dtype to float32."
    assert (
        with_labels(said) == "Lower “Sequences at once”, give it one with “Chat template”, or set “Dtype” to float32."
    )
    for said in (
        "/models/max_model_len/a has no chat_template.jinja.",
        "Its config's 'top_k' and the device it is on.",
    ):
        assert with_labels(said) == said
