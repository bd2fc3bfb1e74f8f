"""A checkpoint whose tower isn't run is served as a text model, and says so."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from engine import LLM, EngineConfig, InvalidRequest, UnsupportedModel
from engine.loader import startup
from engine.preflight import preflight
from tests.checkpoints import edit_json, make_tokenizer
from tests.engine.models.test_checkpoints import edit_tensors
from tests.engine.vision.asking import ask
from tests.media import picture
from tests.vision import make_gemma4

NO_VISION = "This checkpoint's vision tower isn't run, so it takes no pictures or clips."
NEITHER = "This checkpoint's vision and audio towers aren't run, so it takes no pictures or clips and no audio."


def refusal_of_a_picture(llm):
    with pytest.raises(InvalidRequest) as caught:
        ask(llm, picture(8, 8))
    return caught.value.message


def drop_the_tower(folder):
    edit_tensors(folder, dict.fromkeys(name for name in load_file(folder / "model.safetensors") if "vis" in name))


def edit_config(folder, key, **changes):
    edit_json(folder / "config.json", **{key: json.loads((folder / "config.json").read_text())[key] | changes})


def test_gemma_4_says_so_in_its_check_its_log_and_its_refusal(tmp_path, caplog):
    found = preflight(EngineConfig(model=str(make_gemma4(tmp_path, audio_config={}))))
    assert (found.route, found.media_limits, found.unused_towers) == ("own", {}, NEITHER)
    assert refusal_of_a_picture(LLM(tmp_path)).endswith(f"takes only text. {NEITHER}") and NEITHER in caplog.text
    edit_json(tmp_path / "config.json", audio_config=None)
    assert preflight(EngineConfig(model=str(tmp_path))).unused_towers == NO_VISION


@pytest.mark.parametrize(
    ("family", "notice"), [("phi4_multimodal", NEITHER), ("got_ocr2", NO_VISION), ("fuyu", NO_VISION), ("gpt2", "")]
)
def test_so_does_a_multimodal_checkpoint_on_the_transformers_backend(tmp_path, family, notice):
    from transformers import AutoConfig

    AutoConfig.for_model(family, num_hidden_layers=1).save_pretrained(tmp_path)
    found = preflight(EngineConfig(model=str(tmp_path), load_format="dummy"))
    assert (found.route, found.unused_towers) == ("general", notice)


FAULTS = {  # each with its family, and words of the reason
    "no tensors": ("qwen3_5", drop_the_tower, "lacks tensors"),
    "no placeholder": ("gemma3", lambda folder: make_tokenizer().save(str(folder / "tokenizer.json")), "soft_token"),
    "another tower": ("gemma3", lambda folder: edit_config(folder, "vision_config", hidden_act="relu"), "hidden_act"),
    "another decoder": ("gemma3", lambda f: edit_config(f, "text_config", hidden_activation="relu"), "Transformers"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_family_that_is_also_a_text_model_does_without_a_tower_that_cannot_run(folder_of, llm_of, tmp_path, fault):
    (family, spoil, reason), folder = FAULTS[fault], tmp_path / "copy"
    spoil(shutil.copytree(folder_of(family), folder))
    llm = LLM(folder, device="cpu")
    assert NO_VISION in (message := refusal_of_a_picture(llm)) and reason in message
    assert (ask(llm, "Why?").outputs == ask(llm_of(family), "Why?").outputs) == (fault != "another decoder")


def test_a_tower_may_turn_out_to_be_missing_only_once_the_weights_are_downloaded(folder_of, tmp_path, monkeypatch):
    drop_the_tower(folder := shutil.copytree(folder_of("gemma3"), tmp_path / "copy"))
    remote = (folder / "model.safetensors").rename(tmp_path / "remote")
    assert preflight(EngineConfig(model=str(folder))).media_limits
    monkeypatch.setattr(startup, "fetch_weights", lambda *given: remote.rename(folder / "model.safetensors"))
    assert LLM(folder, device="cpu").engine.info.unused_towers.startswith(NO_VISION)


def test_a_tower_that_runs_or_that_the_operator_turned_off_needs_no_notice(folder_of):
    for limits in (None, {"image": 0}):
        found = preflight(EngineConfig(model=str(folder_of("gemma3")), limit_mm_per_prompt=limits))
        assert (found.unused_towers, bool(found.media_limits)) == ("", limits is None)


def test_a_qwen3_5_whose_config_names_only_its_language_model_loads(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen3_5"), tmp_path / "copy")
    edit_json(folder / "config.json", architectures=["Qwen3_5ForCausalLM"], vision_config=None)
    found = preflight(EngineConfig(model=str(folder)))
    assert found.route == "own" and found.unused_towers.startswith(NO_VISION)


def test_a_family_that_is_only_a_vision_model_is_refused_without_its_tower(folder_of, tmp_path):
    drop_the_tower(shutil.copytree(folder_of("mistral3"), tmp_path / "copy"))
    with pytest.raises(UnsupportedModel, match="lacks tensors"):
        LLM(tmp_path / "copy", device="cpu")
