"""Files that can't be served are refused by name, from their headers."""

import random
import shutil
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader

from engine import LLM, EngineConfig
from engine.checkpoints.fingerprint import fingerprint, stamps
from engine.checkpoints.hub import find_checkpoint
from engine.checkpoints.local import open_weights
from engine.loader import preflight as checks
from engine.preflight import preflight, resolve_model
from engine.types import InvalidConfig, LoadError
from tests.gguf_files import FILES, FIXTURES, edited

SOURCE = FILES["qwen3"]


def check(model, **settings):
    return preflight(EngineConfig(model=str(model), **settings))


@pytest.fixture(autouse=True)
def no_template_check(monkeypatch):
    monkeypatch.setattr(checks, "check_template", lambda *_, **__: None)  # which starts a process


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The source with a vocabulary of three tokens, which is quick to copy."""
    vocabulary = {"tokens": ["a", "b", "ab"], "token_type": [1, 1, 1], "merges": ["a b"], "eos_token_id": 0}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return edited(SOURCE, tmp_path_factory.mktemp("small") / "small.gguf", metadata)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "gemma4"}, "architecture 'gemma4'"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"qwen3.expert_count": 8}, "has no experts"),
        ({"qwen3.pooling_type": 3}, "embedding models"),
        ({"qwen3.attention.causal": False}, "attention.causal"),
        ({"qwen3.rope.dimension_count": 8}, "rope.dimension_count is 8"),
        ({"qwen3.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"qwen3.rope.scaling.attn_factor": 2.0}, "attn_factor .* hf_overrides"),
        ({"qwen3.logit_scale": 2.0}, "qwen3.logit_scale may change answers"),
        ({"qwen3.block_count": None}, "block_count is missing"),
        ({"qwen3.block_count": 2**30}, "num_hidden_layers"),
        ({"qwen3.block_count": 3}, "lacks tensors"),
        ({"qwen3.block_count": 1}, "doesn't explain: blk.1."),
        ({"qwen3.feed_forward_length": 96}, "ffn_down.weight has the shape"),
        ({"qwen3.attention.head_count": [4, 4]}, "head_count must be an integer"),
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer 'viking'.* Set tokenizer"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer 't5'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "lowercase"),
        ({"tokenizer.ggml.merges": ["b a"]}, "a merge has a token"),
        ({"tokenizer.ggml.tokens": ["a", "b", "a"]}, "a token twice"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type must be an array of 3"),
        ({"split.count": 3}, "in 3 parts"),
    ],
)
def test_metadata_that_we_cannot_honour(small, tmp_path, metadata, words):
    with pytest.raises(LoadError, match=words):
        check(edited(small, tmp_path / "m.gguf", metadata))


def test_another_type_of_tensor(small, tmp_path):
    tensors = {"output.weight": (np.zeros((1, 66), np.uint8), GGMLQuantizationType.IQ2_XXS)}
    with pytest.raises(LoadError, match=r"stores output.weight as IQ2_XXS. These are read: F32, .*MXFP4"):
        check(edited(small, tmp_path / "m.gguf", tensors=tensors))


@pytest.mark.parametrize(("column", "value"), [(0, np.inf), (0, np.nan), (1, -np.inf), (1, np.nan)])
def test_a_scale_or_an_offset_that_is_not_finite(small, tmp_path, column, value):
    (blocks := np.ones((70, 10), np.float16))[37, column] = value
    tensors = {"output.weight": (blocks.view(np.uint8), GGMLQuantizationType.Q4_1)}
    weights = open_weights(find_checkpoint(str(edited(small, tmp_path / "m.gguf", tensors=tensors))))
    with pytest.raises(LoadError, match=r"m.gguf: output.weight is damaged"):
        weights.read("lm_head.weight")


def test_settings_that_a_file_cannot_serve():
    with pytest.raises(InvalidConfig, match="only generate"):
        check(SOURCE, runner="pooling")
    with pytest.raises(InvalidConfig, match="dummy"):
        check(SOURCE, load_format="dummy")
    with pytest.raises(LoadError, match=r"hidden_act.* Transformers backend"):
        check(SOURCE, hf_overrides={"hidden_act": "gelu"})


def test_a_sliding_window_comes_from_the_file_or_from_overrides(tmp_path):
    path = edited(FILES["llama"], tmp_path / "m.gguf", {"llama.attention.sliding_window": 40})
    window = {"model_type": "mistral", "sliding_window": 40}
    for config in (EngineConfig(model=str(path)), EngineConfig(model=str(FILES["mistral"]), hf_overrides=window)):
        assert {layer.window for layer in resolve_model(config).model_config.spec.layers} == {40}


def test_counts_and_lengths_past_the_limits(small, tmp_path):
    data, reader = small.read_bytes(), GGUFReader(small)
    tokens, tensor = data.index(b"ggml.tokens") + len(b"ggml.tokens") + 8, reader.tensors[-1].field
    offset = tensor.offset + sum(part.nbytes for part in tensor.parts) - 8
    places = [(8, "tensors, and the limit"), (16, "keys, and the limit"), (24, "64 MiB"), (offset, "its tensors need")]
    for place, words in [*places, (tokens, "items in one array"), (tokens + 8, "64 MiB")]:
        for count in (2**40, 2**64 - 1):
            (path := tmp_path / "m.gguf").write_bytes(data[:place] + struct.pack("<Q", count) + data[place + 8 :])
            with pytest.raises(LoadError, match=f"m.gguf is damaged.*{words}"):
                check(path)
    path.write_bytes(data[:offset] + bytes(8) + data[offset + 8 :])
    with pytest.raises(LoadError, match="overlap"):
        check(path)


def test_a_file_cut_anywhere_is_refused_and_a_damaged_header_raises_nothing_else(small, tmp_path):
    data, header, chooser = small.read_bytes(), GGUFReader(small).data_offset, random.Random(0)
    for length in [0, 3, 7, 23, len(data) - 64, *chooser.sample(range(header), 30)]:
        (path := tmp_path / "m.gguf").write_bytes(data[:length])
        with pytest.raises(LoadError, match=r"m.gguf is( damaged or incomplete| not a GGUF file|n't in version)"):
            check(path)
    refused = 0
    for _ in range(200):
        (changed := bytearray(data))[chooser.randrange(header)] = chooser.choice([0, 1, 9, 255, chooser.randrange(256)])
        path.write_bytes(changed)
        try:
            check(path)
        except LoadError:
            refused += 1
    assert refused > 100


def test_a_split_model_is_found_by_any_part_and_needs_them_all(tmp_path):
    first, second = sorted(shutil.copytree(FIXTURES / "mistral", tmp_path / "m").glob("*.gguf"))
    assert check(second) == check(first) == check(first.parent) and check(first).weight_format == "GGUF Q4_K_M"
    shutil.copy(first, second)
    with pytest.raises(LoadError, match="is not part 2"):
        check(first)
    second.unlink()
    with pytest.raises(LoadError, match=r"00002-of-00002.gguf is missing"):
        check(first)


def test_the_fingerprint_follows_the_bytes_and_not_the_name(tmp_path):
    info, config = LLM(SOURCE, kernels="reference").engine.info, EngineConfig(model="any")
    copy, moved = shutil.copy(SOURCE, tmp_path / "x.gguf"), replace(info, folder=str(tmp_path), gguf_file="x.gguf")
    before, stamped = fingerprint(config, info, tmp_path / "cache"), stamps(str(copy))
    assert fingerprint(config, moved, tmp_path / "cache") == before
    copy.write_bytes(SOURCE.read_bytes() + b"\0")
    assert fingerprint(config, moved, tmp_path / "cache") != before and stamps(str(copy)) != stamped


def test_the_check_needs_no_torch_and_only_a_gguf_file_needs_the_package():
    script = (
        "import sys, engine.preflight, engine.prompts, engine.resources; assert 'gguf' not in sys.modules; "
        "print(engine.preflight.preflight(engine.EngineConfig(model=sys.argv[1])).weight_bytes); "
        "assert 'torch' not in sys.modules"
    )
    weight_bytes = int(subprocess.check_output([sys.executable, "-c", script, FILES["mistral"]]))
    assert weight_bytes == pytest.approx(sum(path.stat().st_size for path in FIXTURES.glob("mistral/*.gguf")), rel=0.03)
