"""A spreadsheet's pages: who may see and run one, and what is refused before anything runs."""

import pytest
from django.contrib.auth.models import User

from inference_site.accounts.console_keys import own_key
from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.common.errors import INTERNAL
from inference_site.files.models import File
from inference_site.jobs.models import Request, Status
from tests.inference_site.conftest import answered, process_batches, upload
from tests.inference_site.console.conftest import streamed
from tests.tables import as_csv, csv_rows

SHEETS = "/admin/console/spreadsheet/"
ROWS = [["<i>private</i>", "N"], *([f"<i>private {number}", f"00{number}"] for number in range(7))]
QUESTION = {"model": "m", "prompt": "<i>private {N}"}


@pytest.fixture
def owner(member, model, files):
    return member("Operator")


def uploaded(client, content):
    file = upload(content, own_key(User.objects.get(username="user-Operator")), "user_data")
    return client.post(f"{SHEETS}upload/", {"file_id": file.pk}, follow=True)


def answer_all(replica, failing=()):
    process_batches()
    for row in Request.objects.queued().claim(replica, 99):
        row.finish(Status.FAILED, INTERNAL) if row.line in failing else answered(row, f"<i>private for {row.line}")
    process_batches()


def test_failed_rows_are_retried_into_the_same_table_which_only_readers_see(owner, member, replica):
    page = uploaded(owner, as_csv(ROWS)).redirect_chain[-1][0]
    sheet = page.removesuffix("change/")
    owner.post(f"{sheet}run/", QUESTION)
    answer_all(replica)
    assert Batch.objects.get().total == 5 and "private for 6" in owner.get(page).text
    others = {role: member(*role.split("+")) for role in ("Viewer", "Operator+Prompt reader")}
    assert others["Operator+Prompt reader"].post(f"{sheet}run/", QUESTION).status_code == 403
    assert "private" not in others["Viewer"].get(page).text

    for _ in range(2):
        owner.post(f"{sheet}run/", QUESTION | {"all": 1})
    answer_all(replica, failing=[3, 8])
    assert Batch.objects.count() == 2 and "Retry 2 failed rows" in owner.get(page).text
    assert csv_rows(streamed(owner.get(f"{sheet}download/")))[2] == [*ROWS[2], "", INTERNAL.message]
    owner.post(f"{sheet}retry/")
    answer_all(replica)
    table = csv_rows(streamed(others["Operator+Prompt reader"].get(f"{sheet}download/")))
    assert table[1:] == [[*row, f"<i>private for {number}", ""] for number, row in enumerate(ROWS[1:], start=2)]
    shown = owner.get(page).text
    assert "7 answered and 0 failed, of 7" in shown and "private for 3" in shown and "<i>" not in shown
    assert all("private" not in others["Viewer"].get(path).text for path in (page, SHEETS, "/admin/history/"))
    assert others["Viewer"].get(f"{sheet}download/").status_code == 403
    assert "private {N}" in owner.post(f"{sheet}again/", follow=True).text


def test_what_cant_run_is_named_and_leaves_no_batch_and_no_file(owner):
    assert "old .xls" in uploaded(owner, b"\xd0\xcf\x11\xe0").text
    assert not File.objects.filter(listed=True).exists()
    run = uploaded(owner, as_csv(ROWS)).redirect_chain[-1][0].replace("change/", "run/")
    for change, message in (({"prompt": "{M}"}, "no column “M”"), ({"outputs": "a: intger"}, "not “intger”")):
        assert message in owner.post(run, QUESTION | change | {"all": 1}).text
    ApiKey.objects.update(store_no_content=True)
    assert "stores no content" in owner.post(run, QUESTION).text
    assert "stores no content" in uploaded(owner, as_csv(ROWS)).text
    assert not Batch.objects.exists()
