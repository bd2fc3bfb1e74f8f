"""The migration of the requests that release 0.1 stored. `tests/e2e/operations/test_upgrade.py` serves them."""

import json
import sqlite3
import tarfile
from contextlib import closing
from importlib import import_module

import msgspec
import pytest
from django.core.management import call_command
from django.db import connection, migrations
from django.db.migrations.loader import MigrationLoader

from inference_site.jobs.models import Request
from inference_site.jobs.values import Input
from inference_site.protocols.table import PROTOCOLS
from tests.inference_site.api.test_parsing import CHAT, FIELDS, TEXT, json_schema
from tests.vision import FIXTURES

pytestmark = pytest.mark.django_db(transaction=True)
conversion = import_module("inference_site.jobs.migrations.0003_convert_rows")

SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {}}}
SETTINGS = [
    dict.fromkeys(FIELDS),
    {"n": 2.0, "seed": 2**63 - 1, "temperature": 1, "top_p": 0.5, "top_k": 3.0, "min_p": 0.1, "logit_bias": {"5": 1}},
    {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 2, "skip_special_tokens": False},
    {"max_tokens": 9, "min_tokens": 2, "stop": "a", "stop_token_ids": [1], "include_stop_str_in_output": True},
    {"max_tokens": 9, "max_completion_tokens": 0, "ignore_eos": True, "cache_salt": "salt", "logprobs": False},
    {"echo": True, "prompt_logprobs": 0},
    {"logit_bias": {"007": 1, "00": -1}},
    {"logit_bias": {}},
    {"response_format": {"type": "text"}, "structured_outputs": {"disable_any_whitespace": True}, "guided_choice": []},
    {"response_format": {"type": "json_object"}, "guided_whitespace_pattern": " "},
    {"structured_outputs": {"json": json.dumps(SCHEMA), "json_object": False, "disable_any_whitespace": True}},
    {"structured_outputs": {"choice": ["a", "b"], "regex": None}},
    {"guided_regex": "a"},
    {"guided_grammar": 'root ::= "a"'},
    {"guided_json": {}},
    json_schema({"schema": SCHEMA}),
    json_schema({"name": "anything"}),
]
TOOLS = {"tools": [{"function": {"name": "f"}}], "tool_choice": "required", "parallel_tool_calls": False}
TEMPLATE = {"continue_final_message": True, "add_generation_prompt": False, "chat_template_kwargs": {"a": 2**70}}
CHATS = [{"logprobs": True}, {"logprobs": True, "top_logprobs": 2, "echo": True}, TOOLS, TEMPLATE]
CHATS += [{"mm_processor_kwargs": {"max_slice_nums": 1}}]
TEXTS = [{"prompt": prompt, "add_special_tokens": False} for prompt in ("", "é\0", [1, 2], ["a", [3]], [[1], [2]])]
TEXTS += [{"logprobs": 0}, {"logprobs": 3, "echo": True, "prompt_logprobs": 1}, TOOLS | {"tool_choice": "auto"}]


@pytest.fixture(scope="module")
def released_rows(tmp_path_factory):
    """The kind, body and inputs of each request in the release's data folder."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(FIXTURES / "release-0.1" / "data.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with closing(sqlite3.connect(folder / "data" / "db.sqlite3")) as database:
        return database.execute("SELECT kind, body, inputs FROM jobs_request").fetchall()


@pytest.fixture
def store_as_released(app_key, monkeypatch):
    """Takes the table back to the release's columns, and gives a function that stores rows in it."""
    monkeypatch.setattr(conversion.Migration.operations[0], "reverse_code", migrations.RunPython.noop)
    call_command("migrate", "jobs", "0001", verbosity=0)
    released = MigrationLoader(None).project_state(("jobs", "0001_initial")).apps.get_model("jobs", "Request")

    def store(rows):
        for number, (kind, body, inputs) in enumerate(rows):
            texts = {name: text and msgspec.Raw(text) for name, text in {"body": body, "inputs": inputs}.items()}
            released.objects.create(id=f"{number:03}", kind=kind, key_id=app_key.pk, suspect=number == 1, **texts)

    yield store
    migrated()


def migrated():
    call_command("migrate", verbosity=0)
    return list(Request.objects.order_by("id").defer("body"))


def parsed_today(kind, body):
    spec = body and PROTOCOLS[kind].parse(json.loads(body)).spec
    if spec:
        spec.field_names.pop("logprobs", None)  # for an error that no request of the release can get
    return spec


def test_the_releases_rows_keep_their_prompts_and_settings_in_force(store_as_released, released_rows):
    store_as_released(released_rows)
    stored = {(bool(body), bool(inputs)) for _, body, inputs in released_rows}
    assert stored == {(True, True), (True, False), (False, False)}
    for row, (kind, body, inputs) in zip(migrated(), released_rows, strict=True):
        assert row.spec == parsed_today(kind, body)
        then = inputs and msgspec.json.decode(inputs, type=list[Input])
        assert (row.inputs and row.inputs.restore(row.spec.params)) == then
        assert row.quarantined == (row.id == "001")


def test_every_field_that_the_release_took_means_what_it_means_in_a_new_request(store_as_released):
    rows = [("chat", json.dumps(fields | CHAT), None) for fields in SETTINGS + CHATS]
    rows += [("completion", json.dumps(fields | TEXT), None) for fields in SETTINGS]
    rows += [("completion", json.dumps(TEXT | fields), None) for fields in TEXTS]
    store_as_released(rows)
    assert [row.spec for row in migrated()] == [parsed_today(kind, body) for kind, body, _ in rows]


def test_a_pictures_bidirectional_ranges_are_carried_over(store_as_released, released_rows):
    kind, body, inputs = next(row for row in released_rows if '"mutual":[]' in (row[2] or ""))
    store_as_released([(kind, body, inputs.replace('"mutual":[]', '"mutual":[[3,9]]'))])
    assert migrated()[0].inputs.prompts[0].media[0].bidirectional == ((3, 9),)


def test_a_damaged_row_stops_no_other(store_as_released):
    store_as_released([("chat", "{", "[1]"), ("completion", "{}", "[]"), ("chat", json.dumps(CHAT), None)])
    assert [(bool(row.spec), row.inputs) for row in migrated()] == [(False, None), (False, None), (True, None)]


def test_an_interrupted_migration_carries_on_after_its_last_transaction(store_as_released, released_rows, monkeypatch):
    store_as_released([next(row for row in released_rows if row[2])] * 5)
    monkeypatch.setattr(conversion, "ROWS", 2)
    updated = []

    def stop_at_the_fourth(execute, sql, params, *rest):
        if sql.startswith("UPDATE jobs_request"):
            updated.append(params[-1])
            if len(updated) == 4:
                raise KeyboardInterrupt
        return execute(sql, params, *rest)

    with connection.execute_wrapper(stop_at_the_fourth):
        with pytest.raises(KeyboardInterrupt):
            migrated()
        assert all(row.spec and row.inputs for row in migrated())
    assert updated == ["000", "001", "002", "003", "002", "003", "004"]
