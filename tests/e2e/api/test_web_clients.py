"""What browsers and generated clients rely on: the schema and its page, request ids, and CORS."""

import pytest

from inference_site.api.schema.views import document
from tests.batch_files import ended, jsonl, submit
from tests.e2e.asking import fitting
from tests.e2e.browser import browsing, watched_page
from tests.e2e.conftest import ALLOWED
from tests.e2e.service import KEY

TEXT = {"model": "tiny", "prompt": "Hello", "max_tokens": 2}
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


def test_every_route_answers_as_the_schema_says(service):
    batch, broken = (ended(service.sdk, submit(service.sdk, content)) for content in (jsonl([TEXT]), b"{"))
    request = fitting("RequestObject", service.http.post("/v1/completions", json=TEXT | {"background": True}).json())
    known = {"name": "tiny", "request_id": request["id"], "file_id": batch.output_file_id, "batch_id": batch.id}
    short = {"model": "tiny", "max_tokens": 2}
    known["response_id"] = service.http.post("/v1/responses", json=short | {"input": "Hello"}).json()["id"]
    known["completion_id"] = service.sdk.chat.completions.create(
        **short, messages=[{"role": "user", "content": "Hi"}]
    ).id
    paths = service.client().get("/openapi.json").json()["paths"]
    assert paths == document()["paths"]
    fitting("BatchObject", service.http.get(f"/v1/batches/{broken.id}").json())
    for method in ("get", "post", "delete"):
        for path in (path for path in paths if method in paths[path]):
            response = service.http.request(method, path.format(**known, digest="0"))
            assert response.status_code == 200 or method == "post" or "digest" in path
            content = paths[path][method]["responses"]["200" if response.is_success else "4XX"]["content"]
            if described := content.get("application/json"):
                fitting(described["schema"]["$ref"].rpartition("/")[2], response.json())


def test_the_page_loads_nothing_from_elsewhere_and_can_try_a_call(service):
    with browsing(service) as context, watched_page(context, service) as page:
        page.goto("/docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.get_by_label("auth-bearer-value").fill(KEY)
        page.locator(".modal-ux .authorize").first.click()
        page.locator(".modal-ux .btn-done").first.click()
        page.get_by_text("List the models").click()
        page.get_by_role("button", name="Execute").click()
        assert '"tiny"' in page.locator(".live-responses-table").inner_text()


def test_every_response_has_an_id_and_a_completions_is_its_own(service):
    others = [
        service.http.get("/health"),
        service.http.get("/v1/models"),
        service.http.get("/nowhere"),
        service.client().get("/v1/models"),
        service.http.post("/v1/completions", json={}),
        service.http.post("/v1/completions", content=b" " * 9 * 2**20),
    ]
    assert len({response.headers["x-request-id"] for response in others}) == len(others)
    completion = service.sdk.completions.create(**TEXT)
    assert completion._request_id == completion.id


@pytest.mark.parametrize("origin", [ALLOWED, "https://app.example.org", "null"])
def test_only_an_allowed_origin_may_read_answers_streams_and_errors(service, origin):
    headers = {"Origin": origin}
    preflight = service.client().options("/v1/completions", headers=headers | ASKING)
    responses = [
        preflight,
        service.http.post("/v1/completions", json=TEXT, headers=headers),
        service.http.post("/v1/completions", json=TEXT | {"stream": True}, headers=headers),
        service.client().get("/v1/models", headers=headers),
    ]
    for response in responses:
        assert response.headers.get("access-control-allow-origin") == (origin if origin == ALLOWED else None)
        assert "Origin" in response.headers["vary"] and "access-control-allow-credentials" not in response.headers
    if origin == ALLOWED:
        assert preflight.status_code == 204
        assert preflight.headers["access-control-allow-headers"] == ASKING["Access-Control-Request-Headers"]
    assert "access-control-allow-origin" not in service.http.get("/admin/login/", headers=headers).headers
