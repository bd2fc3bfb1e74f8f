"""What every form gets: it acts once, keeps others' changes, and is recorded with its values."""

from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, User
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.accounts.roles import ensure_roles
from inference_site.common.changes import Change, describe_changes
from inference_site.jobs.models import Request
from inference_site.registry.models import ServedModel
from tests.inference_site.console.conftest import REQUESTS, Page, opened

MODELS, KEYS = "/admin/registry/servedmodel/", "/admin/accounts/apikey/"
USERS, ROLES = "/admin/auth/user/", "/admin/auth/group/"


def last_change():
    return LogEntry.objects.latest("pk").get_change_message()


def test_a_form_that_is_sent_twice_makes_one_key_and_leads_to_it(admin_client):
    form = opened(admin_client, f"{KEYS}add/") | {"name": "shop"}
    assert "new-key" in admin_client.post(f"{KEYS}add/", form).text
    again = admin_client.post(f"{KEYS}add/", form, follow=True)
    assert again.redirect_chain == [(f"{KEYS}{ApiKey.objects.get().pk}/change/", 302)]
    assert "already been sent" in again.text and "new-key" not in again.text
    admin_client.post(f"{KEYS}add/", opened(admin_client, f"{KEYS}add/") | {"name": "shop"})
    assert ApiKey.objects.count() == 2


def test_a_replay_and_a_restart_that_are_sent_twice_happen_once(admin_client, new_request, model, redis):
    page = f"{REQUESTS}{new_request().pk}/"
    form = opened(admin_client, f"{page}change/", "replay") | {"model": "m"}
    assert len({admin_client.post(f"{page}replay/", form).url for _ in range(2)}) == 1
    form = opened(admin_client, f"{MODELS}{model.pk}/change/", "power") | {"action": "restart"}
    for _ in range(2):
        admin_client.post(f"{MODELS}{model.pk}/control/", form)
    assert (Request.objects.count(), ServedModel.objects.get().restarts) == (2, 1)


def test_a_form_that_was_refused_may_be_sent_again(admin_client, db):
    form = opened(admin_client, f"{KEYS}add/") | {"name": "shop", "allowed_models": "later"}
    assert "valid choice" in admin_client.post(f"{KEYS}add/", form).text
    ServedModel.objects.create(name="later", source="a/b")
    assert "new-key" in admin_client.post(f"{KEYS}add/", form).text


def test_a_keys_form_that_was_left_open_keeps_what_others_changed(admin_client, app_key, model):
    form = opened(admin_client, path := f"{KEYS}{app_key.pk}/change/")
    theirs = {"monthly_tokens": 5, "allowed_models": ["m"], "operator": True}
    theirs["expires_at"] = timezone.now() + timedelta(days=1)
    ApiKey.objects.update(**theirs)
    assert admin_client.post(path, form | {"name": "renamed"}).status_code == 302
    assert ApiKey.objects.values("name", *theirs).get() == theirs | {"name": "renamed"}
    assert last_change() == "Changed Name from “an app” to “renamed”."


def test_a_models_form_that_was_left_open_keeps_what_others_changed(admin_client, model):
    model.chat_template = "one\n{{ 2 }}"
    model.save()
    form = opened(admin_client, path := f"{MODELS}{model.pk}/change/")
    theirs = {"chat_template": "\n{{ 3 }}\nfour", "enable_prefix_caching": False, "dtype": "float32", "top_p": 0.5}
    model.assign(theirs := theirs | {"hf_overrides": {"rope_theta": 5}})
    model.save()
    saved = admin_client.post(path, form | {"temperature": "0"})
    assert saved.status_code == 302, saved.context["errors"]
    assert ServedModel.objects.get().settings == model.settings | {"temperature": 0}
    assert last_change() == "Changed Temperature from empty to 0.0."


def test_a_users_form_that_was_left_open_gives_no_role_back_and_wakes_no_one(admin_client, member):
    member("Operator", "Viewer")
    user = User.objects.get(is_superuser=False)
    form = opened(admin_client, path := f"{USERS}{user.pk}/change/")
    user.groups.clear()
    User.objects.filter(pk=user.pk).update(is_active=False)
    assert admin_client.post(path, form | {"username": "ada"}).status_code == 302
    assert not User.objects.get(username="ada").is_active and not user.groups.exists()


def test_a_field_that_both_changed_is_refused_once_with_the_others_value(admin_client, app_key):
    form = opened(admin_client, path := f"{KEYS}{app_key.pk}/change/") | {"monthly_tokens": "7"}
    ApiKey.objects.update(monthly_tokens=1234, name="theirs")
    refused = admin_client.post(path, form)
    assert "someone made this “1,234”" in refused.text and ApiKey.objects.get().monthly_tokens == 1234
    admin_client.post(path, Page(refused).forms["apikey_form"])
    assert ApiKey.objects.values_list("name", "monthly_tokens").get() == ("theirs", 7)


def test_the_history_has_values_and_passwords_changes_but_no_password(admin_client):
    ensure_roles()
    viewer, operator = (Group.objects.get(name=name).pk for name in ("Viewer", "Operator"))
    word = "a long password"
    admin_client.post(f"{USERS}add/", {"username": "ada", "password1": word, "password2": word, "groups": viewer})
    path = f"{USERS}{User.objects.get(username='ada').pk}/"
    admin_client.post(f"{path}change/", opened(admin_client, f"{path}change/") | {"groups": operator})
    admin_client.post(f"{path}password/", {"password1": word, "password2": word})
    admin_client.post(
        "/admin/password_change/", {"old_password": "password", "new_password1": word, "new_password2": word}
    )
    assert [entry.get_change_message() for entry in LogEntry.objects.order_by("pk")] == [
        "Added with Username “ada”; Roles “Viewer”.",
        "Changed Roles: added “Operator” and removed “Viewer”.",
        "Set a new password.",
        "Changed their own password.",
    ]
    assert "removed “Viewer”" in admin_client.get("/admin/history/").text


def test_the_operators_api_is_recorded_with_values_too(client, app_key):
    auth = {"Authorization": f"Bearer {ApiKey(name='deploy', operator=True).issue()}"}
    client.patch(f"/api/keys/{app_key.pk}", {"monthly_tokens": 9}, "application/json", headers=auth)
    assert last_change().startswith("Changed Tokens a month from empty to 9, with the key “deploy")


def test_a_change_deep_in_a_long_text_is_the_part_that_is_shown():
    said = describe_changes([Change("Template", "a" * 5000 + "old" + "b" * 5000, "a" * 5000 + "new" + "b" * 5000)])
    assert "aold" in said and "anew" in said and len(said) < 500


@pytest.mark.parametrize("by", ["form", "API"])
def test_an_expiry_in_the_past_is_refused_but_an_expired_key_can_be_changed(admin_client, app_key, by):
    auth = {"Authorization": f"Bearer {ApiKey(name='deploy', operator=True).issue()}"}

    def change(**fields):
        if by == "API":
            return admin_client.patch(f"/api/keys/{app_key.pk}", fields, "application/json", headers=auth)
        return admin_client.post(path := f"{KEYS}{app_key.pk}/change/", opened(admin_client, path) | fields)

    assert "That time has passed" in change(expires_at="2020-01-01T00:00").text
    ApiKey.objects.filter(pk=app_key.pk).update(expires_at=(past := timezone.now() - timedelta(days=1)))
    change(name="renamed")
    assert ApiKey.objects.get(name="renamed").expires_at == past
