import json
import random
import re

import pytest
import yaml
from django.core.management import CommandError

from engine.types import InvalidConfig
from engine.validation import VLLM_OPTIONS, read_settings
from tests.e2e.service import ROOT
from workers.management.commands.serve import SWITCHES, Command
from workers.serve.installation import Installation
from workers.serve.model_flags import flag, read_model_flags

PARSER = Command().create_parser("manage.py", "serve")


def parse(*flags):
    return vars(PARSER.parse_args(list(map(str, flags))))


def read(*flags):
    models = read_model_flags(parse(*flags))
    return models.sources, models.settings


def test_flags_written_for_vllm_are_understood():
    flags = "--trust-remote-code --served-model-name a --max-model-len 4096 --no-enable-prefix-caching --enforce-eager"
    assert read("--model", "owner/a", *flags.split(), "--limit-mm-per-prompt", '{"video": 1}') == (
        {"a": "owner/a"},
        {
            "max_model_len": 4096,
            "enable_prefix_caching": False,
            "enforce_eager": True,
            "limit_mm_per_prompt": {"video": 1},
        },
    )


def test_a_chat_template_is_inline_or_a_file(tmp_path):
    (tmp_path / "template").write_text("{{ 'é' }}\n", encoding="utf-8-sig")
    for given in ("{{ 'é' }}\n", str(tmp_path / "template")):
        assert read("--model", "m", "--chat-template", given)[1] == {"chat_template": "{{ 'é' }}\n"}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--model m --speculative-config {}", "--speculative-config"),
        ("--model m --tensor-parallel-size 0", "--tensor-parallel-size"),
        ("--model m --dtype int3", "--dtype"),
        ("--model m --kv-cache-dtype fp8_inc", "--kv-cache-dtype"),
        ("--model m --gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("--model m --limit-mm-per-prompt image=1", "--limit-mm-per-prompt"),
        ("--model m --chat-template absent.jinja", "--chat-template"),
        ("--model m --model n --served-model-name one", "--served-model-name"),
        ("--model m --model m", "--model"),
        ("--max-model-len 5", "--max-model-len"),
        ("--served-model-name a m", "--served-model-name needs a model"),
        ("m n", "repeat --model"),
        ("--model m --enforce-eager true", "follows no flag"),
        ("m --max-modle-len 5", "no flag --max-modle-len. Did you mean --max-model-len?"),
        ("m --max-model-le 5", "no flag --max-model-le"),
        ("m --max-model-len 1.5K", "--max-model-len"),
        ("m --seed x", "--seed"),
        ("m -tp 17", "--tensor-parallel-size"),
        ("m -pp 2", "--pipeline-parallel-size is not supported"),
        ("m -q bitsandbytes", "--quantization"),
        ("m --ssl-keyfile key.pem", "--ssl-keyfile is not supported. Put a TLS proxy"),
        ("m --uds /run/socket", "--uds"),
        ("m --middleware my.Auth", "--middleware"),
        ("m --allowed-media-domains a.example b.example", "--allowed-media-domains"),
        ("m --lora-modules a", "--lora-modules"),
        ("m --logits-processors my.Processor", "--logits-processors"),
        ("m --logprobs-mode processed_logprobs", "--logprobs-mode"),
        ("m --tokenizer_mode mistral", "--tokenizer-mode"),
        ("m --runner draft", "--runner"),
        ("m --structured-outputs-config.disable_any_whitespace true", "--structured-outputs-config"),
        ("m --override-generation-config.presence_penalty 1.5", "presence_penalty"),
        ("m --override-generation-config.top_p 2", "top_p"),
        ("m --default-chat-template-kwargs.messages []", "can't set messages"),
        ("m --hf-overrides [1]", "--hf-overrides"),
        ("m --hf-overrides.a", "needs a value"),
        ("m --hf-overrides.a NaN", "--hf-overrides"),
        (f"m --hf-overrides{'.a' * 20} 1", "16 levels"),
        ("m --hf-overrides {} --hf-overrides.a 1", "not both"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, named):
    with pytest.raises(CommandError, match=named):
        read(*flags.split())


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--max-model-len 32k --max_num_batched_tokens=2K", {"max_model_len": 32_000, "max_num_batched_tokens": 2048}),
        ("--max-model-len 8.2k --kv-cache-memory 1G", {"max_model_len": 8200, "kv_cache_memory_bytes": 2**30}),
        ("--max-model-len -1 -q None", {"max_model_len": None, "quantization": ""}),
        ("-q gptq_marlin", {"quantization": "gptq"}),
        ("-q gguf --load-format gguf", {"quantization": "gguf", "load_format": "gguf"}),
        ("-tp 4 -dp 2 -q=int8", {"tensor_parallel_size": 4, "replica_count": 2, "quantization": "int8"}),
        ("--no_enable_prefix_caching --seed 0", {"enable_prefix_caching": False, "seed": 0}),
        ("--revision my_branch --served-model-name m a_b m", {"revision": "my_branch", "other_names": ["a_b"]}),
        (
            "--limit-mm-per-prompt.image.count 2 --limit_mm_per_prompt.video=0",
            {"limit_mm_per_prompt": {"image": 2, "video": 0}},
        ),
        ("--language-model-only", {"limit_mm_per_prompt": {"image": 0, "video": 0}}),
        (
            "--hf-overrides.a.b_c 1K --hf-overrides.a.d+ x,y --hf-overrides.a.d+ z",
            {"hf_overrides": {"a": {"b_c": 1024, "d": ["x", "y", "z"]}}},
        ),
        ("-sc.method ngram --spec-tokens 3", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
    ],
)
def test_each_of_vllms_spellings_gives_the_same_settings(flags, settings):
    assert read("m", *flags.split()) == ({"m": "m"}, settings)


