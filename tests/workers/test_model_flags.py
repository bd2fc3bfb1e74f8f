import re

import pytest
from django.core.management import CommandError

from tests.e2e.service import ROOT
from workers.management.commands.serve import Command
from workers.serve.model_flags import read_model_flags


def read(*flags):
    return read_model_flags(vars(Command().create_parser("manage.py", "serve").parse_args(flags)))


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
        ("--model m --tensor-parallel-size 2", "--tensor-parallel-size"),
        ("--model m --dtype int3", "--dtype"),
        ("--model m --kv-cache-dtype fp8", "--kv-cache-dtype"),
        ("--model m --gpu-memory-utilization nan", "--gpu-memory-utilization"),
        ("--model m --limit-mm-per-prompt image=1", "--limit-mm-per-prompt"),
        ("--model m --chat-template absent.jinja", "--chat-template"),
        ("--model m --model n --served-model-name one", "--served-model-name"),
        ("--model m --model m", "--model"),
        ("--max-model-len 5", "--max-model-len"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, named):
    with pytest.raises(CommandError, match=named):
        read(*flags.split())


def test_the_docs_name_every_flag_and_variable():
    page = (ROOT / "docs" / "configuration.md").read_text()
    usage = Command().create_parser("manage.py", "serve").format_usage()
    source = "".join(path.read_text() for part in ("inference_site", "workers") for path in (ROOT / part).rglob("*.py"))
    names = re.findall(r"\[(--[a-z-]+)", usage) + re.findall(r"INFERENCE_[A-Z_]+", source)
    assert {name for name in names if name not in page} == set()
