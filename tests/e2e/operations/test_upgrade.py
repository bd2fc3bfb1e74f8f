"""A data folder that release 0.1 left when it was killed, served by this version. See tests/fixtures/README.md."""

import json
import tarfile

import pytest

from tests.batch_files import ENDED, ended, results
from tests.e2e.operations.test_serve import log_in
from tests.e2e.service import CREDENTIALS, PASSWORD, Service, wait_for
from tests.vision import FIXTURES

RELEASE = FIXTURES / "release-0.1"
THEN = json.loads((RELEASE / "answers.json").read_text())
REQUESTS = {name: THEN["json"][f"/v1/requests/{pk}"] for name, pk in THEN["requests"].items()}


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    with tarfile.open(RELEASE / "data.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    flags = ["--model", FIXTURES / "minicpm-v-4", "--served-model-name", "eyes", "--max-model-len", "2048"]
    with Service(folder / "data", *flags, INFERENCE_RETENTION_DAYS="36500", **CREDENTIALS) as service:
        yield service


def as_then(now, then):
    """Returns `now` without the fields that the release didn't have."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: as_then(value, then[name]) for name, value in now.items() if name in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return now


def test_what_had_ended_is_served_as_the_release_served_it(service):
    over = {path: then for path, then in THEN["json"].items() if isinstance(then, dict) and then.get("status") in ENDED}
    assert {then["status"] for then in over.values()} == {"completed", "failed", "cancelled"}
    for path, then in over.items():
        assert as_then(service.http.get(path).json(), then) == then, path
    for then in THEN["json"]["/v1/files"]["data"]:
        assert as_then(service.http.get(f"/v1/files/{then['id']}").json(), then) == then
    assert {path: service.http.get(path).content.hex() for path in THEN["bytes"]} == THEN["bytes"]
    then = REQUESTS["idempotent"]
    repeated = service.http.post("/v1/completions", json=then["request"], headers={"Idempotency-Key": "once"})
    assert as_then(repeated.json(), then["response"]) == then["response"]


def test_keys_keep_their_secrets_and_limits(service):
    def lasting(keys):
        return [{name: value for name, value in key.items() if name != "tokens_this_month"} for key in keys]

    then = lasting(THEN["json"]["/api/keys"]["data"])
    assert as_then(service.http.get("/api/keys").json()["data"][: len(then)], then) == then
    body = REQUESTS["chat"]["request"]
    asked = {name: service.client(key).post("/v1/chat/completions", json=body) for name, key in THEN["keys"].items()}
    assert {name: response.status_code for name, response in asked.items()} == {"limited": 403, "revoked": 401}


def test_usage_is_kept(service):
    now = dict(line.rsplit(" ", 1) for line in service.http.get("/metrics").text.splitlines())
    for name, count in (line.rsplit(" ", 1) for line in THEN["counters"]):
        assert float(now[name]) >= float(count) if "eyes" in name else now[name] == count, name
    days = service.sql("SELECT key_id, day, model_name, requests, completion_tokens FROM usage_dailyusage")
    assert set(map(tuple, THEN["usage"])) <= set(days)


def test_unfinished_requests_and_batches_complete(service):
    unfinished = [then for then in REQUESTS.values() if then["status"] not in ENDED]
    assert {then["status"] for then in unfinished} == {"queued", "running"}
    for then in unfinished:
        now = service.wait_until_finished(then["id"])
        assert (now["status"], now["request"]) == ("completed", then["request"])
        assert now["usage"]["completion_tokens"] >= then["request"]["max_tokens"]
    for name, status, rows in (("running", "in_progress", 4), ("validating", "validating", 2)):
        then = THEN["json"][f"/v1/batches/{THEN['batches'][name]}"]
        batch = ended(service.sdk, service.sdk.batches.retrieve(then["id"]))
        output = results(service.sdk, batch.output_file_id)
        assert (then["status"], batch.status) == (status, "completed")
        assert [result["custom_id"] for result in output] == [f"row-{n}" for n in range(rows)]


def test_the_console_shows_every_request_and_batch(service):
    cookie = f"inference_session={log_in(service.client(), PASSWORD).cookies['inference_session']}"
    pages = [f"jobs/request/{pk}/change/" for pk in THEN["requests"].values()]
    pages += [f"batches/batch/{pk}/change/" for pk in THEN["batches"].values()]
    shown = {page: service.client().get(f"/admin/{page}", headers={"Cookie": cookie}) for page in ["", *pages]}
    assert {page: response.status_code for page, response in shown.items()} == dict.fromkeys(shown, 200)
    conversation, _, rendered = shown[pages[0]].text.partition("Rendered prompt")
    assert "Hello, Zoë 😀" in conversation and "Hello, Zoë 😀" in rendered


@pytest.mark.parametrize("name", ["chat", "token ids, echoed", "picture"])
def test_an_old_request_can_be_replayed(service, name):
    then, login = REQUESTS[name], log_in(service.client(), PASSWORD).cookies
    cookie = "; ".join(f"{field}={login[field]}" for field in ("inference_session", "inference_csrf"))
    form = {"model": "eyes", "csrfmiddlewaretoken": login["inference_csrf"]}
    beside = service.client().post(f"/admin/jobs/request/{then['id']}/replay/", data=form, headers={"Cookie": cookie})
    again = beside.headers["location"].split("/")[-2]
    wait_for(lambda: service.sql(f"SELECT id FROM jobs_request WHERE id = '{again}' AND finished_at IS NOT NULL"))
    line = service.client().get("/admin/jobs/request/export/", params={"q": again}, headers={"Cookie": cookie}).json()
    assert (line["status"], line["seeds"]) == ("completed", then["seeds"])
    assert as_then(said(line["response"]), said(then["response"])) == said(then["response"])


def said(response):
    return [choice.get("message", choice.get("text")) for choice in response["choices"]]
