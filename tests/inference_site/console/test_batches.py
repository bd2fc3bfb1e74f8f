"""What a batch's page says, and its retries."""

import json

import pytest
from django.contrib.auth.models import User

from inference_site.accounts.console_keys import own_key
from inference_site.batches import retry
from inference_site.batches.models import Batch
from inference_site.common.errors import ApiError
from inference_site.files.models import File
from tests.batch_files import CHAT, jsonl, line
from tests.inference_site.conftest import answered, process_batches, upload
from tests.inference_site.console.conftest import streamed

BATCHES = "/admin/batches/batch/"
ROW = {"model": "m", "prompt": "a"}


def stopped(batch, replica, *lines):
    """Answers these lines, and cancels the rest."""
    for row in batch.requests.filter(line__in=lines).claim(replica, 100):
        answered(row)
    batch.cancel()
    process_batches()
    return Batch.objects.get(pk=batch.pk)


def test_cancelled_rows_are_not_failed_ones_but_in_openais_counts(admin_client, new_batch, replica, app_key):
    batch = stopped(new_batch(jsonl([ROW, {"model": "m"}, ROW, ROW])), replica, 1)
    for path in (BATCHES, f"{BATCHES}{batch.pk}/change/"):
        assert "1 answered, 1 failed and 2 cancelled, of 4" in admin_client.get(path).text
    shown = admin_client.get(f"/v1/batches/{batch.pk}", headers={"Authorization": f"Bearer {app_key.issue()}"})
    assert shown.json()["request_counts"] == {"total": 4, "completed": 1, "failed": 3}


def test_a_batch_that_answered_nothing_is_not_green(admin_client, new_batch):
    batch = new_batch(jsonl([{"model": "m"}]))
    process_batches()
    for path in (BATCHES, f"{BATCHES}{batch.pk}/change/"):
        assert 'c-bad">no answers' in admin_client.get(path).text


def test_time_left_is_given_only_while_rows_are_running(admin_client, new_batch, replica):
    answered((batch := new_batch(jsonl([ROW] * 3))).requests.claim(replica)[0])
    assert "c-forecast" not in admin_client.get(BATCHES).text
    batch.requests.claim(replica)
    assert "c-forecast" in admin_client.get(BATCHES).text


@pytest.mark.parametrize("first", ["{broken", line("x", ROW, CHAT), line("x", ROW, "/v1/typo")])
def test_a_bad_first_line_gets_no_other_blamed(admin_client, files, first):
    file = upload(f"{first}\n".encode() + jsonl([ROW] * 3), own_key(User.objects.get()))
    admin_client.post(f"{BATCHES}start/", {"file_id": file.pk})
    process_batches()
    assert [problem.line for problem in Batch.objects.get().errors] == [1]


@pytest.mark.parametrize("input_kept", [True, False])
def test_retries_keep_line_numbers_run_once_and_download_as_one(admin_client, new_batch, replica, input_kept):
    chain = [stopped(new_batch(b"\xef\xbb\xbf" + jsonl([ROW] * 4).replace(b"\n", b"\r\n\r\n")), replica, 3)]
    for lines, answered_next in (([1, 5, 7], [7]), ([1, 5], [1])):
        if not input_kept:
            File.objects.filter(pk=chain[-1].input_file_id).discard()
        admin_client.post(path := f"{BATCHES}{chain[-1].pk}/retry/")
        process_batches()
        page = admin_client.post(path, follow=True).text
        again = Batch.objects.get(retry_of=chain[-1])
        assert "retried already" in page and again.pk in page and 'id="retry"' not in page
        assert list(again.requests.order_by("line").values_list("line", flat=True)) == lines
        chain.append(stopped(again, replica, *answered_next))
    assert Batch.objects.count() == 3 and "3 of 4 answered" in admin_client.get(f"{BATCHES}{chain[0].pk}/change/").text
    answers = streamed(admin_client.get(f"{BATCHES}{chain[1].pk}/all.jsonl")).splitlines()
    assert [json.loads(text)["custom_id"] for text in answers] == ["row-0", "row-1", "row-3"]
    results = map(json.loads, retry.merged_results(chain, with_errors=True))
    assert [result["error"] is None for result in results] == [True, True, False, True]
    File.objects.filter(pk=chain[0].output_file_id).discard()
    assert "has expired" in admin_client.get(f"{BATCHES}{chain[1].pk}/all.jsonl", follow=True).text


def test_of_two_retries_at_once_one_runs(new_batch, replica, monkeypatch):
    retry.retry(batch := stopped(new_batch(jsonl([ROW])), replica))
    monkeypatch.setattr(retry, "tries", lambda one: [one])  # as it was when the second began
    with pytest.raises(ApiError, match="retried already"):
        retry.retry(batch)
    assert Batch.objects.count() == 2
