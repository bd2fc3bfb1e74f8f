"""A key that is revoked, expires or loses its user leaves no work running."""

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.batches.revocation import cancel_revoked_work
from inference_site.files.models import File
from inference_site.jobs.models import Request, Status
from inference_site.monitoring.reaper import Reaper
from tests.batch_files import jsonl
from tests.inference_site.conftest import answered, claim, process_batches, upload

ROWS = jsonl([{"model": "m", "prompt": "a"}] * 3)
KEYS, BATCHES = "/admin/accounts/apikey/", "/admin/batches/batch/"


@pytest.fixture
def work(app_key, replica, new_batch, new_request, redis):
    """Of a console user's key: a batch with one row answered, a waiting request and a running one."""
    app_key.owner = User.objects.create_user("ada", is_staff=True)
    app_key.save()
    batch = new_batch(ROWS)
    answered(batch.requests.claim(replica)[0])
    return batch, new_request(background=True), claim(new_request(stream=True).pk, replica)


@pytest.fixture
def end_key(app_key, admin_client):
    def api(method, body=""):
        headers = {"Authorization": f"Bearer {ApiKey(name='deploy', operator=True).issue()}"}
        admin_client.generic(method, f"/api/keys/{app_key.pk}", body, "application/json", headers=headers)

    def expire(periodic_task):
        ApiKey.objects.filter(pk=app_key.pk).update(expires_at=timezone.now())
        periodic_task()

    form = f"{KEYS}{app_key.pk}/change/"
    return {
        "revoke button": lambda: admin_client.post(f"{KEYS}{app_key.pk}/revoke/"),
        "made for metrics": lambda: admin_client.post(form, {"name": "a", "metrics_only": "on"}),
        "user deactivated": lambda: admin_client.post(
            f"/admin/auth/user/{app_key.owner_id}/change/", {"username": "a"}
        ),
        "DELETE": lambda: api("DELETE"),
        "PATCH": lambda: api("PATCH", '{"revoked": true}'),
        "time, on a web process": lambda: expire(Reaper().reap),
        "time, on a node": lambda: expire(process_batches),
    }


@pytest.mark.parametrize(
    "how",
    [
        *("revoke button", "made for metrics", "user deactivated", "DELETE", "PATCH"),
        *("time, on a web process", "time, on a node"),
    ],
)
def test_a_keys_work_ends_with_it_and_cannot_be_retried(work, end_key, how, new_request, admin_client):
    batch, waiting, running = work
    bystander = new_request(key=ApiKey.objects.create(name="another", digest="another"), background=True)
    end_key[how]()
    for row in (batch, waiting, running, bystander):
        row.refresh_from_db()
    assert batch.cancelling_at and (waiting.status, running.cancel_requested) == (Status.CANCELLED, True)
    assert (bystander.status, bystander.cancel_requested) == (Status.QUEUED, False)
    process_batches()
    batch.refresh_from_db()
    assert (batch.status, batch.completed) == ("cancelled", 1)
    assert "run anything" in admin_client.post(f"{BATCHES}{batch.pk}/retry/", follow=True).text
    assert Batch.objects.count() == 1


def test_the_console_says_how_much_will_be_cancelled_and_a_restored_key_can_retry(work, app_key, admin_client):
    much = "1 batch with 2 rows left, and 2 requests"
    assert f'This cancels {much}."' in admin_client.get(f"{KEYS}{app_key.pk}/change/").text
    assert much in admin_client.get(f"/admin/auth/user/{app_key.owner_id}/change/").text
    admin_client.post(f"{KEYS}{app_key.pk}/revoke/")
    assert f"Revoked, which cancelled {much}." in admin_client.get("/admin/history/").text
    process_batches()
    assert "Retry" not in admin_client.get(f"{BATCHES}{work[0].pk}/change/").text
    admin_client.post(f"{KEYS}{app_key.pk}/revoke/", {"restore": ""})
    admin_client.post(f"{BATCHES}{work[0].pk}/retry/")
    process_batches()
    assert Batch.objects.in_progress().get().total == 2


def test_a_batch_that_is_still_being_read_never_runs(new_batch, app_key, admin_client):
    new_batch(ROWS, loaded=False)
    admin_client.post(f"{KEYS}{app_key.pk}/revoke/")
    process_batches()
    assert Batch.objects.get().status == "cancelled" and not Request.objects.unfinished()


def test_a_user_whose_key_is_revoked_starts_no_replay_and_no_batch(
    app_key, admin_user, admin_client, new_request, files
):
    file, row = upload(ROWS, app_key), new_request(status=Status.COMPLETED)
    ApiKey.objects.update(owner=admin_user, revoked=True)
    replay = admin_client.post(f"/admin/jobs/request/{row.pk}/replay/", {"model": "m"}, follow=True)
    batch = admin_client.post(f"{BATCHES}start/", {"file_id": file.pk}, follow=True)
    assert "is revoked" in replay.text and "is revoked" in batch.text
    assert (Request.objects.count(), Batch.objects.count()) == (1, 0)


def test_looking_for_revoked_work_only_reads(work, django_assert_max_num_queries):
    with django_assert_max_num_queries(3) as queries:
        cancel_revoked_work()
    assert all(query["sql"].startswith("SELECT") for query in queries)


def test_a_retry_whose_input_is_deleted_has_every_row_that_the_revocation_cancelled(new_batch, app_key, admin_client):
    batch = new_batch(jsonl([{"model": "m", "prompt": f"row {number}"} for number in range(120)]))
    admin_client.post(f"{KEYS}{app_key.pk}/revoke/")
    process_batches()
    File.objects.filter(pk=batch.input_file_id).discard()
    admin_client.post(f"{KEYS}{app_key.pk}/revoke/", {"restore": ""})
    admin_client.post(f"{BATCHES}{batch.pk}/retry/")
    process_batches()
    rows = Batch.objects.in_progress().get().requests.order_by("line")
    assert [row.body["prompt"] for row in rows] == [f"row {number}" for number in range(120)]
