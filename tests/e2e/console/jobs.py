"""Spreadsheets and trials: the two jobs over batches, which run on each database and storage."""

import io
import json
from pathlib import Path

import openpyxl
from playwright.sync_api import expect

from tests.e2e.browser import MARKUP, downloaded, follow, press
from tests.e2e.console.conftest import MODELS, register
from tests.e2e.service import frozen, manage
from tests.tables import TICKETS, as_csv, as_workbook, csv_rows

ROWS = [*TICKETS, *([f"01{number}", "", f"{MARKUP} {number}"] for number in range(4))]
MOODS = ("happy", "angry")


def upload_table(page, name, content):
    page.goto("/admin/")
    follow(page, "Spreadsheets")
    with page.expect_navigation():
        page.get_by_label("Table", exact=True).set_input_files(
            {"name": name, "mimeType": "text/html", "buffer": content}
        )


def download_table(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the table").click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def test_a_table_is_previewed_run_retried_and_downloaded_and_the_command_agrees(page, site, tiny, look, tmp_path):
    upload_table(page, "old.xls", b"\xd0\xcf\x11\xe0")
    expect(page.locator("body")).to_contain_text("old .xls workbook")
    content = as_csv([["Tickets"], [], *ROWS], "utf-8-sig", delimiter=";")
    upload_table(page, "März.csv", content)
    expect(page.locator("#layout")).to_contain_text("7 rows under the header in row 3")
    page.get_by_label("Prompt").fill("Mood of {Tiket text}")
    page.get_by_label("Output columns").fill(outputs := "Mood: happy, angry\nUrgent: yes/no")
    page.locator("[name=model]").select_option("tiny")
    press(page, "Preview 5 rows")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean {Ticket text}?")
    page.get_by_label("Prompt").fill("Mood of ")
    page.get_by_role("button", name="{Ticket text}").click()
    press(page, "Preview 5 rows")
    expect(page.locator("#sample td.c-new")).to_have_count(15)
    previewed = page.locator("#sample td.c-new").all_inner_texts()[::3]
    look(page, "table-preview")

    with frozen(site.find("engine", "tiny")):
        press(page, "Run all 7")
        expect(page.locator("#state")).to_have_text("in progress")
        press(page, "Cancel")
    expect(page.locator("#state")).to_have_text("cancelled")
    if page.locator("#retry").count():  # unless the engine answered every row before it heard
        assert "cancelled" in download_table(page)[1].decode()
        press(page, "Retry")
    expect(page.locator("#progress")).to_contain_text("7 answered and 0 failed, of 7")
    name, output = download_table(page)
    title, _, header, *rows = csv_rows(output, delimiter=";")
    assert (name, title, header) == ("März-answers.csv", ["Tickets"], [*ROWS[0], "Mood", "Urgent", "Error"])
    assert [row[:3] for row in rows] == ROWS[1:] and [row[3] for row in rows[:5]] == previewed
    assert all(row[3] in MOODS and row[4] in ("TRUE", "FALSE") and not row[5] for row in rows)
    look(page, "table-done")

    (tmp_path / "in.csv").write_bytes(content)
    (tmp_path / "columns").write_text(outputs)
    flags = ["--model", "tiny", "--prompt", "Mood of {ticket text}", "--schema", "columns", "--url", site.url]
    done = manage("batch", "in.csv", "-o", "out.csv", *flags, "--key", site.key, cwd=tmp_path)
    assert (tmp_path / "out.csv").read_bytes() == output, done.stderr

    upload_table(page, "tickets.xlsx", as_workbook([*TICKETS, ["010", "", "x " * 16_000]]))
    page.get_by_label("Prompt").fill("{Ticket text}" * 5)
    page.get_by_label("Most tokens").fill("3")
    page.locator("[name=model]").select_option("tiny")
    press(page, "Run all 4")
    expect(page.locator("#failed")).to_contain_text("Row 5")
    *rows, last = openpyxl.load_workbook(io.BytesIO(download_table(page)[1])).active.values
    assert [row[0] for row in rows] == ["Id", "007", "008", "009"] and "tokens" in last[-1] and not last[-2]
    look(page, "table-failed")
    follow(page, "Spreadsheets")
    look(page, "tables")


def test_a_model_is_tried_on_an_aliass_requests_and_the_alias_is_moved(page, site, tiny, checkpoint, look):
    register(page, checkpoint, "rounded", quantization="int4", max_model_len="512", output_price="2")
    page.goto("/admin/registry/alias/add/")
    page.locator("[name=name]").fill("chat")
    page.locator("[name=model]").evaluate("menu => { menu.value = 'tiny' }")
    press(page, "Save")
    alias = page.url
    for number in range(4):
        structure = {"structured_outputs": {"choice": MOODS}} if number == 0 else {"seed": number}
        body = {"model": "chat", "messages": [{"role": "user", "content": f"{MARKUP} {number}"}], "max_tokens": 24}
        site.http.post("/v1/chat/completions", json=body | structure).raise_for_status()

    for candidate in ("tiny", "rounded"):
        page.goto(alias)
        follow(page, "Try another model")
        page.get_by_label("Candidate").select_option(candidate)
        look(page, "trial-new")
        press(page, "Start the trial")
        expect(page.locator("#valid")).to_contain_text("1 of 1")
        if candidate == "tiny":
            expect(page.locator("#identical")).to_contain_text("100%4 of 4")
    expect(page.locator("#pairs mark").first).to_be_visible()
    head, *pairs = map(json.loads, downloaded(page, "Export JSONL").splitlines())
    assert head["identical"] < len(pairs) == 4 and head["candidate"]["cost"] > 0
    look(page, "trial-report")
    press(page, "Move chat")
    expect(page.locator("#answering")).to_have_text("rounded")
    press(page, "Undo the last move")

    follow(page, "Requests")
    look(page, "requests-to-try")
    page.get_by_label("Search").fill(f"{MARKUP} 2")
    follow(page, "Try on another model")
    expect(page.locator("#chosen")).to_contain_text("A search")
    follow(page, "Trials")
    look(page, "trials")
    page.goto(MODELS)
    follow(page, "rounded")
    expect(page.get_by_role("link", name="Try another model")).to_be_visible()
    press(page, "Stop")
