"""The console on PostgreSQL, in a locale that knows only ASCII's cases, and on S3."""

import pytest
from playwright.sync_api import expect

from tests.e2e.browser import follow, press
from tests.e2e.console.conftest import KEYS
from tests.e2e.console.jobs import *  # noqa: F403
from tests.e2e.console.stored_work import *  # noqa: F403
from tests.e2e.service import postgres_server, s3_server

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def servers():
    with postgres_server() as database, s3_server() as bucket:
        yield {"DATABASE_URL": database, **bucket}


def test_a_form_locks_and_changes_its_row(page):
    page.goto(KEYS)
    follow(page, "First key")
    page.get_by_label("Requests at once").fill("500")
    press(page, "Save")
    follow(page, "History")
    expect(page.locator("tbody tr").first).to_contain_text("Requests at once from no limit to 500")
