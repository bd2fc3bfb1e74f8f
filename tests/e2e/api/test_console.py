"""An operator's work, in a real browser."""

import json
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.batch_files import jsonl
from tests.e2e.browser import MARKUP, chat, downloaded, follow, logged_in, press, upload, watched_page
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import CREDENTIALS, Service, environment, frozen, wait_for

SHORT = {"model": "tiny", "prompt": "Hello", "max_tokens": 4}


@pytest.fixture
def page(service):
    with logged_in(service) as context, watched_page(context, service) as page:
        yield page


def open_request(page, request_id):
    page.goto(f"/admin/jobs/request/{request_id}/change/")


def test_a_newcomer_registers_a_model_tries_it_hands_out_a_key_and_finds_why_an_answer_was_wrong(
    checkpoint, tokenizer, tmp_path
):
    with (
        Service(tmp_path / "data", **CREDENTIALS) as service,
        logged_in(service) as context,
        watched_page(context, service) as page,
    ):
        page.goto("/")
        assert "Inter" in page.evaluate("getComputedStyle(document.body).fontFamily")
        follow(page, "Register a model")
        page.get_by_label("Hub id or folder").fill(str(checkpoint))
        page.get_by_label("Served name").fill(MARKUP)
        found = "It can be served.*llama.*Our own decoder.*65,536 tokens.*Memory needed"
        expect(page.locator("#check")).to_contain_text(re.compile(found, re.S))
        assert [process for process in service.status() if process["model"]] == []
        page.get_by_text("Default sampling", exact=True).click()
        page.get_by_label("Temperature").fill("0.5")
        press(page, "Save")
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator(".c-replica")).to_contain_text("cpu")

        follow(page, "Try it")
        expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.5")
        bias = {"logit_bias": {str(tokenizer.token_to_id("banana")): 100}}
        page.get_by_label("Max tokens").fill("3")
        page.get_by_label("Other fields").fill(json.dumps(bias))
        expect(chat(page, MARKUP)).to_contain_text(re.compile(r"(banana){3}3 tokens.*first token in \d+ ms"))

        follow(page, "API keys")
        follow(page, "Create a key")
        page.get_by_label("Name").first.fill("Shop team")
        page.get_by_label(MARKUP).check()
        page.get_by_label("Requests a minute").fill("100")
        press(page, "Save")
        app = service.client(secret := page.locator("#new-key").inner_text())
        asked = {"model": MARKUP, "messages": [{"role": "user", "content": f"Which fruit? {MARKUP}"}], "max_tokens": 2}
        wrong = app.post("/v1/chat/completions", json=asked | bias | {"logprobs": True, "temprature": 0})
        assert wrong.headers["x-ratelimit-remaining-requests"] == "99"

        follow(page, "Requests")
        page.get_by_label("Search").fill("which FRUIT")
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator("#requests tbody tr")).to_have_count(1)
        follow(page, "Which fruit?")
        assert wrong.json()["id"] in page.url
        expect(page.locator("#conversation .c-text")).to_have_text(f"Which fruit? {MARKUP}")
        expect(page.locator("#answer .c-shade-4[title]")).to_have_text(["banana", "banana"])
        rendered = f"<|im_start|>user\nWhich fruit? {MARKUP}<|im_end|>\n<|im_start|>assistant\n"
        assert page.locator("#rendered pre").text_content() == rendered
        expect(page.locator("#request")).to_contain_text("Ignored fields: temprature")
        expect(page.locator("#settings")).to_contain_text(re.compile(r"seed\d+.*temperature0\.5.*logit_bias", re.S))
        press(page, "Replay on")
        expect(page.locator("#verdict")).to_have_text("The answers are identical.")

        follow(page, "Dashboard")
        expect(page.get_by_role("region", name="Requests").locator("b")).to_have_text("3")
        drawn = "Chart.getChart(document.querySelector('canvas')).data.datasets[0].data"
        assert sum(page.evaluate(drawn)) == 3
        expect(page.locator("#fleet")).to_contain_text("RAM")

        follow(page, "API keys")
        follow(page, "Shop team")
        assert secret not in page.content()
        press(page, "Revoke")
        assert app.get("/v1/models").status_code == 401
        follow(page, "History")
        expect(page.locator("tbody tr").first).to_contain_text(re.compile("admin.*Shop team.*Revoked", re.S))
        assert not re.search(f"Traceback|fruit|{secret}", service.log) and wrong.json()["id"] in service.log


