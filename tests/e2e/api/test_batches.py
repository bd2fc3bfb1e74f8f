"""Files and batches, as the SDK and the `batch` command use them. `test_cluster.py` runs these too."""

import json
import signal
import subprocess
import sys

import openai
import pytest

from tests.batch_files import CHAT, choices, ended, jsonl, line, results, submit
from tests.e2e.conftest import CONTEXT, ENDLESS
from tests.e2e.service import PATIENCE, ROOT, environment, manage, wait_for

ROW = {"model": "tiny", "prompt": "Hello", "max_tokens": 4, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def stranger(shared_service):
    return shared_service.sdk.with_options(api_key=shared_service.manage("key", "create", "a stranger").strip())


def running_rows(service, batch):
    return len(service.sql(f"SELECT id FROM jobs_request WHERE batch_id = '{batch.id}' AND started_at IS NOT NULL"))


def test_files_are_uploaded_listed_fetched_and_deleted(service, stranger):
    content, life = bytes(range(256)) * 40_000, {"anchor": "created_at", "seconds": 3600}
    large = stranger.files.create(file=("../<b>é.bin", content), purpose="user_data", expires_after=life)
    small = [stranger.files.create(file=("a.jsonl", b""), purpose="batch") for _ in range(2)]
    openai.types.FileObject.model_validate(large.to_dict())
    assert (large.filename, large.bytes, large.expires_at - large.created_at) == ("<b>é.bin", len(content), 3600)
    assert stranger.files.wait_for_processing(large.id) == large
    download = stranger.files.content(large.id)
    assert (download.content, download.response.headers["content-disposition"]) == (content, "attachment")
    assert list(stranger.files.list(limit=2, order="asc")) == [large, *small]
    assert list(stranger.files.list(purpose="batch")) == small[::-1]
    for call in (service.sdk.files.retrieve, service.sdk.files.content, service.sdk.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(large.id)
    assert [stranger.files.delete(file.id).deleted for file in stranger.files.list(limit=1)] == [True] * 3
    with pytest.raises(openai.NotFoundError):
        stranger.files.content(large.id)


def test_a_bad_upload_or_batch_names_its_field(service, stranger):
    file, mine = {"file": ("a", b"x")}, service.sdk.files.create(file=("a", b"x"), purpose="batch").id
    others = stranger.files.create(file=("a", b"x"), purpose="batch").id
    body = {"input_file_id": mine, "endpoint": CHAT, "completion_window": "24h"}
    changes = [
        {"input_file_id": others},
        {"input_file_id": "a\0"},
        {"endpoint": "/v1/moderations"},
        {"completion_window": "31d"},
        {"metadata": {"a": 1}},
    ]
    responses = [
        service.http.post("/v1/files", json={}),
        service.http.post("/v1/files", files={"other": ("a", b"x")}, data={"purpose": "batch"}),
        service.http.post("/v1/files", files=file, data={"purpose": "fine-tune"}),
        *(service.http.post("/v1/batches", json=body | change) for change in changes),
    ]
    expected = ["file", "file", "purpose", *(name for change in changes for name in change)]
    assert [(r.status_code, r.json()["error"]["param"]) for r in responses] == [(400, name) for name in expected]


def test_a_bad_row_costs_only_itself_and_the_rest_are_answered_as_single_requests_are(service, stranger):
    def chat(text, **fields):
        return {"model": "tiny", "messages": [{"role": "user", "content": text}], "max_tokens": 5, "seed": 3} | fields

    bodies = [chat(f"Say {i}\0\u2028.", n=1 + i % 2, logprobs=i == 0) for i in range(1000)]
    bad = {3: chat("x" * CONTEXT), 50: chat("a", stream=True), 51: chat("a", model="absent"), 999: chat("a", top_p=7)}
    content = jsonl([bad.get(i, body) for i, body in enumerate(bodies)], CHAT)
    started = submit(service.sdk, content, CHAT, metadata={"job": "nightly"})
    service.sdk.files.delete(started.input_file_id)
    batch = ended(service.sdk, started)

    openai.types.Batch.model_validate(batch.to_dict())
    assert (started.status, batch.status, batch.model) == ("validating", "completed", "tiny")
    assert (batch.request_counts.to_dict(), batch.metadata) == (
        {"total": 1000, "completed": 996, "failed": 4},
        {"job": "nightly"},
    )
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at < batch.expires_at
    output, errors = results(service.sdk, batch.output_file_id), results(service.sdk, batch.error_file_id)
    assert [result["custom_id"] for result in output] == [f"row-{i}" for i in range(1000) if i not in bad]
    refusals = [(r["custom_id"], r["response"]["status_code"], r["response"]["body"]["error"]["param"]) for r in errors]
    assert refusals == [
        ("row-3", 400, "messages"),
        ("row-50", 400, "stream"),
        ("row-51", 404, "model"),
        ("row-999", 400, "top_p"),
    ]
    for body, result in zip(bodies[:3], output, strict=False):
        assert choices(result) == service.http.post(CHAT, json=body).json()["choices"]
    for ours, theirs in [("input_tokens", "prompt_tokens"), ("output_tokens", "completion_tokens")]:
        assert getattr(batch.usage, ours) == sum(result["response"]["body"]["usage"][theirs] for result in output)
    stored = service.stored(output[0]["response"]["request_id"])
    assert (stored["batch_id"], stored["custom_id"], stored["request"]) == (batch.id, "row-0", bodies[0])
    assert service.sdk.batches.list(limit=1).data == [batch]
    assert stranger.batches.list().data == []
    with pytest.raises(openai.NotFoundError):
        stranger.batches.cancel(batch.id)
    with pytest.raises(openai.ConflictError):
        service.sdk.batches.cancel(batch.id)


def test_azures_rows_and_endpoint_have_no_v1(service):
    batch = ended(service.sdk, submit(service.sdk, jsonl([ROW], "/completions"), "/completions"))
    assert (batch.endpoint, batch.request_counts.completed) == ("/v1/completions", 1)


def test_a_bad_line_fails_the_file_before_anything_runs(service):
    content = "\r\n".join([line("a", ROW), "", line("a", ROW), "{"]).encode("utf-8-sig")
    batch = ended(service.sdk, submit(service.sdk, content))
    assert (batch.status, batch.request_counts.total, batch.output_file_id) == ("failed", 0, None)
    assert [(e.line, e.code) for e in batch.errors.data] == [(3, "duplicate_custom_id"), (4, "invalid_json_line")]


def test_live_requests_pass_a_full_engine_and_cancelling_keeps_the_finished_rows(service):
    batch = submit(service.sdk, jsonl([ROW] * 2 + [ENDLESS] * 200))
    wait_for(lambda: service.sdk.batches.retrieve(batch.id).request_counts.completed == 2, "live counts")
    wait_for(lambda: running_rows(service, batch) > 66, "a full engine")
    assert service.http.post("/v1/completions", json=ROW).json()["usage"]["completion_tokens"] == 4
    assert running_rows(service, batch) <= 2 + 2 * 80
    ((row_id,),) = service.sql(f"SELECT id FROM jobs_request WHERE batch_id = '{batch.id}' AND line = 1")
    assert service.http.delete(f"/v1/requests/{row_id}").json()["error"]["code"] == "batch_unfinished"

    assert service.sdk.batches.cancel(batch.id).status == "cancelling"
    batch = ended(service.sdk, batch)
    assert (batch.status, len(results(service.sdk, batch.output_file_id))) == ("cancelled", 2)
    errors = [(r["custom_id"], r["response"], r["error"]["code"]) for r in results(service.sdk, batch.error_file_id)]
    assert errors == [(f"row-{i}", None, "batch_cancelled") for i in range(2, 202)]


def test_the_command_picks_its_batch_up_again_and_saves_every_result_in_order(service, tmp_path):
    source, target = tmp_path / 'my "rows" é.jsonl', tmp_path / "out.jsonl"
    source.write_bytes(jsonl([ROW, ROW | {"n": 0}, ROW | {"user": str(tmp_path)}]))
    arguments = ["batch", source, "-o", target, "--url", service.url, "--key", service.key]
    command = [sys.executable, ROOT / "manage.py", *arguments]
    with subprocess.Popen(command, env=environment(no_proxy="*"), stderr=subprocess.PIPE, text=True) as first:
        batch_id = first.stderr.readline().split()[1].rstrip(".")
        first.send_signal(signal.SIGKILL)
        first.wait(PATIENCE)
    again = manage(*arguments, cwd=tmp_path, no_proxy="*")
    assert f"Picking up {batch_id}" in again.stderr and "3/3" in again.stderr
    assert (again.returncode, again.stdout) == (0, f"2 answered and 1 failed, of 3, in {target}.\n")
    saved = [json.loads(text) for text in target.read_text().splitlines()]
    assert [(r["custom_id"], r["response"]["status_code"]) for r in saved] == [
        ("row-0", 200),
        ("row-1", 400),
        ("row-2", 200),
    ]
    assert sorted(tmp_path.iterdir()) == [source, target]
    assert service.sdk.files.retrieve(service.sdk.batches.retrieve(batch_id).input_file_id).filename == source.name
