"""What a change to a user or a login ends, and the changes that would leave nobody in charge."""

import pytest
from django.contrib.auth.models import Permission, User
from django.contrib.sessions.models import Session
from django.core import signing
from django.test import Client
from django.utils import timezone

USERS = "/admin/auth/user/"
NEW = "another password"


def logged_in(user):
    (client := Client()).force_login(user)
    return client


def token_of(client):
    return client.post("/admin/token/").json()["token"]


def works(token):
    return Client().get("/v1/models", headers={"Authorization": f"Bearer {token}"}).status_code == 200


def can_manage_users(name):
    client = Client()
    return client.login(username=name, password="password") and client.get(USERS).status_code == 200


def test_logging_out_ends_the_tokens_of_that_login_alone(admin_user):
    here, elsewhere = logged_in(admin_user), logged_in(admin_user)
    tokens = token_of(here), token_of(elsewhere)
    assert all(map(works, tokens))
    here.post("/admin/logout/")
    here.force_login(admin_user)
    assert list(map(works, tokens)) == [False, True]


def test_changing_ones_password_ends_every_earlier_token(admin_user):
    here, elsewhere = logged_in(admin_user), logged_in(admin_user)
    tokens = token_of(here), token_of(elsewhere)
    here.post("/admin/password_change/", {"old_password": "password", "new_password1": NEW, "new_password2": NEW})
    assert not any(map(works, tokens)) and works(token_of(here))


@pytest.mark.parametrize(
    ("page", "form"), [("password", {"password1": NEW, "password2": NEW}), ("change", {"username": "inactive"})]
)
def test_a_token_ends_when_an_administrator_resets_or_deactivates_its_user(member, admin_client, page, form):
    assert works(token := token_of(member("Operator")))
    assert admin_client.post(f"{USERS}{User.objects.get(is_superuser=False).pk}/{page}/", form).status_code == 302
    assert not works(token)


def test_a_token_expires_with_its_session_and_does_not_give_the_session_away(admin_client):
    token = token_of(admin_client)
    readable = signing.b64_decode(token.removeprefix("console.").partition(":")[0].encode()).decode()
    assert works(token) and admin_client.session.session_key[-20:] not in readable
    Session.objects.update(expire_date=timezone.now())
    assert not works(token)


@pytest.mark.parametrize("by", ["themselves", "a user who may change users"])
@pytest.mark.parametrize("kept", ["is_active", "is_superuser"])
def test_the_last_administrator_stays_one_until_there_is_another(admin_user, kept, by):
    User.objects.create_superuser("gone", password="password", is_active=False)
    User.objects.create_superuser("passwordless", password=None)
    helper = User.objects.create_user("helper", is_staff=True)
    helper.user_permissions.add(Permission.objects.get(codename="change_user"))
    client, form = logged_in(admin_user if by == "themselves" else helper), {"username": "admin", kept: "on"}
    assert "only active administrator" in client.post(f"{USERS}{admin_user.pk}/change/", form).text
    assert can_manage_users("admin")
    User.objects.create_superuser("next", password="password")
    assert client.post(f"{USERS}{admin_user.pk}/change/", form).status_code == 302
    assert not can_manage_users("admin")


def test_the_last_administrator_can_be_renamed_but_not_deleted_or_left_with_no_password(admin_client, admin_user):
    admin_client.post(f"{USERS}{admin_user.pk}/password/", {"usable_password": "false", "unset-password": "1"})
    assert admin_client.post(f"{USERS}{admin_user.pk}/delete/", {"post": "yes"}).status_code == 403
    admin_client.post(USERS, {"action": "delete_selected", "_selected_action": admin_user.pk, "post": "yes"})
    admin_client.post(f"{USERS}{admin_user.pk}/change/", {"username": "ada", "is_superuser": "on", "is_active": "on"})
    assert can_manage_users("ada")
