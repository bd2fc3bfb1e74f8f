"""The `batch` command on a table."""

import pytest

from tests.e2e.service import manage
from tests.tables import TICKETS, as_workbook, workbook_rows


@pytest.mark.long
def test_the_command_refuses_first_resumes_and_retries_into_the_same_workbook(service, tmp_path):
    def run(*flags):
        given = ["in.xlsx", "-o", "out.xlsx", "--prompt", "{Ticket text}" * 5, "--max-tokens", "2", "--model", "tiny"]
        return manage("batch", *given, "--url", service.url, "--key", service.key, *flags, cwd=tmp_path)

    (tmp_path / "in.xlsx").write_bytes(as_workbook([TICKETS[0], ["010", "", "x " * 16_000], *TICKETS[1:]]))
    assert "no model named tine" in run("--model", "tine").stderr
    first = run()
    assert "3 answered and 1 failed, of 4" in first.stdout, first.stderr
    table = workbook_rows((tmp_path / "out.xlsx").read_bytes())
    assert [row[0] for row in table] == ["Id", "010", "007", "008", "009"] and "tokens" in table[1][-1]
    assert "Started" in run("--retry").stderr
    retry = service.sdk.batches.list().data[0]
    again = run()
    assert retry.request_counts.total == 1 and f"Picking up {retry.id}" in again.stderr
    assert again.stdout == first.stdout and workbook_rows((tmp_path / "out.xlsx").read_bytes()) == table
