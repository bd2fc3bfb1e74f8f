"""Reads flags in all of vLLM's spellings, and from a `--config` file.

No error of its own quotes a value, since that could be an API key.
"""

import json
import re
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from django.core.management import CommandParser

from engine.validation import did_you_mean, read_size
from inference_site import cli

FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<keys>[\w.-]+)(?P<is_list>\+)?)?(?:=(?P<value>.*))?", re.DOTALL)
SPELLINGS = {  # vLLM's short flags, and the abbreviations that its docs and logs use
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "--data-parallel": "--data-parallel-size",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--pipeline-parallel": "--pipeline-parallel-size",
    "--tensor-parallel": "--tensor-parallel-size",
}
MAX_SHORT_FLAG = 5  # characters; an unknown word that is longer, after one dash, may be a key


class FlagParser(CommandParser):
    """A parser whose flags win over those of the `--config` file, which win over the defaults."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        given = self._read(args or ())
        in_file = self._read(list(self._file_flags(given["config"]))) if "config" in given else {}
        if "model_tag" in given:
            in_file.pop("model", None)
        defaults, _ = self.parse_known_args([])
        return Namespace(**vars(defaults) | in_file | given)

    def _read(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Returns only the options that these arguments give."""
        unset = Namespace(**dict.fromkeys(action.dest for action in self._actions))
        options, strays = self.parse_known_args(self._usual_spelling(arguments), unset)
        if strays:
            self.error("a value follows no flag that takes it. For several models, repeat --model.")
        return {name: value for name, value in vars(options).items() if value is not None}

    def _usual_spelling(self, arguments: Sequence[str]) -> list[str]:
        """Returns the arguments with long, dashed flags, and with each flag's dotted keys gathered into JSON."""
        usual: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        rest = iter(re.sub(r"^-O(\d)$", r"-O=\1", argument) for argument in arguments)
        for argument in rest:
            if not (match := FLAG.fullmatch(argument)):
                usual.append(argument)
                continue
            name, value = self._flag(match["name"]), match["value"]
            if not match["keys"]:
                usual.append(name if value is None else f"{name}={value}")
            elif (value := next(rest, None) if value is None else value) is None:
                self.error(f"{name}.{match['keys']} needs a value.")
            else:
                item = value.split(",") if match["is_list"] else json_or_text(value)
                _put(objects.setdefault(name, {}), match["keys"].split("."), item)
        for name in objects.keys() & {argument.partition("=")[0] for argument in usual}:
            self.error(f"give {name} either whole or by dotted keys, and not both.")
        return [*usual, *(f"{name}={json.dumps(value)}" for name, value in objects.items())]

    def _flag(self, given: str) -> str:
        """Returns a flag's usual name, or ends with an error if there is no such flag."""
        name = given.replace("_", "-")
        if (name := SPELLINGS.get(name, name)) not in self._option_string_actions:
            shown = name if name.startswith("--") or len(name) <= MAX_SHORT_FLAG else f"{name[:2]}…"
            self.error(f"there is no flag {shown}.{did_you_mean(name, self._option_string_actions)}")
        return name

    def _file_flags(self, path: str) -> Iterator[str]:
        """Yields the arguments that a YAML file stands for."""
        values, as_written = self._load(path)
        for key, value in values.items():
            name, dot, keys = str(key).partition(".")
            if (name := self._flag(f"--{name}")) in ("--config", "--data-dir"):
                self.error(f"give {name} on the command line, and not in {path}.")
            action = self._option_string_actions[name]
            if isinstance(value, bool) and not dot and (action.nargs in (0, "?")):
                if value or isinstance(action, BooleanOptionalAction):
                    yield name if value else f"--no-{name[2:]}".replace("--no-no-", "--")
            elif value is not None:
                if action.type is None and not dot:  # it takes text, and YAML reads 0123 as 83, and 3.10 as 3.1
                    value = as_written.get(key, value)
                is_repeated = isinstance(value, list) and (action.nargs in ("+", "*") or name == "--model")
                for item in value if is_repeated else [value]:
                    text = json.dumps(item, default=str) if isinstance(item, dict | list | bool) else item
                    yield f"{name}{dot}{keys}={text}"

    def _load(self, path: str) -> tuple[dict[Any, Any], dict[str, Any]]:
        """Returns a YAML file's values, and the same with each scalar as the text that it was written as."""
        try:
            content = yaml.safe_load(text := Path(path).expanduser().read_bytes())
            as_written = yaml.load(text, yaml.BaseLoader)
        except OSError as error:
            self.error(f"--config: can't read {path}: {error.strerror}.")
        except (yaml.YAMLError, ValueError, RecursionError) as error:  # its own message quotes the line
            mark = getattr(error, "problem_mark", None)
            self.error(f"--config: {path} isn't valid YAML{f', at line {mark.line + 1}' if mark else ''}.")
        if not isinstance(content, dict | None):
            self.error(f"--config: {path} must have lines such as max-model-len: 4096.")
        return (content, as_written) if content else ({}, {})


def json_or_text(text: str) -> Any:
    """Returns the JSON value or the size that a text spells, or else the text."""
    for read in (json.loads, read_size):
        with suppress(ValueError, RecursionError):
            return read(text)
    return text


def _put(target: dict[str, Any], keys: list[str], value: Any) -> None:
    """Sets a value at this path of keys. A list is added to one that is there."""
    for key in keys[:-1]:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    earlier = target.get(keys[-1])
    target[keys[-1]] = earlier + value if isinstance(earlier, list) and isinstance(value, list) else value


class Command(cli.Command):
    """The base of the commands that take vLLM's command line."""

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        plain = super().create_parser(prog_name, subcommand, **kwargs)
        plain.add_argument("--config", metavar="FILE", help="a YAML file of flags; those on the command line win")
        return FlagParser(
            prog=plain.prog,
            usage="%(prog)s [MODEL] [FLAG ...]",
            description=plain.description,
            epilog="vLLM's other flags are either accepted with a note, or refused with what to do instead.",
            formatter_class=plain.formatter_class,
            called_from_command_line=plain.called_from_command_line,
            parents=[plain],
            add_help=False,
            allow_abbrev=False,
        )
