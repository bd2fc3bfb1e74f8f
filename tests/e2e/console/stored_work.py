"""Searches, exports and batches: the tests that run on each database and storage."""

import json
import re
from datetime import UTC, datetime

from playwright.sync_api import expect

from tests.batch_files import jsonl
from tests.e2e.browser import downloaded, follow, press, upload
from tests.e2e.console.conftest import REQUESTS, SHORT, search
from tests.e2e.service import frozen

SAID = "Ваш **Возврат** isn't\nready, ÉMILE."


def test_a_phrase_is_found_as_it_is_quoted_and_exported_with_the_times_that_are_typed(page, site, tiny, look):
    made = site.http.post("/v1/completions", json=SHORT | {"prompt": SAID}).json()
    site.http.post("/v1/completions", json=SHORT | {"prompt": " ".join(reversed(SAID.split()))})
    rows = search(page, "“ваш возврат isn\N{RIGHT SINGLE QUOTATION MARK}t ready, émile”")
    expect(rows).to_have_count(1)
    expect(rows.locator("mark")).to_contain_text("Возврат** isn't")
    page.get_by_text("Exact times").click()
    minute = f"{datetime.fromtimestamp(site.stored(made['id'])['created_at'], UTC):%Y-%m-%dT%H:%M}"
    page.get_by_label("To (UTC)").fill("2020-01-01T00:00")
    assert downloaded(page, "Export JSONL") == ""
    for label in ("From (UTC)", "To (UTC)"):
        page.get_by_label(label).fill(minute)
    assert json.loads(downloaded(page, "Export JSONL"))["id"] == made["id"]
    look(page, "search")

    follow(page, "Возврат")
    follow(page, "Delete this request")
    look(page, "delete")
    press(page, "Yes")
    assert page.url == site.url + REQUESTS
    page.goto("/admin/usage/")
    assert len(downloaded(page, "Export CSV").splitlines()) > 1
    for label in ("From", "To"):
        page.get_by_label(label, exact=False).and_(page.locator("input[type=date]")).fill("2020-01-01")
    assert len(downloaded(page, "Export CSV").splitlines()) == 1


def test_a_batch_says_what_became_of_its_rows_and_downloads_with_its_retry_as_one(page, site, tiny, look):
    upload(page, b"{broken\n" + jsonl([SHORT] * 3))
    expect(page.locator("#problems p")).to_have_text([re.compile("Line 1 isn't valid JSON")])
    upload(page, jsonl([SHORT | {"top_p": 7}]))
    expect(page.locator("#state .c-bad")).to_have_text("no answers")

    with frozen(site.find("engine", "tiny")):
        upload(page, jsonl([SHORT, SHORT | {"top_p": 7}, SHORT, SHORT]))
        expect(page.locator("#state")).to_have_text("in progress")
        batch = page.url
        follow(page, "All rows")
        with page.expect_navigation():
            page.locator("tr", has_text="line 3 of").get_by_role("link").click()
        press(page, "Cancel")
        expect(page.locator("#state")).to_have_text("cancelled")
    page.goto(batch)
    expect(page.locator("#state")).to_have_text("completed")
    expect(page.locator("#progress")).to_contain_text("2 answered, 1 failed and 1 cancelled, of 4")
    press(page, "Retry 2 unanswered rows")
    expect(page.locator("#state")).to_have_text("completed")
    expect(page.locator("#failed")).to_contain_text("Line 2")
    follow(page, "The first try")
    expect(page.locator("#tries")).to_contain_text("3 of 4 answered")
    expect(page.locator("#retry")).to_have_count(0)
    answers = [json.loads(text) for text in downloaded(page, "All answers").splitlines()]
    assert [answer["custom_id"] for answer in answers] == ["row-0", "row-2", "row-3"]
    assert len(downloaded(page, "Errors").splitlines()) == len(downloaded(page, "Results").splitlines()) == 2
    look(page, "batch")
    follow(page, "Batches")
    look(page, "batches")
