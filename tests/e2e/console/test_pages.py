"""What the console says is true, in a real browser, from an empty install. The first test needs it to be empty."""

import json
import re
import signal
import subprocess

import pytest
from playwright.sync_api import expect

from tests.e2e.browser import chat, follow, press
from tests.e2e.conftest import ENDLESS
from tests.e2e.console import jobs, stored_work
from tests.e2e.console.conftest import DESKTOP, KEYS, MODELS, PHONE, REQUESTS, SHORT, register
from tests.e2e.service import environment
from tests.media import data_url, encoded, picture
from tests.replies import DIGIT, record, tool
from tests.vision import FIXTURES

PNG = encoded(picture(40, 30))
HELLO = [{"role": "user", "content": "Hello"}]


def open_request(page, request_id):
    page.goto(f"{REQUESTS}{request_id}/change/")


def create_key(page, name):
    page.goto(f"{KEYS}add/")
    page.get_by_label("Name").first.fill(name)
    with page.expect_navigation():
        page.get_by_role("button", name="Save").first.evaluate("button => { button.click(); button.click() }")
    return page.locator("#new-key").inner_text()


@pytest.fixture
def seeing(page):
    register(page, FIXTURES / "minicpm-v-4", "seeing", max_model_len="256")


def test_a_folder_that_is_no_model_is_refused_and_a_check_holds_only_for_its_settings(page, site, tmp_path, look):
    page.goto(f"{MODELS}add/")
    page.get_by_label("Hub id or folder").fill(str(tmp_path))
    page.get_by_text("Memory", exact=False).and_(page.locator("summary *, summary")).first.click()
    expect(page.locator("#check")).to_contain_text("It can't be served")
    page.get_by_label("Context length").fill("-1")
    expect(page.locator("#check")).to_have_text("The settings have changed since the last check.")
    page.get_by_role("button", name="Check").click()
    expect(page.locator("#check")).to_contain_text("“Context length” must")
    page.get_by_label("Context length").fill("")
    press(page, "Save")
    expect(page.locator("#content")).to_contain_text("It wasn't registered")
    assert site.http.get("/v1/models").json()["data"] == []
    page.set_viewport_size(PHONE)
    assert page.locator("#check").bounding_box()["y"] < page.get_by_label("Hub id or folder").bounding_box()["y"]
    page.set_viewport_size(DESKTOP)
    look(page, "refused-model")


def test_a_double_click_or_a_reload_makes_no_second_key_and_an_open_form_undoes_nothing(page, site, look):
    app = site.client(create_key(page, "Shop"))
    page.reload()
    expect(page.locator("body")).to_contain_text("already been sent")
    assert site.sql("SELECT COUNT(*) FROM accounts_apikey WHERE name = 'Shop'") == [(1,)]
    assert app.get("/v1/models").status_code == 200

    (other := site.browser.new_page()).goto(page.url)
    other.get_by_label("Tokens a month").fill("1234567")
    other.get_by_label("Requests a minute").fill("60")
    press(other, "Save")
    other.close()
    page.get_by_label("Requests a minute").fill("90")
    page.get_by_label("Expires").fill("2020-01-01T00:00")
    press(page, "Save")
    expect(page.locator("#content")).to_contain_text(re.compile("That time has passed.*someone made this “60”", re.S))
    look(page, "stale-form")
    page.get_by_label("Expires").fill("")
    press(page, "Save")
    follow(page, "History")
    expect(page.locator("tbody tr").first).to_contain_text("Changed Requests a minute from 60 to 90.")
    look(page, "history")
    follow(page, "API keys")
    expect(page.locator("tbody tr", has_text="Shop")).to_contain_text("0 of 1,234,567")


def test_a_live_page_says_when_it_is_out_of_date_and_recovers(page, site):
    page.goto(KEYS)
    follow(page, "First key")
    site.browser.set_offline(True)
    try:
        expect(page.locator("#state")).to_have_text("unknown")
        expect(page.get_by_role("alert")).to_contain_text("isn't answering")
    finally:
        site.browser.set_offline(False)
    expect(page.locator("#state")).to_have_text("active")
    expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.long
