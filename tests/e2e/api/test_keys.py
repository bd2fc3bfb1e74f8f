"""Keys that end while their work runs."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.batch_files import COMPLETIONS, jsonl
from tests.e2e.browser import logged_in, press, watched_page
from tests.e2e.conftest import ENDLESS
from tests.e2e.service import events, wait_for


@pytest.fixture(scope="module")
def operator(shared_service):
    return shared_service.client(shared_service.manage("key", "create", "an operator", "--operator").strip())


def test_revoking_a_key_says_what_it_cancels_and_stops_its_stream_its_request_and_its_batch(service, operator):
    key = operator.post("/api/keys", json={"name": "leaked"}).json()
    app = service.client(key["key"])
    with logged_in(service) as context, watched_page(context, service) as page:
        page.goto(f"/admin/accounts/apikey/{key['id']}/change/")
        file = app.post("/v1/files", data={"purpose": "batch"}, files={"file": jsonl([ENDLESS] * 2)}).json()
        app.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": COMPLETIONS, "completion_window": "24h"})
        app.post("/v1/completions", json=ENDLESS | {"background": True})
        with app.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            next(stream := events(response))
            expect(page.locator("#key")).to_contain_text(much := "1 batch with 2 rows left, and 2 requests")
            dialogs = []
            page.on("dialog", lambda dialog: dialogs.append(dialog.message))
            press(page, "Revoke")
            assert dialogs[0].endswith(f"This cancels {much}.")
            assert list(stream)[-1]["error"]["code"] == "request_cancelled"
    tables = ("jobs_request", "batches_batch")
    states = " UNION ".join(f"SELECT status FROM {table} WHERE key_id = {key['id']}" for table in tables)
    wait_for(lambda: service.sql(states) == [("cancelled",)], "its work to be cancelled")


def test_a_stream_ends_when_its_key_expires(service, operator):
    key = operator.post("/api/keys", json={"name": "short-lived"}).json()
    with service.client(key["key"]).stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
        next(stream := events(response))
        soon = datetime.now(UTC) + timedelta(seconds=1)
        operator.patch(f"/api/keys/{key['id']}", json={"expires_at": soon.isoformat()})
        assert list(stream)[-1]["error"]["code"] == "request_cancelled"


def test_a_key_for_metrics_is_served_there_alone(service, operator):
    scraper = service.client(operator.post("/api/keys", json={"name": "scraper", "metrics_only": True}).json()["key"])
    assert "inference_requests_total" in scraper.get("/metrics").text
    assert scraper.post("/v1/completions", json=ENDLESS).json()["error"]["code"] == "metrics_only"
