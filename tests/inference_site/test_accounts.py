import pytest
from django.contrib.auth import authenticate
from django.core.management import call_command

from inference_site.accounts.credentials import ensure_admin, ensure_first_key
from inference_site.accounts.models import ApiKey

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


def test_key_create_prints_the_key_and_nothing_else(transactional_db, capsys):
    call_command("key", "create", "a script", "--operator")
    key = ApiKey.find(capsys.readouterr().out.removesuffix("\n"))
    assert (key.name, key.operator) == ("a script", True)


def test_the_migrations_match_the_models(capsys):
    call_command("makemigrations", "--check", "--dry-run")
    assert "No changes" in capsys.readouterr().out
