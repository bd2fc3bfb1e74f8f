"""The program's own help, version and list of commands."""

import re
import sys
import tomllib

import pytest
from django.core.management import get_commands

from inference_site import cli
from tests.e2e.service import ROOT, manage


@pytest.fixture
def main(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["inference-site", *arguments])
        cli.main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("arguments", [[], ["--help"], ["-h"], ["help"], ["--data-dir", "x", "--help"]])
def test_the_help_lists_our_commands_and_the_two_of_djangos_that_the_docs_use(main, arguments):
    listed = set(re.findall(r"^  (\w+)  ", main(*arguments), re.MULTILINE))
    ours = {name for name, app in get_commands().items() if app.startswith(("inference_site", "workers"))}
    assert listed == ours - {"replica"} | {"migrate", "changepassword"}


@pytest.mark.parametrize("arguments", [["--version"], ["version"], ["serve", "--version"]])
def test_the_version_is_ours(main, arguments):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert main(*arguments) == f"inference-site {version}\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["flush", "--no-input"], "no command 'flush'"),
        (["help", "startproject"], "no command 'startproject'"),
        (["serv"], "Did you mean serve?"),
        (["--api-key=secret", "serve"], "no command '--api-key'"),
    ],
)
def test_any_other_command_is_unknown(main, capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(*arguments)
    assert words in capsys.readouterr().err


def test_a_commands_help_needs_no_installation_and_makes_none(tmp_path):
    assert manage("help", "key", cwd=tmp_path).stdout.startswith("usage: inference-site key")
    assert list(tmp_path.iterdir()) == []
