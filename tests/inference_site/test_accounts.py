"""The first key, the admin's password and `key create`."""

import pytest
from django.contrib.auth import authenticate
from django.contrib.auth.models import User
from django.core.management import call_command
from django.utils import timezone

from inference_site.accounts.credentials import ensure_admin, ensure_first_key, ensure_listed_keys
from inference_site.accounts.models import ApiKey, AppliedPassword
from workers.serve.banner import banner

pytestmark = pytest.mark.django_db


def test_the_first_key_is_generated_once_and_is_an_ordinary_one():
    assert not ApiKey.find(ensure_first_key(None)).operator
    assert ensure_first_key(None) is None


def test_a_changed_first_key_replaces_the_old_one_and_inherits_its_requests():
    old = ensure_first_key(None)
    owner = ApiKey.find(old)
    assert ensure_first_key("short") is None
    assert (ApiKey.find(old), ApiKey.find("short")) == (None, owner)
    assert ApiKey.find("short").prefix == ""


def test_a_restart_does_not_bring_a_revoked_key_back():
    ensure_first_key("given")
    ApiKey.objects.update(revoked=True)
    ensure_first_key("given")
    assert ApiKey.find("given") is None


def test_the_password_is_generated_once_and_a_given_one_replaces_it():
    generated = ensure_admin(None)
    assert ensure_admin(None) is None
    assert authenticate(username="admin", password=generated).is_superuser
    assert ensure_admin("given") is None
    assert authenticate(username="admin", password=generated) is None
    assert authenticate(username="admin", password="given")


def logs_in(password):
    return authenticate(username="admin", password=password) is not None


def change_password(client, old, new):
    assert client.login(username="admin", password=old)
    form = {"old_password": old, "new_password1": new, "new_password2": new}
    assert client.post("/admin/password_change/", form).status_code == 302


def test_the_password_variable_applies_when_it_changes_and_not_at_every_start(client, monkeypatch):
    monkeypatch.setenv("INFERENCE_ADMIN_PASSWORD", "from the variable")
    ensure_admin("from the variable")
    assert "the value of INFERENCE_ADMIN_PASSWORD" in banner("http://here", None, None, None)
    change_password(client, "from the variable", "from the console")
    for given in ("from the variable", None, "from the variable"):
        ensure_admin(given)
        assert logs_in("from the console") and not logs_in("from the variable")
    assert client.get("/admin/").status_code == 200
    assert "changepassword admin" in banner("http://here", None, None, None)
    ensure_admin("a new value")
    assert logs_in("a new value") and not logs_in("from the console")
    assert AppliedPassword.objects.get().encoded == User.objects.get().password


def test_a_restart_does_not_bring_a_renamed_admin_back():
    ensure_admin("given")
    User.objects.update(username="alice")
    ensure_admin("given")
    assert [user.username for user in User.objects.all()] == ["alice"]


@pytest.mark.parametrize("password", ["from the variable", "from the console"])
def test_an_upgrade_keeps_the_admins_password_until_the_variable_changes(password, caplog):
    User.objects.create_superuser("admin", password=password)
    for _ in range(2):
        ensure_admin("from the variable")
        assert logs_in(password)
    assert caplog.text.count("applies when it next changes") == (password == "from the console")
    ensure_admin("a new value")
    assert logs_in("a new value")


def test_a_new_first_key_works_though_the_old_one_had_expired(monkeypatch):
    monkeypatch.setenv("INFERENCE_API_KEY", "old")
    ensure_first_key("old")
    ApiKey.objects.update(expires_at=timezone.now())
    ensure_first_key("old")
    assert ApiKey.find("old") is None and "revoked or expired" in banner("http://here", None, None, None)
    ensure_first_key("new")
    assert ApiKey.find("new")


def test_key_create_prints_the_key_and_nothing_else(transactional_db, capsys):
    call_command("key", "create", "a script", "--operator")
    key = ApiKey.find(capsys.readouterr().out.removesuffix("\n"))
    assert (key.name, key.operator) == ("a script", True)


def test_the_migrations_match_the_models(capsys):
    call_command("makemigrations", "--check", "--dry-run")
    assert "No changes" in capsys.readouterr().out


def test_just_the_keys_of_the_last_list_work_and_an_operators_revocation_stands():
    def working():
        return "".join(secret for secret in "abcd" if ApiKey.find(secret))

    app = ApiKey(name="an app").issue()
    for listed in ("ab", "b", "cab", "ba", "d", "abcd"):
        ensure_listed_keys(listed)
        assert working() == "".join(sorted(listed))
    ApiKey.objects.filter(pk=ApiKey.find("b").pk).update(revoked=True)
    for listed in ("ab", "a", "ab"):
        ensure_listed_keys(listed)
        assert working() == "a"
    assert ApiKey.find(app) and not ApiKey.objects.filter(operator=True)
    assert "1 of them revoked" in banner("http://here", None, None, None, "ab")
