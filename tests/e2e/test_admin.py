"""An operator's work, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.e2e.browser import MARKUP, logged_in, watched_page
from tests.e2e.service import wait_for


@pytest.fixture(scope="module")
def context(shared_service):
    with logged_in(shared_service) as context:
        yield context


@pytest.fixture
def page(context, service):
    with watched_page(context, service) as page:
        yield page


def save(page):
    with page.expect_navigation():
        page.locator("[name=_save]").click()


def register(page, source, name):
    page.goto("/admin/registry/servedmodel/add/")
    page.locator("[name=source]").fill(str(source))
    page.locator("[name=name]").fill(name)
    save(page)


def open_row(page, table, name):
    page.goto(f"/admin/{table}/")
    with page.expect_navigation():
        page.locator("#result_list").get_by_role("link", name=name, exact=True).click()


def test_a_request_and_its_output_are_shown_as_text_on_a_styled_page(page, service, tokenizer):
    answer = service.sdk.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": MARKUP}],
        max_tokens=3,
        logit_bias={str(tokenizer.token_to_id("banana")): 100},
    )
    open_row(page, "jobs/request", f"…{answer.id[-8:]}")
    expect(page.get_by_text(MARKUP, exact=True)).to_be_visible()
    expect(page.get_by_text("bananabananabanana", exact=True)).to_be_visible()
    assert page.locator("img[src=x]").count() == 0
    assert "Inter" in page.evaluate("getComputedStyle(document.body).fontFamily")


def test_a_new_key_is_shown_once_and_works_until_it_is_revoked(page, service):
    page.goto("/admin/accounts/apikey/add/")
    page.locator("[name=name]").fill(MARKUP)
    save(page)
    secret = page.locator("#new-key").inner_text()
    assert service.client(secret).get("/v1/models").status_code == 200
    open_row(page, "accounts/apikey", MARKUP)
    assert secret not in page.content()
    page.locator("[name=revoked]").check()
    save(page)
    assert service.client(secret).get("/v1/models").status_code == 401


def test_a_model_shows_why_it_cannot_load_and_once_mended_runs_beside_another_until_disabled(
    page, service, checkpoint, tmp_path
):
    def ask(model):
        return service.http.post("/v1/completions", json={"model": model, "prompt": "Hello", "temperature": 0})

    folder = shutil.copytree(checkpoint, tmp_path / "second")
    (folder / "config.json").write_text((checkpoint / "config.json").read_text().replace("llama", "marmot"))
    register(page, folder, "second")
    assert ask("second").status_code == 503
    open_row(page, "registry/servedmodel", "second")
    expect(page.locator("#content")).to_contain_text(re.compile("failed.*marmot", re.I | re.S))
    assert re.search("second can't be loaded: .*marmot", service.log)
    assert service.is_ready() and not service.is_ready("second")

    shutil.copy(checkpoint / "config.json", folder)
    save(page)
    assert ask("second").json()["choices"] == ask("tiny").json()["choices"]

    open_row(page, "registry/servedmodel", "second")
    page.locator("[name=enabled]").uncheck()
    save(page)
    assert ask("second").status_code == 404
    wait_for(lambda: "second" not in [process["model"] for process in service.processes()], "the unloading")