def test_a_model_shows_why_it_cannot_load_and_once_mended_runs_beside_another_until_stopped(
    page, service, checkpoint, tmp_path
):
    def ask(model):
        return service.http.post("/v1/completions", json=SHORT | {"model": model, "temperature": 0})

    folder = shutil.copytree(checkpoint, tmp_path / "second")
    (folder / "config.json").write_text((checkpoint / "config.json").read_text().replace("llama", "marmot"))
    page.goto("/admin/registry/servedmodel/add/")
    page.get_by_label("Hub id or folder").fill(str(folder))
    page.get_by_label("Served name").fill("second")
    expect(page.locator("#check")).to_contain_text(re.compile("It can't be served.*marmot"))
    press(page, "Save")
    assert ask("second").status_code == 404
    page.get_by_label("Save it anyway").check()
    press(page, "Save")
    assert ask("second").status_code == 503
    expect(page.locator(".c-replica").first).to_contain_text(re.compile("failed.*marmot", re.S))
    expect(page.locator(".c-replica pre").first).to_contain_text(re.compile("second can't be loaded: .*marmot"))
    assert service.is_ready() and not service.is_ready("second")

    shutil.copy(checkpoint / "config.json", folder)
    press(page, "Restart")
    first = ask("tiny").json()
    assert ask("second").json()["choices"] == first["choices"]

    models_page = page.url
    open_request(page, first["id"])
    page.get_by_label("Model to replay on").select_option("second")
    press(page, "Replay on")
    expect(page.locator("#verdict")).to_have_text("The answers are identical.")
    expect(page.locator("#again")).to_contain_text(str(folder))

    page.goto(models_page)
    press(page, "Stop")
    assert ask("second").status_code == 404
    expect(page.locator("#state")).to_have_text("stopped")
    wait_for(lambda: "second" not in [process["model"] for process in service.status()], "the unloading")


def test_stopping_in_the_playground_and_cancelling_on_a_page_both_end_the_request(page, service, tokenizer):
    page.goto("/admin/playground/?model=tiny")
    page.get_by_label("Other fields").fill(json.dumps({"logit_bias": {tokenizer.token_to_id("Ġone"): 100}}))
    page.get_by_label("Message").fill("Go on")
    page.keyboard.press("Enter")
    expect(page.locator(".c-turn footer")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    follow(page, "Inspect")
    expect(page.locator("#state")).to_have_text("cancelled")

    open_request(page, service.http.post("/v1/completions", json=ENDLESS | {"background": True}).json()["id"])
    press(page, "Cancel")
    expect(page.locator("#state")).to_have_text("cancelled")


def test_a_request_copied_as_curl_runs_in_a_shell_as_text_and_gets_the_same_answer(page, service, tmp_path):
    prompt = "'\"$(touch ran)`touch ran`\nJSON\ntouch ran\n\\ é"
    first = service.http.post("/v1/completions", json=SHORT | {"prompt": prompt}).json()
    open_request(page, first["id"])
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("[data-said=Copied]")).to_be_attached()
    command = page.evaluate("navigator.clipboard.readText()")
    env = environment(INFERENCE_API_KEY=service.key, no_proxy="127.0.0.1")
    again = json.loads(subprocess.run(["sh", "-c", command], cwd=tmp_path, env=env, capture_output=True).stdout)
    assert again["choices"] == first["choices"] and service.stored(again["id"])["request"]["prompt"] == prompt
    assert list(tmp_path.iterdir()) == []

    follow(page, "Open in the playground")
    expect(page.get_by_label("Raw prompt")).to_be_checked()
    assert chat(page, prompt).locator("> .c-text").text_content() == first["choices"][0]["text"]
    page.goto(f"/admin/jobs/request/?q={first['id']}")
    assert json.loads(downloaded(page, "Export JSONL"))["response"] == first


def test_a_batch_is_uploaded_watched_cancelled_retried_and_downloaded(page, service):
    upload(page, b"<script>alert(1)</script>")
    expect(page.locator("#problems")).to_contain_text("Line 1 isn't valid JSON")

    with frozen(service.find("engine")):
        upload(page, jsonl([SHORT] * 3))
        expect(page.locator("#state")).to_have_text("in progress")
        press(page, "Cancel")
        expect(page.locator("#state")).to_have_text("cancelled")
    press(page, "Retry 3 unanswered rows")
    expect(page.locator("#progress")).to_contain_text("3 answered and 0 failed, of 3")

    upload(page, jsonl([SHORT, SHORT | {"temperature": MARKUP}]), "<img src=x>.jsonl")
    expect(page.locator("#state")).to_have_text("completed")
    expect(page.get_by_role("heading", name="<img src=x>.jsonl")).to_be_visible()
    assert json.loads(downloaded(page, "Results"))["custom_id"] == "row-0"
    follow(page, "Line 2")
    expect(page.locator("#request")).to_contain_text(re.compile("temperature must be.*onerror", re.S))
