"""New secrets for old keys, and old secrets for new keys."""

from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.utils import timezone

from inference_site.accounts.credentials import ensure_first_key, ensure_listed_keys
from inference_site.accounts.models import ApiKey
from inference_site.accounts.rotation import rotate
from inference_site.batches.revocation import cancel_revoked_work
from tests.batch_files import jsonl
from tests.inference_site.conftest import answered, claim


def test_a_rotated_key_keeps_its_work_its_limits_and_what_it_has_spent(call, app_key, ask, replica, new_batch):
    old, path = app_key.issue(), f"/api/keys/{app_key.pk}"
    call("PATCH", path, {"monthly_tokens": 100, "concurrent_requests": 3})
    answered(claim((request := ask()).pk, replica), "abc")
    batch, before = new_batch(jsonl([{"model": "m", "prompt": "a"}])), call("GET", path).json()
    response = call("POST", f"{path}/rotate")
    cancel_revoked_work()
    after = response.json()
    assert after == before | {"key": (new := after["key"]), "prefix": new[:8]} and after["tokens_this_month"] == 4
    assert response["Cache-Control"] == "no-store" and new not in LogEntry.objects.last().change_message
    assert call("GET", "/v1/models", secret=old).status_code == 401
    assert call("GET", f"/v1/requests/{request.pk}", secret=new).status_code == 200
    assert call("GET", f"/v1/batches/{batch.pk}", secret=new).json()["status"] == "in_progress"


def test_an_overlap_ends_in_time_at_a_shorter_rotation_and_at_a_revocation(call, app_key, monkeypatch):
    def rotated(seconds):
        return call("POST", f"/api/keys/{app_key.pk}/rotate", {"overlap_seconds": seconds}).json()["key"]

    def working(after=0):
        with monkeypatch.context() as patch:
            later = timezone.now() + timedelta(seconds=after)
            patch.setattr(timezone, "now", lambda: later)
            return [ApiKey.find(secret) == app_key for secret in secrets]

    secrets = [app_key.issue(), rotated(1000), rotated(5000)]
    assert [working(), working(2000), working(6000)] == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]
    secrets.append(rotated(0))
    assert working() == [0, 0, 0, 1]
    secrets.append(rotated(1000))
    call("DELETE", f"/api/keys/{app_key.pk}")
    assert not any(working())


def test_a_secret_is_imported_as_it_was_pasted(call):
    made = call("POST", "/api/keys", {"name": "moved", "key": " token-abc123\n"}).json()
    assert (made["key"], made["prefix"], ApiKey.find("token-abc123").pk) == ("token-abc123", "", made["id"])
    for secret in ("another-secret", "token-abc123"):
        call("POST", f"/api/keys/{made['id']}/rotate", {"key": secret})
        assert ApiKey.find(secret).pk == made["id"]
    assert call("PATCH", f"/api/keys/{made['id']}", {"key": "a-third-secret"}).json()["error"]["param"] == "key"


@pytest.mark.parametrize(
    "secret", ["short", "with a space", "é" * 9, "x" * 513, "console.abcdef", "is-in-use", "was-in-use"]
)
def test_a_secret_that_couldnt_work_or_is_anothers_is_refused_unquoted(call, app_key, secret):
    app_key.issue("was-in-use")
    rotate(app_key, secret="is-in-use")
    error = call("POST", "/api/keys", {"name": "k", "key": secret}).json()["error"]
    assert error["param"] == "key" and secret not in error["message"]


@pytest.mark.parametrize("body", [{"overlap_seconds": -1}, {"overlap_seconds": 10**9}, {"overlap": 60}])
def test_a_bad_rotation_changes_nothing(call, app_key, body):
    secret = app_key.issue()
    assert call("POST", f"/api/keys/{app_key.pk}/rotate", body).json()["error"]["param"] in body
    assert ApiKey.find(secret)


@pytest.mark.parametrize(
    "start",
    [
        lambda: ensure_first_key("given"),
        lambda: ensure_listed_keys(["given"]),
        lambda: ensure_listed_keys(["a", "given"]),
    ],
)
def test_a_restart_doesnt_undo_a_rotation(db, start):
    start()
    new = rotate(key := ApiKey.find("given"))
    start()
    assert (ApiKey.find("given"), ApiKey.find(new)) == (None, key)
