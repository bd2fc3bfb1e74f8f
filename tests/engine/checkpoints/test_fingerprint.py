import os
import shutil
from dataclasses import replace

import pytest

from engine import EngineConfig
from engine.checkpoints import fingerprint
from tests.checkpoints import edit_json


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "folder")


@pytest.fixture
def take(llm, folder, tmp_path, monkeypatch):
    """Every file counts as large, and as written long ago."""
    monkeypatch.setattr(fingerprint, "REMEMBERED_BYTES", 0)
    monkeypatch.setattr(fingerprint, "SETTLED_SECONDS", -1)

    def take(folder=folder, device="cpu", **settings):
        info = replace(llm.engine.info, folder=str(folder), device=device)
        return fingerprint.fingerprint(EngineConfig(model=str(folder), **settings), info, tmp_path / "digests")

    return take


def test_a_copy_and_a_touch_keep_the_fingerprint(take, folder, tiny):
    before = take()
    (folder / "model.safetensors").touch()
    (folder / "README.md").write_text("A model.")
    assert take() == before == take(tiny)


def test_one_bit_of_the_weights_changes_it_though_size_and_time_are_kept(take, folder):
    weights, before, stamps = folder / "model.safetensors", take(), fingerprint.stamps(str(folder))
    status, content = weights.stat(), bytearray(weights.read_bytes())
    content[len(content) // 3] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert take() != before and fingerprint.stamps(str(folder)) != stamps


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_changed_small_file_changes_it(take, folder, name):
    before = take()
    edit_json(folder / name, changed=True)
    assert take() != before


@pytest.mark.parametrize("name", ["chat_template.jinja", "preprocessor_config.json"])
def test_an_added_small_file_changes_it(take, folder, name):
    before = take()
    (folder / name).write_text("{}")
    assert take() != before


def test_only_the_settings_that_change_answers_are_in_it(take):
    changing = [
        {"dtype": "float16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "float16"},
        {"kernels": "reference"},
        {"load_format": "dummy"},
        {"chat_template": "{{ messages }}"},
        {"device": "cuda:0"},
        {"hf_overrides": {"rope_theta": 5.0}},
        {"default_chat_template_kwargs": {"enable_thinking": False}},
        {"mm_processor_kwargs": {"fps": 1}},
        {"generation_config": "vllm"},
    ]
    assert len({take(), *(take(**settings) for settings in changing)}) == 1 + len(changing)
    assert take() == take(max_num_seqs=3, max_model_len=64, kv_cache_memory_bytes=2**20, load_format="safetensors")
    assert take() == take(seed=1, download_dir="/models", generation_config="auto", hf_overrides={})
    assert take(dtype="half", device="cuda:1") == take(dtype="float16", device="cuda:0")


def test_a_restart_reads_no_large_file_again(take, monkeypatch):
    before = take()
    monkeypatch.delattr("hashlib.file_digest")
    assert take() == before


def test_stored_fingerprints_stand_unless_the_rounding_has_changed(take, tmp_path):
    (folder := tmp_path / "fixed").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_text("{}")
    assert take(folder) == take(folder, quantization="awq") == "4648ba5c75cf94a99bee2aedb99e2d3a"
    assert take(folder, quantization="int8") != "e7b3242b548fe903f82758737f72c020"  # as its first revision had