class TestWithModels:
    test_search = staticmethod(
        stored_work.test_a_phrase_is_found_as_it_is_quoted_and_exported_with_the_times_that_are_typed
    )
    test_batch = staticmethod(stored_work.test_a_batch_says_what_became_of_its_rows_and_downloads_with_its_retry_as_one)
    test_table = staticmethod(jobs.test_a_table_is_previewed_run_retried_and_downloaded_and_the_command_agrees)
    test_trial = staticmethod(jobs.test_a_model_is_tried_on_an_aliass_requests_and_the_alias_is_moved)

    def test_correcting_a_misspelt_folder_corrects_the_name(self, page, site, checkpoint):
        page.goto(f"{MODELS}add/")
        page.get_by_label("Hub id or folder").fill(f"{checkpoint}-typo")
        press(page, "Save")
        page.get_by_label("Save it anyway").check()
        press(page, "Save")
        page.get_by_label("Hub id or folder").fill(str(checkpoint))
        press(page, "Save")
        expect(page.get_by_label("Served name")).to_have_value(str(checkpoint))
        follow(page, "Delete")
        press(page, "Yes")
        assert page.url == site.url + MODELS

    def test_the_dashboard_counts_tokens_during_an_answer_and_keeps_its_steps_to_the_last(self, page, site, tiny, look):
        site.sql("UPDATE accounts_apikey SET first = TRUE")
        site.http.post("/v1/completions", json=SHORT)
        running = site.http.post("/v1/completions", json=ENDLESS | {"background": True}).json()["id"]
        page.goto("/admin/")
        speeds = "Chart.getChart(document.querySelectorAll('canvas')[1]).data.datasets[0].data"
        page.wait_for_function(f"Math.max(...{speeds}) > 10")
        assert site.stored(running)["status"] == "running"
        site.http.post(f"/v1/requests/{running}/cancel")
        expect(page.get_by_label("Legend")).to_have_text([re.compile("Median.*95th percentile")] * 2)
        expect(page.locator("#steps .c-done")).to_have_count(2)
        look(page, "dashboard")
        create_key(page, "An app")
        follow(page, "Dashboard")
        expect(page.locator("#steps")).to_have_count(0)

    def test_the_playground_loses_nothing_unasked_and_says_why_an_answer_ended(self, page, seeing, look):
        page.goto("/admin/playground/?model=seeing")
        page.get_by_label("Other fields").fill('{"ignore_eos": true}')
        expect(chat(page, "Hello")).to_contain_text("the context is full")
        page.get_by_label("Repetition penalty").fill("0")
        page.get_by_role("button", name="Again").click()
        expect(page.locator("#problem")).to_contain_text("“Repetition penalty” must")
        expect(page.locator(".c-turn")).to_have_count(2)
        look(page, "playground")
        page.get_by_label("Repetition penalty").fill("")
        page.get_by_label("Max tokens").fill("2")
        page.get_by_role("button", name="Again").click()
        expect(page.locator(".c-turn footer")).to_have_text([re.compile("2 tokens.*cut off at max tokens")])

        page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": PNG})
        page.agrees = False
        page.get_by_label("Raw prompt").click()
        expect(page.get_by_label("Raw prompt")).not_to_be_checked()
        expect(page.locator(".c-turn")).to_have_count(2)
        page.agrees = True
        page.get_by_label("Raw prompt").click()
        page.get_by_label("Message").fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#problem")).to_contain_text("A raw prompt is only text")
        expect(page.locator("#attached")).to_have_text("a.png")

    def test_a_picture_request_is_copied_for_any_key_and_a_refused_one_is_shown_whole(self, page, site, seeing, look):
        def ask(*parts, **fields):
            body = {"model": "seeing", "messages": [{"role": "user", "content": parts}], "max_tokens": 3, **fields}
            return site.http.post("/v1/chat/completions", json=body)

        first = ask(image := {"type": "image_url", "image_url": {"url": data_url(PNG)}}).json()
        env = environment(INFERENCE_API_KEY=create_key(page, "Another"), no_proxy="127.0.0.1")
        open_request(page, first["id"])
        page.get_by_role("button", name="Copy as curl").click()
        expect(page.locator("[data-said=Copied]")).to_be_attached()
        sent = subprocess.run(
            ["sh", "-c", page.evaluate("navigator.clipboard.readText()")], env=env, capture_output=True
        )
        assert json.loads(sent.stdout)["choices"] == first["choices"]

        long = {"type": "text", "text": "far too long " * 60}
        open_request(page, ask(image, long).headers["x-request-id"])
        expect(page.locator("#request")).to_contain_text("pictures or clips aren't stored")
        expect(page.locator("#replay")).to_have_count(0)
        open_request(page, ask(long, top_p=0.25).headers["x-request-id"])
        expect(page.locator("#rendered")).to_contain_text("far too long")
        expect(page.locator("#settings")).to_contain_text("top_p0.25")
        look(page, "refused-request")
        press(page, "Replay on")
        expect(page.locator("#verdict")).to_have_text("Both failed, with the same error.")

    def test_a_replay_outlasts_a_change_of_defaults_and_marks_every_choice_that_differs(
        self, page, site, tiny, seeing, look
    ):
        first = site.http.post("/v1/completions", json=SHORT | {"prompt": ["one", "two"], "max_tokens": 12}).json()
        page.goto(MODELS)
        follow(page, "tiny")
        page.get_by_text("Default sampling", exact=True).click()
        page.get_by_label("Top k").fill("1")
        press(page, "Save")
        open_request(page, first["id"])
        press(page, "Replay on")
        expect(page.locator("#verdict")).to_have_text("The answers are identical.")
        open_request(page, first["id"])
        page.get_by_label("Model to replay on").select_option("seeing")
        press(page, "Replay on")
        expect(page.locator("#again .c-answer:has(mark)")).to_have_count(2)
        look(page, "replay")

    def test_a_call_is_found_by_its_finish_and_its_result_names_it(self, page, site, tiny, look):
        asked = {"model": "tiny", "tools": [tool("add", record(a=DIGIT), strict=True)], "tool_choice": "required"}
        asked |= {"parallel_tool_calls": False, "max_tokens": 500, "seed": 1, "top_k": 0}
        message = site.http.post("/v1/chat/completions", json=asked | {"messages": HELLO}).json()["choices"][0][
            "message"
        ]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "4"}
        site.http.post("/v1/chat/completions", json=asked | {"messages": [*HELLO, message, result]})
        page.goto(REQUESTS)
        with page.expect_navigation():
            page.get_by_label("Finish reason").select_option("tool_calls")
        expect(page.locator("#requests tbody tr")).to_have_count(2)
        with page.expect_navigation():
            page.locator("#requests .c-main").first.click()
        expect(page.locator("#conversation")).to_contain_text(f"Result of add {result['tool_call_id']}")
        expect(page.locator("#settings")).to_contain_text('tool_choice"required"')
        look(page, "tools")

    def test_users_and_roles_are_in_plain_words_and_a_restart_brings_no_role_back(self, page, site, tiny, look):
        page.goto("/admin/auth/user/")
        follow(page, "admin")
        expect(page.locator("#content")).not_to_contain_text("pbkdf2")
        look(page, "user")
        follow(page, "Roles")
        follow(page, "Viewer")
        page.get_by_label("Name").first.fill("Auditor")
        press(page, "Save")
        follow(page, "Auditor")
        follow(page, "Delete")
        expect(page.locator("#content")).not_to_contain_text("object (")
        look(page, "delete-role")
        page.goto("/admin/nothing/")
        look(page, "no-page")

        page.goto(MODELS)
        site.process.send_signal(signal.SIGINT)
        expect(page.get_by_role("alert")).to_contain_text("isn't answering")
        expect(page.locator("#models .c-badge").first).to_have_text("unknown")
        look(page, "service-gone")
        site.start_again()
        expect(page.get_by_role("alert")).to_have_count(0)
        follow(page, "Roles")
        expect(page.locator("#result_list tbody tr")).to_have_text([re.compile(one) for one in ("Aud", "Oper", "Prom")])
