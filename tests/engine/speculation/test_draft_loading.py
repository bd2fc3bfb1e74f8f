"""What a draft model may be, and what it takes to load one."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from engine import LLM, EngineConfig, InvalidConfig, LoadError
from engine.loader.memory.sizing import GIB, DeviceMemory
from engine.loader.preflight import preflight
from tests.checkpoints import edit_json
from tests.hub import REPOSITORY, hub_server

LOAD = """
import json, sys
from engine import Engine, EngineConfig

name, draft_revision, folder = sys.argv[1:]
speculation, progress = {"model": name, "revision": draft_revision}, []
config = EngineConfig(model=name, speculative_config=speculation, download_dir=folder, kernels="reference")
Engine(config, lambda *counts: progress.append(counts))
print(json.dumps(progress))
"""


@pytest.fixture
def draft(tiny, tmp_path):
    """A copy of the tiny model without its weights, as before a download."""
    return shutil.copytree(tiny, tmp_path / "draft", ignore=shutil.ignore_patterns("*.safetensors"))


def check(target, draft, memory=None, **own):
    return preflight(EngineConfig(model=str(target), speculative_config={"model": draft, **own}), memory)


def edit_tokenizer(folder, change):
    change(described := json.loads((path := folder / "tokenizer.json").read_text()))
    path.write_text(json.dumps(described))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"method": "eagle3", "model": "a/b"}, "method eagle3 is not supported"),
        ({"method": "mtp"}, "method mtp is not supported"),
        ({"method": "draft_model"}, "or a draft model"),
        ({"method": "draft_model", "model": "ngram"}, "or a draft model"),
        ({"model": ["a/b"]}, "model must be 1 to 1024 printable"),
        ({"model": "a\nb"}, "model must be 1 to 1024 printable"),
        ({"model": "a/b", "revision": 1}, "revision must be"),
        ({"model": "a/b", "quantization": "int3"}, "speculative_config's quantization must be one of"),
        ({"model": "a/b", "max_model_len": True}, "speculative_config's max_model_len must be"),
        ({"model": "a/b", "num_speculative_tokens": 33}, "from 1 to 32"),
        ({"model": "a/b", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size must be 1"),
        ({"model": "a/b", "prompt_lookup_max": 3}, "prompt_lookup_max is not supported"),
        ({"model": "a/b", "parallel_drafting": True}, "parallel_drafting is not supported"),
        ({"method": "ngram", "revision": "main"}, "revision is not supported"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(given, words):
    with pytest.raises(InvalidConfig, match=words) as refusal:
        EngineConfig(model="m", speculative_config=given)
    assert refusal.value.param == "speculative_config"


def test_the_draft_has_its_own_revision_and_quantization_and_not_the_targets():
    target = {"revision": "a", "quantization": "int8", "tokenizer": "t", "hf_overrides": {"x": 1}, "dtype": "half"}
    given = {"method": "draft_model", "model": "a/b", "draft_tensor_parallel_size": 1, "revision": None}
    draft = EngineConfig(model="m", speculative_config=given, **target).draft_config()
    assert {name: getattr(draft, name) for name in target} == dict.fromkeys(target) | {"dtype": "half"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "EAGLE"),
        ({"medusa_num_heads": 5}, "Medusa"),
        ({"model_type": "gpt2"}, "can't run on the Transformers backend"),
        ({"num_key_value_heads": 3}, "config.json"),
    ],
    ids=str,
)
def test_a_checkpoint_that_is_no_whole_model_of_our_decoder_is_refused(tiny, draft, config, words):
    edit_json(draft / "config.json", **config)
    with pytest.raises(LoadError, match=f"speculative_config's draft model {draft} can't be used.*{words}"):
        check(tiny, draft)


def test_missing_files_and_a_context_that_it_lacks_are_blamed_on_the_draft(tiny, draft):
    with pytest.raises(InvalidConfig, match=r"draft model.*only 512 tokens"):
        check(tiny, draft, max_model_len=513)
    with pytest.raises(LoadError, match=r"draft model.*no model\.safetensors"):
        LLM(tiny, speculative_config={"model": draft}, kernels="reference")
    (draft / "tokenizer.json").unlink()
    with pytest.raises(LoadError, match=r"draft model.*no tokenizer.*EAGLE"):
        check(tiny, draft)


def test_vocabularies_may_differ_only_in_added_tokens_and_padding(tiny, draft):
    def rename(described):
        vocabulary = described["model"]["vocab"]
        vocabulary["<|other|>"] = vocabulary.pop("<|endoftext|>")
        described["added_tokens"][0]["content"] = "<|other|>"

    def pad(described):
        vocabulary = described["model"]["vocab"]
        vocabulary |= {f"[PAD{token}]": token for token in range(len(vocabulary), len(vocabulary) + 600)}

    def swap(described):
        vocabulary = described["model"]["vocab"]
        vocabulary["!"], vocabulary["#"] = vocabulary["#"], vocabulary["!"]

    for harmless in (rename, pad):
        edit_tokenizer(draft, harmless)
        assert check(tiny, draft).draft.startswith("llama")
    for change, words in ((pad, r"it has \d+ ordinary tokens"), (swap, "token 3 is '#', and the model's is '!'")):
        edit_tokenizer(draft, change)
        with pytest.raises(LoadError, match=f"vocabulary differs: {words}"):
            check(tiny, draft)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_its_weights_and_cache_are_in_the_estimate(tiny, draft, is_gpu):
    memory = DeviceMemory(total_bytes=8 * GIB, free_bytes=8 * GIB, is_gpu=is_gpu)
    alone, both = preflight(EngineConfig(model=str(tiny)), memory), check(tiny, draft, memory)
    assert (both.weight_bytes, both.cache_bytes) == (2 * alone.weight_bytes, 2 * alone.cache_bytes)
    assert 0 < both.total_bytes - alone.total_bytes - alone.weight_bytes - alone.cache_bytes < GIB / 100
    assert alone.weight_bytes < check(tiny, draft, memory, quantization="int8").weight_bytes < both.weight_bytes


def test_its_revision_goes_to_the_download_folder_and_adds_to_the_progress(tiny, tmp_path):
    weights = (tiny / "model.safetensors").read_bytes()
    with hub_server(tmp_path / "home") as hub:
        older, newer = hub.push(tiny, **{"model.safetensors": weights[:-2] + b"\0\0"}), hub.push(tiny)
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub.variables
        printed = subprocess.check_output([sys.executable, "-c", LOAD, REPOSITORY, older, tmp_path / "models"], env=env)
    assert {path.parent.name for path in (tmp_path / "models").rglob("snapshots/*/*.safetensors")} == {older, newer}
    progress = json.loads(printed)
    assert progress == sorted(progress) and progress[-1] == [2 * len(weights)] * 2
