"""A real browser, logged in to the admin."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.e2e.service import PASSWORD, PATIENCE

MARKUP = '<img src=x onerror="document.title=1"> & {{ 7 }}'


@contextmanager
def browsing(service):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert chromium, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context(base_url=service.url)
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
    page.on("request", lambda request: request.url.startswith((service.url, "data:")) or problems.append(request.url))
    yield page
    page.close()
    assert problems == []
