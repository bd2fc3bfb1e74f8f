"""Adapters as people save them, and those that are refused."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from engine import LLM, EngineConfig, InvalidRequest, LoadError, LoRARequest, UnsupportedModel
from engine.loader.memory.sizing import DeviceMemory
from engine.preflight import LoraBase, preflight, resolve_model
from engine.types.messages import EngineRequest, Prompt
from tests.adapters import edit_tensors, make_adapter
from tests.checkpoints import edit_json, make_checkpoint
from tests.engine.driving import answers, drain
from tests.engine.lora.test_against_peft import SCORED, generate
from tests.hub import REPOSITORY, hub_server

LAYER = "base_model.model.model.layers.0"
A, B = (f"{LAYER}.self_attn.q_proj.lora_{half}.weight" for half in "AB")


@pytest.fixture(scope="module")
def base(tiny):
    return LoraBase(EngineConfig(model=str(tiny)))


@pytest.fixture
def folder(loras, tmp_path):
    return shutil.copytree(loras[0].path, tmp_path / "adapter")


def pair(module):
    return {f"{module}.lora_A.weight": torch.ones(4, 64), f"{module}.lora_B.weight": torch.ones(64, 4)}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_parameters": ["experts.down_proj"]}, "experts"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_something_new": True}, "use_something_new"),
        ({"arrow_config": {"top_k": 2}}, "arrow_config"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"r": 8}, "the rank 8"),
        ({"r": 0}, "r must be"),
        ({"r": "4"}, "r must be"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern"),
        ({"alpha_pattern": {"(a{1000}){1000}": 4}}, "alpha_pattern"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(base, folder, changes, named):
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(UnsupportedModel, match=named):
        base.open("a", str(folder))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{LAYER}.self_attn.q_proj.base_layer.bias": torch.ones(64)}, "trained biases"),
        ({"base_model.model.lm_head.weight": torch.ones(3, 64)}, "embeddings or the head"),
        (pair("base_model.model.lm_head"), "the head or the embeddings"),
        (pair(f"{LAYER}.mlp.experts.0.up_proj"), "changes experts"),
        (pair("base_model.model.model.layers.2.self_attn.q_proj"), r"another base model: this model lacks .*layers\.2"),
        (pair("model.layers.0.self_attn.q_proj"), "other than LoRA's A and B"),
        ({A: torch.ones(4, 32)}, r"another base model.*\(64, 32\)"),
        ({A: torch.ones(4, 64, dtype=torch.int32)}, "stored as I32"),
        ({A: torch.ones(4, 64, 1)}, "only linear layers"),
        ({A: None}, "only one of lora_A and lora_B"),
        ({B: torch.full((64, 4), torch.nan)}, "infinite or NaN"),
        ({B: torch.full((64, 4), torch.inf, dtype=torch.bfloat16)}, "infinite or NaN"),
    ],
)
def test_a_tensor_that_we_cannot_honour_is_refused_by_name(base, folder, changes, named):
    edit_tensors(folder, lambda old: {name: one for name, one in (old | changes).items() if one is not None})
    with pytest.raises(LoadError, match=named):
        base.open("a", str(folder))


def test_missing_damaged_and_pickled_files_are_refused(base, tiny, folder):
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    for change, reason in (
        (lambda: weights.write_bytes(weights.read_bytes()[:-9]), "damaged or incomplete"),
        (lambda: config.write_text("[" * 100_000), "can't be read"),
        (lambda: weights.rename(folder / "adapter_model.bin"), "a pickle"),
        (config.unlink, "has no adapter_config.json"),
    ):
        change()
        with pytest.raises(LoadError, match=reason):
            base.open("a", str(folder))
    with pytest.raises(LoadError, match="a whole model, not an adapter"):
        base.open("a", str(tiny))


def test_an_adapter_is_the_same_however_it_was_saved(base, folder):
    digest, config = base.open("a", str(folder)).digest, folder / "adapter_config.json"
    config.write_text(
        json.dumps({"r": 4, "lora_alpha": 6.0, "bias": "all", "base_model_name_or_path": "\udc80"}),
        encoding="utf-8-sig",
    )

    def respelled(name):
        name = name.removeprefix("base_model.model.").replace(".weight", ".default.weight")
        return "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")

    edit_tensors(folder, lambda old: {respelled(name): one for name, one in old.items()})
    assert base.open("b", str(folder / "adapter_model.safetensors")).digest == digest
    assert base.open("a", str(folder)).trained_on == "?"
    config.write_text(json.dumps({"r": 4, "lora_alpha": 7}))
    assert base.open("a", str(folder)).digest != digest


def test_an_adapter_given_as_a_model_is_called_an_adapter(tiny, folder):
    shutil.copy(tiny / "config.json", folder)  # as some trainers do
    for given in (folder, folder / "adapter_model.safetensors"):
        with pytest.raises(UnsupportedModel, match="is an adapter, not a whole model"):
            preflight(EngineConfig(model=str(given)))


def test_an_adapter_comes_from_the_hub_without_torch(base, tiny, folder, tmp_path):
    script = f"""