def test_the_model_may_follow_a_switch_or_a_flags_value():
    assert read("--port", 1, "--enable-auto-tool-choice", "m", "--tool-call-parser", "hermes") == ({"m": "m"}, {})


def test_several_models_get_a_name_each():
    assert read("--model", "m", "--model", "n", "--served-model-name", "a", "b") == ({"a": "m", "b": "n"}, {})


def test_folders_are_found_from_anywhere(tmp_path, monkeypatch):
    (tmp_path / "vllm").mkdir()
    monkeypatch.chdir(tmp_path)
    _, settings = read("m", "--tokenizer", "vllm/", "--generation-config", "vllm", "--download-dir", "new")
    assert settings == {"tokenizer": f"{tmp_path}/vllm", "generation_config": "vllm", "download_dir": f"{tmp_path}/new"}


def test_a_flag_that_has_no_effect_gets_one_line():
    flags = "--tool-call-parser hermes -O3 -pp 1 --no-mm-encoder-only --structured-outputs-config.backend x"
    notes = read_model_flags(parse("m", *flags.split(), "--load-format", "fastsafetensors")).notes
    assert sorted(note.partition(" is ignored: ")[0] for note in notes) == [
        *(
            "--load-format",
            "--no-mm-encoder-only",
            "--optimization-level",
            "--pipeline-parallel-size",
        ),
        *("--structured-outputs-config", "--tool-call-parser"),
    ]


@pytest.mark.parametrize(
    ("option", "feature"),
    [
        ({"calculate_kv_scales": True}, {"kv_cache_dtype": "fp8_e5m2"}),
        ({"lora_target_modules": ["o_proj"]}, {"enable_lora": True}),
    ],
)
def test_an_option_is_refused_only_beside_the_feature_whose_answers_it_would_change(option, feature):
    assert "is ignored" in read_settings(option)[1][0]
    with pytest.raises(InvalidConfig, match="is not supported"):
        read_settings(option | feature)


def test_every_option_of_vllms_is_noted_or_refused_by_its_name():
    for name, option in VLLM_OPTIONS.items():
        flags = [flag(name), "7"] if option.takes else [flag(name)]
        if f"vllm:{name}" not in (options := parse("m", "--enable-lora", "--kv-cache-dtype", "fp8", *flags)):
            assert name in (
                "hf_token",
                "root_path",
                "data_parallel_size",
                "lora_modules",
                *SWITCHES,
            )  # which serve honours
        elif option.is_needless:
            assert read_model_flags(options).notes == [f"{flag(name)} is ignored: {option.reason}."]
        else:
            with pytest.raises(CommandError, match=f"^{flag(name)} is not supported"):
                read_model_flags(options)


@pytest.mark.parametrize("seed", range(10))
def test_a_file_means_what_its_flags_mean_and_the_command_line_wins(tmp_path, seed):
    choices = {
        "model": ["owner/a", "owner/b"],
        "port": [8000, 9],
        "max-model-len": ["4K", "auto"],
        "enable-prefix-caching": [True, False],
        "enable-auto-tool-choice": [True, False],
        "served-model-name": [["a", "b"], ["c"]],
        "api-key": [["k1", "k2"], ["k3"]],
        "hf-overrides": [{"a": {"b": None}}, {"c": "é"}],
    }
    draw = random.Random(seed)
    in_file, on_line = ({name: draw.choice(choices[name]) for name in draw.sample(list(choices), 5)} for _ in range(2))

    def flags(values):
        for name, value in values.items():
            yield f"--no-{name}" if value is False else f"--{name}"
            if not isinstance(value, bool):
                yield from (
                    value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
                )

    file = tmp_path / "serve.yaml"
    file.write_text(yaml.safe_dump({name.replace("-", draw.choice("-_")): value for name, value in in_file.items()}))
    assert parse(f"--config={file}", *flags(on_line)) | {"config": None} == parse(*flags(in_file | on_line))
    assert read("given", "--config", file)[0].popitem()[1] == "given"


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        ("m --apikey SECRET", ""),
        ("m --apikey=SECRET", ""),
        ("m --api-key=a SECRET", ""),
        ("m --api-key a -xSECRET", ""),
        ("m --api-key SECRETé", ""),
        ("--api-key SECRET owner/model", ""),
        ("m", 'api-key: "SECRET'),
        ("m", "api-key SECRET"),
        ("m", "apikey: SECRET"),
        ("m", "data-dir: SECRET"),
    ],
)
def test_a_refusal_never_shows_a_key(tmp_path, flags, file):
    (tmp_path / "serve.yaml").write_text(file)
    with pytest.raises(CommandError) as refusal:
        Installation(parse(*flags.split(), "--config", tmp_path / "serve.yaml"))
    assert "SECRET" not in str(refusal.value).replace(str(tmp_path), "")


def test_the_docs_name_every_flag_and_variable():
    page = (ROOT / "docs" / "configuration.md").read_text()
    usage = PARSER.format_help()
    source = "".join(path.read_text() for part in ("inference_site", "workers") for path in (ROOT / part).rglob("*.py"))
    names = re.findall(r"(?m)^  (--[a-z-]+)", usage) + re.findall(r"INFERENCE_[A-Z_]+", source)
    assert {name for name in names if name not in page} == set()
