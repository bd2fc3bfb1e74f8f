"""An empty installation and a browser, which each module's tests share."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.e2e.browser import logged_in, press
from tests.e2e.service import CREDENTIALS, Service
from tests.replies import TEMPLATES

MODELS, REQUESTS, KEYS = "/admin/registry/servedmodel/", "/admin/jobs/request/", "/admin/accounts/apikey/"
SHORT = {"model": "tiny", "prompt": "Hello", "max_tokens": 4}
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def servers():
    """The variables that name its database and storage."""
    return {}


@pytest.fixture(scope="module")
def site(servers, tmp_path_factory):
    with ExitStack() as stack:
        service = stack.enter_context(Service(tmp_path_factory.mktemp("console") / "data", **CREDENTIALS, **servers))
        service.browser = stack.enter_context(logged_in(service))
        yield service


@pytest.fixture
def page(site):
    """It may be refused, but no script of it may throw. Its dialogs are accepted unless `page.agrees` is False."""
    page, problems, start = site.browser.new_page(), [], len(site.log)
    page.agrees = True
    page.on("pageerror", problems.append)
    page.on("dialog", lambda dialog: dialog.accept() if page.agrees else dialog.dismiss())
    yield page
    page.close()
    assert not problems and "Traceback" not in site.log[start:]


@pytest.fixture
def look(request):
    """Checks that a page fits a phone. With --screenshots, also saves it in light and dark mode and at that width."""
    folder = request.config.getoption("--screenshots")

    def check(page, name):
        for mode, size in [("light", DESKTOP), ("dark", DESKTOP), ("phone", PHONE)][0 if folder else -1 :]:
            page.set_viewport_size(size)
            page.evaluate("dark => document.documentElement.classList.toggle('dark', dark)", mode == "dark")
            page.wait_for_function("document.documentElement.scrollWidth <= innerWidth", timeout=10_000)
            if folder:
                page.screenshot(path=folder / f"{name}-{mode}.png", full_page=True, animations="disabled")
        page.set_viewport_size(DESKTOP)

    return check


def register(page, folder, name, **fields):
    """Registers a model in the console, unless an earlier test has, and waits until it is ready."""
    page.goto(MODELS)
    if not page.get_by_role("link", name=name, exact=True).count():
        page.goto(f"{MODELS}add/")
        for field, value in {"source": str(folder), "name": name, **fields}.items():
            page.locator(f"[name={field}]").evaluate("(input, value) => { input.value = value }", value)
        press(page, "Save")
        expect(page.locator("#state")).to_have_text("ready")


@pytest.fixture
def tiny(page, checkpoint):
    register(page, checkpoint, "tiny", chat_template=TEMPLATES["hermes"])


def search(page, text):
    page.goto(REQUESTS)
    page.get_by_label("Search").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    return page.locator("#requests tbody tr")