import sys
from engine import EngineConfig, LoadError
from engine.preflight import LoraBase, preflight
found = LoraBase(EngineConfig(model={str(tiny)!r})).open("a", {REPOSITORY!r})
print(found.revision, found.digest, "torch" in sys.modules)
try:
    preflight(EngineConfig(model={REPOSITORY!r}))
except LoadError as error:
    print(error)
"""
    with hub_server(tmp_path / "cache") as hub:
        commit = hub.push(folder, **{"optimizer.pt": b"large"})
        settings = [f"{name}={value}" for name, value in hub.variables.items()]
        said = subprocess.check_output(["env", *settings, sys.executable, "-c", script], text=True).splitlines()
    assert said[0] == f"{commit} {base.open('a', str(folder)).digest} False" and "is an adapter" in said[1]
    assert sorted(hub.downloaded) == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_base_that_takes_no_adapter_or_no_such_rank_says_so(tiny, loras, tmp_path):
    with pytest.raises(UnsupportedModel, match="Transformers backend takes no LoRA"):
        LoraBase(EngineConfig(model=str(make_checkpoint(tmp_path, "granite"))))
    with pytest.raises(UnsupportedModel, match="embeddings or scores takes no LoRA"):
        LoraBase(EngineConfig(model=str(tiny), convert="embed"))
    with pytest.raises(UnsupportedModel, match="rank is 40, and the model's max_lora_rank is 16"):
        LoraBase(EngineConfig(model=str(tiny), max_lora_rank=16)).open("a", loras[-1].path)


def test_a_bad_lora_request_is_refused_before_anything_runs(llm, loras, tmp_path):
    for given, reason in (("a", "must be a LoRARequest"), (loras, "2 prompts"), (LoRARequest("x", 1, tmp_path), "x")):
        with pytest.raises(InvalidRequest, match=reason):
            generate(llm, [[3], [4]], given)
    assert not llm.engine.has_work


def test_files_that_are_saved_again_are_read_again(tiny, llm, folder):
    lora, prompts = LoRARequest("a", 1, folder), [list(range(3, 60))]
    before = generate(llm, prompts, lora)
    make_adapter(tiny, folder, seed=77)
    after = generate(llm, prompts, lora)
    assert answers(after) != answers(before) and after[0].num_cached_tokens == 0


@pytest.mark.parametrize("damage", ["removed", "changed", "no memory"])
def test_an_adapter_that_cannot_be_loaded_fails_only_its_own_requests(tiny, base, loras, tmp_path, damage, monkeypatch):
    llm, folder = LLM(tiny, device="cpu", max_loras=1), shutil.copytree(loras[-1].path, tmp_path / "wide")
    good, bad = base.open("good", loras[0].path), base.open("bad", str(folder))
    expected = generate(llm, [[3, 4]], loras[0])[0].outputs[0].token_ids
    if damage == "removed":
        shutil.rmtree(folder)
    elif damage == "changed":
        edit_tensors(folder, lambda old: {name: 2 * one for name, one in old.items()})
    else:
        monkeypatch.setattr("engine.host.machine.available_memory", lambda: 0)
    for name, lora in (("first", good), ("bad", bad), ("also bad", bad), ("last", good)):
        llm.engine.add(EngineRequest(name, Prompt((3, 4)), SCORED, lora=lora))
    deltas = drain(llm.engine)
    assert {one.request_id for one in deltas if "The LoRA adapter bad" in (one.error or "")} == {"bad", "also bad"}
    for name in ("first", "last"):
        assert [token for one in deltas if one.request_id == name for token in one.token_ids] == expected


def test_the_slots_are_in_the_memory_estimate(tiny):
    plain, gpu = EngineConfig(model=str(tiny)), DeviceMemory(total_bytes=2**34, free_bytes=2**34, is_gpu=True)
    enabled = replace(plain, enable_lora=True, max_loras=3, max_lora_rank=32)
    without, with_slots = (resolve_model(config).estimate(gpu).total_bytes for config in (plain, enabled))
    widths = 2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 112)  # of A and B, in each of two layers
    assert with_slots - without == 3 * 32 * 2 * widths * 2
