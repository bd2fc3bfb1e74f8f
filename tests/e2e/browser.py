"""A real browser, logged in to the admin."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from tests.e2e.service import PASSWORD, PATIENCE

MARKUP = '<img src=x onerror="document.title=1"> & {{ 7 }}'


@contextmanager
def browsing(service):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert chromium, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        context = browser.new_context(base_url=service.url, permissions=["clipboard-read", "clipboard-write"])
        expect.set_options(timeout=PATIENCE * 1000)
        context.set_default_timeout(PATIENCE * 1000)
        yield context


@contextmanager
def logged_in(service):
    with browsing(service) as context:
        page = context.new_page()
        page.goto("/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("/admin/")
        yield context


@contextmanager
def watched_page(context, service):
    """It may log no error, and load nothing from anywhere else."""
    page, problems = context.new_page(), []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on(
        "request",
        lambda request: request.url.startswith((service.url, "data:", "blob:")) or problems.append(request.url),
    )
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else problems.append(dialog.message))
    yield page
    assert page.locator("img[src=x]").count() == 0
    page.close()
    assert not problems, problems


def press(page, name, role="button"):
    """A control that leads to another page."""
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()


def follow(page, name):
    press(page, name, "link")


def upload(page, content, name="rows.jsonl"):
    page.goto("/admin/batches/batch/")
    with page.expect_navigation():
        page.get_by_label("Batch file").set_input_files({"name": name, "mimeType": "text/html", "buffer": content})


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).click()
    return Path(download.value.path()).read_text()


def chat(page, text):
    """Returns the playground's answer, once it is whole."""
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()
    answer = page.locator(".c-turn").last
    expect(answer.get_by_role("link", name="Inspect")).to_be_visible()
    return answer
