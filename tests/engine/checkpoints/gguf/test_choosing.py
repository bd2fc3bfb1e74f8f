"""REPO:QUANT and FOLDER:QUANT, among files that are named as publishers name them."""

import json
import os
import subprocess
import sys

import pytest

from engine import EngineConfig
from engine.checkpoints.gguf.names import choose
from engine.preflight import preflight
from engine.types import LoadError
from tests.gguf_files import FILES, FIXTURES
from tests.hub import REPOSITORY, hub_server

NAMES = {  # what is asked for, and the file that it means
    "Q4_K_M": "Qwen3-4B-Q4_K_M.gguf",
    "q4_k_s": "qwen3-4b.q4_k_s.gguf",
    "Q4_0": "Qwen3-4B-Q4_0.gguf",
    "Q4_0_4_4": "Qwen3-4B-Q4_0_4_4.gguf",
    "IQ4_XS": "Qwen3-4B.i1-IQ4_XS-imatrix.gguf",
    "Q4_K_XL": "Qwen3-4B-UD-Q4_K_XL.gguf",
    "Q6_K": "Qwen3-4B-Q6_K.gguf",
    "ud-q6_k": "Qwen3-4B-UD-Q6_K.gguf",
    "Q6_K_L": "Qwen3-4B-Q6_K_L.gguf",
    "F16": "qwen3-4b-fp16.gguf",
    "BF16": "BF16/Qwen3-4B-BF16-00001-of-00002.gguf",
    "Q8_0": "Q8_0/model-00001-of-00002.gguf",
    "Q5_K_M": "qwen3-q5_k_m.gguf",
    "Q3_K_M": "Qwen3-4B-BF16-Q3_K_M.gguf",
    "Tiny-Q2_K": "tiny-Q2_K.gguf",
    "i1-Q5_K_S": "Qwen3-4B.i1-Q5_K_S.gguf",
    "plain.gguf": "more/plain.gguf",
}
OTHERS = [
    *("README.md", "mmproj-F16.gguf", "Qwen3-4B.mmproj-Q8_0.gguf", "imatrix_unsloth.gguf", "._Qwen3-4B-Q4_0.gguf"),
    *("BF16/Qwen3-4B-BF16-00002-of-00002.gguf", "Q8_0/model-00002-of-00002.gguf", "large-Q2_K.gguf"),
    *("qwen3-q5_k_m-00001-of-00002.gguf", "qwen3-q5_k_m-00002-of-00002.gguf", "Qwen3-4B.Q5_K_S.gguf"),
    *("mtp-Qwen3-4B-Q4_0.gguf", "dflash-Qwen3-4B-Q8_0.gguf", "not-plain.gguf"),
    *("m.Q5_1.gguf.part2of2", "m.Q5_1.gguf.part1of2", "m.Q4_1.gguf-split-a", "Qwen3-4B-Q6_K.gguf.part1of2"),
]
FETCH = """
import json, sys
from engine import EngineConfig, LoadError
from engine.checkpoints.gguf import header
from engine.checkpoints.hub import fetch_weights, find_checkpoint
from engine.preflight import preflight

header.FIRST_FETCH_BYTES = 1000
for action, model in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        if action == "fetch":
            fetch_weights(model, find_checkpoint(model), lambda *_: None)
        print(json.dumps(preflight(EngineConfig(model=model)).weight_format))
    except LoadError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.parametrize("wanted", NAMES)
def test_a_choice_finds_its_file(wanted):
    assert choose("a/b", [*NAMES.values(), *OTHERS], wanted) == NAMES[wanted]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ("", r"several GGUF models. Choose one, as in a/b:Q4_K_M. It has BF16, F16, IQ4_XS, .*UD-Q6_K, large-Q2_K"),
        ("Q4_K", "has no Q4_K. Choose one"),
        ("Q2_K", r"several Q2_K models.* It has large-Q2_K.gguf, tiny-Q2_K.gguf.$"),
    ],
)
def test_an_open_choice_gets_the_list(wanted, words):
    with pytest.raises(LoadError, match=words) as refusal:
        choose("a/b", [*NAMES.values(), *OTHERS], wanted)
    assert not any(word in str(refusal.value) for word in ("mmproj", "unsloth", "00002"))


@pytest.mark.parametrize(("wanted", "piece"), [("q5_1", "m.Q5_1.gguf.part1of2"), ("Q4_1", "m.Q4_1.gguf-split-a")])
def test_a_file_that_was_cut_into_pieces_must_be_joined(tmp_path, wanted, piece):
    for name in OTHERS:
        (tmp_path / name.replace("/", "-")).touch()
    for model in (f"{tmp_path}:{wanted}", f"{tmp_path}:{piece}", tmp_path / piece):
        with pytest.raises(LoadError, match=f"{piece} is a piece .* Join"):
            preflight(EngineConfig(model=str(model)))


def test_a_hub_model_is_checked_from_its_header_and_only_its_own_files_are_downloaded(tmp_path):
    split = {f"Q4_K_M/{path.name}": path.read_bytes() for path in FIXTURES.glob("mistral/*.gguf")}
    llama = FILES["llama"].read_bytes()
    files = split | {"config.json": b"{}", "m-BF16.gguf": llama, "m-Q2_K.gguf": llama[:-64], "mmproj-BF16.gguf": b""}
    with hub_server(tmp_path) as hub:
        hub.commits, hub.main = {"c" * 40: files}, "c" * 40
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub.variables

        def run(*steps, **more):
            words = [word for step in steps for word in step.replace(" ", f" {REPOSITORY}").split()]
            done = subprocess.run([sys.executable, "-c", FETCH, *words], env=env | more, capture_output=True, text=True)
            assert done.returncode == 0 and "No files matched" not in done.stderr, done.stderr
            return [json.loads(line) for line in done.stdout.splitlines()]

        sixteen, cut, none, four = run("check :bf16", "check :Q2_K", "check ", "fetch :Q4_K_M")
        assert (sixteen, four) == ("GGUF BF16", "GGUF Q4_K_M")
        assert "m-Q2_K.gguf is damaged or incomplete" in cut and none.endswith("It has BF16, Q2_K, Q4_K_M.")
        assert sorted(hub.downloaded) == [*sorted(split), "config.json"]
        hub.has_ranges = False
        assert run("check :bf16") == [sixteen]
    here, absent = run("fetch :Q4_K_M", "check :bf16", HF_HUB_OFFLINE="1")
    assert here == four and "can't be downloaded" in absent
