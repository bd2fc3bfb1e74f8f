"""`backup` and `restore` on a real `serve`, and the commands that need an installation to be there."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.batch_files import ended, jsonl, results, submit
from tests.e2e.operations.test_serve import one_line
from tests.e2e.service import manage, wait_for

TEXT = {"model": "tiny", "prompt": "Hello", "max_tokens": 4, "ignore_eos": True}


def test_a_backup_taken_under_load_is_whole_when_it_is_restored_after_a_kill(service, tmp_path):
    answers, uploads, passing, stop = [], {}, [], threading.Event()
    sdk = service.sdk.with_options(api_key=service.manage("key", "create", "an uploader").strip())

    def ask():
        while not stop.is_set():
            answers.append(service.http.post("/v1/completions", json=TEXT).raise_for_status().json())

    def upload_and_delete():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            content = b"%d " % number * 1000
            uploads[file_id := sdk.files.create(file=("a", content), purpose="user_data").id] = content
            passing.append(file_id)
            if len(passing) > 3:
                sdk.files.delete(passing.pop(0))
            stop.wait(0.1)

    batch = ended(sdk, submit(sdk, jsonl([TEXT] * 3)))
    output = results(sdk, batch.output_file_id)
    with ThreadPoolExecutor(3) as pool:
        load = [pool.submit(work) for work in (ask, ask, upload_and_delete)]
        try:
            wait_for(lambda: answers and len(uploads) > 3)
            before = list(answers)
            assert service.manage("backup", tmp_path / "backup").startswith("Backed up the database and ")
            assert "Stop the service" in one_line(
                manage("restore", tmp_path / "backup", "--data-dir", service.data_dir)
            )
        finally:
            stop.set()
    for work in load:
        work.result()
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    later = service.http.post("/v1/completions", json=TEXT).json()
    service.process.kill()
    wait_for(lambda: not service.status(), "its processes to end")

    assert "replaced-" in service.manage("restore", tmp_path / "backup")
    assert service.sql("PRAGMA integrity_check") == [("ok",)]
    service.start_again()
    service.wait_until_ready()
    assert [service.stored(answer["id"])["response"] for answer in before] == before
    assert service.http.get(f"/v1/requests/{later['id']}").status_code == 404
    assert results(sdk, batch.output_file_id) == output
    listed = {file.id for file in sdk.files.list(purpose="user_data")}
    assert listed and all(sdk.files.content(file_id).content == uploads[file_id] for file_id in listed)
    wait_for(lambda: not service.sql("SELECT id FROM jobs_request WHERE finished_at IS NULL"), "unfinished work")
    assert service.sql("PRAGMA auto_vacuum") == [(2,)]  # so it still gives space back


@pytest.mark.parametrize("command", [["key", "create", "an app"], ["backup", "copy"], ["web"], ["changepassword"]])
def test_a_command_that_needs_an_installation_says_that_none_is_there_and_makes_none(tmp_path, command):
    assert f"no installation in {tmp_path.resolve() / 'data'}" in one_line(manage(*command, cwd=tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_serve_that_never_got_to_start_has_left_no_installation(tmp_path):
    one_line(manage("serve", "--port", "0", "--data-dir", tmp_path, PATH="/nonexistent"))
    assert "no installation" in one_line(manage("key", "create", "an app", "--data-dir", tmp_path))
