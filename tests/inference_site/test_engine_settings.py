"""An engine setting is declared once, and the service's flag, API field, form field and storage follow from that."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from engine.types import EngineConfig
from inference_site.registry.model_settings import ENGINE_SETTINGS
from tests.e2e.service import PATIENCE, ROOT, environment, manage
from tests.vision import FIXTURES

NEW_SETTING = '''\
    warmup_steps: int | None = setting(None, SPEED, label="warm-up steps", most=9)
    """Steps to run before the first request, at 100% of the batch."""
'''
USE_IT = """
import json
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
from inference_site.accounts.models import ApiKey
from inference_site.registry.models import ServedModel

call_command("makemigrations", "registry", check=True, dry_run=True, verbosity=0)
client = Client(headers={"Authorization": "Bearer " + ApiKey(name="deploy", operator=True).issue()})
client.force_login(User.objects.get())
api, page = "/api/models/1", "/admin/registry/servedmodel/1/change/"
seen = {"by the flag": client.get(api).json()["warmup_steps"]}
seen["refused"] = client.patch(api, {"warmup_steps": 10}, "application/json").json()["error"]
client.patch(api, {"warmup_steps": 4}, "application/json")
seen["by the API"] = ServedModel.objects.get().engine_config().warmup_steps
seen["form"] = client.get(page).text
form = {name: value for name, value in ServedModel.objects.get().settings.items() if value is not None}
client.post(page, form | {"warmup_steps": 5})
seen["by the form"] = ServedModel.objects.get().engine_config().warmup_steps
print(json.dumps(seen))
"""
SHOW_MODEL = """
import json
from inference_site.registry.models import ServedModel

model = ServedModel.objects.get(pk={pk})
print(json.dumps([model.settings, model.untested_changes, model.engine_config().revision]))
"""
# Each of the release's columns, at a value other than its default.
COLUMNS = {
    "revision": "v2",
    "dtype": "half",
    "quantization": "int8",
    "device": "cpu",
    "kernels": "reference",
    "load_format": "dummy",
    "max_model_len": 64,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 2**40,
    "kv_cache_dtype": "float16",
    "gpu_memory_utilization": 0.5,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "speculative_config": {"method": "ngram"},
    "limit_mm_per_prompt": {"image": 1},
    "chat_template": " {{ 'é' }}\n",
}


def test_one_declaration_gives_a_flag_an_api_field_and_a_form_field_with_no_migration(tmp_path):
    engine = shutil.copytree(ROOT / "engine", tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__"))
    config, neighbour = engine / "types" / "config.py", "    enable_prefix_caching: bool"
    config.write_text(config.read_text().replace(neighbour, NEW_SETTING + neighbour))

    def run(*arguments):
        """Runs a command on the copy of the engine, which the working folder puts first on the path."""
        command = [sys.executable, "-m", "inference_site", *arguments, "--data-dir", tmp_path / "data"]
        env = environment(PYTHONPATH=str(ROOT), COLUMNS="200")
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout

    help_text = "Steps to run before the first request, at 100% of the batch."
    assert f"--warmup-steps N {help_text}" in " ".join(run("serve", "--help").split())
    run("setup", "--model", "owner/a", "--warmup-steps", "3")
    seen = json.loads(run("shell", "--no-imports", "-c", USE_IT))
    assert [seen[f"by the {way}"] for way in ("flag", "API", "form")] == [3, 4, 5]
    assert seen["refused"]["param"] == "warmup_steps" and "from 1 to 9" in seen["refused"]["message"]
    speed_section = seen["form"].partition("Speed")[2].partition("Default sampling")[0]
    assert all(words in speed_section for words in ("Warm-up steps", 'name="warmup_steps" value="4"', help_text))


def test_the_settings_that_change_answers_are_given_in_their_usual_spelling():
    assert EngineConfig(model="m", dtype="half", max_model_len=64).answer_settings() == {
        "dtype": "float16",
        "quantization": None,
        "kv_cache_dtype": "auto",
        "kernels": "auto",
        "chat_template": None,
    }


@pytest.mark.filterwarnings("ignore:No directory at")
def test_the_form_offers_every_stored_setting_once(admin_client):
    form = admin_client.get("/admin/registry/servedmodel/add/").context["adminform"]
    offered = [name for _, section in form.fieldsets for name in section["fields"]]
    titles = [title for title, _ in form.fieldsets]
    assert titles[:3] == [None, "Memory", "Speed"] and titles[-4:] == [
        "Placement",
        "Default sampling",
        "Prices",
        "Prompts and troubleshooting",
    ]
    assert tuple(name for name in offered if name in ENGINE_SETTINGS) == ENGINE_SETTINGS


def test_an_upgraded_model_keeps_its_settings_and_stays_on_the_commit_and_the_settings_that_last_worked(tmp_path):
    with tarfile.open(FIXTURES / "release-0.1" / "data.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "data" / "db.sqlite3", isolation_level=None)) as database:
        loaded = "SELECT model_id, config, info FROM registry_replica WHERE info IS NOT NULL ORDER BY id DESC"
        pk, config, info = database.execute(loaded).fetchone()
        values = [json.dumps(value) if isinstance(value, dict) else value for value in COLUMNS.values()]
        columns = ", ".join(f"{name} = ?" for name in COLUMNS)
        database.execute(f"UPDATE registry_servedmodel SET top_k = 5, {columns} WHERE id = {pk}", values)
        worked = [json.loads(config) | COLUMNS, json.loads(info) | {"revision": "c" * 40}, {"top_k": 5}]
        update = f"UPDATE registry_replica SET config = ?, info = ?, sampling_defaults = ? WHERE model_id = {pk}"
        database.execute(update, list(map(json.dumps, worked)))
        database.execute(f"CREATE TEMP TABLE later AS SELECT * FROM registry_replica WHERE model_id = {pk} LIMIT 1")
        database.execute("UPDATE later SET id = 1000, state = 'failed', info = NULL, config = ?", [config])
        database.execute("INSERT INTO registry_replica SELECT * FROM later")

    assert manage("migrate", "--data-dir", tmp_path / "data").returncode == 0
    shown = manage("shell", "--no-imports", "-c", SHOW_MODEL.format(pk=pk), "--data-dir", tmp_path / "data")
    settings, untested, revision = json.loads(shown.stdout)
    assert {name: settings[name] for name in COLUMNS} == COLUMNS and settings["top_k"] == 5
    assert (revision, untested) == ("c" * 40, [])
