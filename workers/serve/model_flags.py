"""`serve`'s model flags, under vLLM's names. The engine's own config decides which values are good."""

import json
from argparse import ArgumentTypeError, BooleanOptionalAction
from collections.abc import Mapping
from typing import Any

from django.core.management import CommandError, CommandParser

from engine.types import EngineConfig, InvalidConfig, read_template
from inference_site.registry.model_settings import ENGINE_SETTINGS

FLAG_NAMES = {"source": "model", "name": "served-model-name", "replica_count": "replicas"}
ONLY_CHECKED = ("trust_remote_code", "tensor_parallel_size")


def add_model_flags(parser: CommandParser) -> None:
    add = parser.add_argument_group("models", "Settings apply to every --model.").add_argument
    add("--model", action="append", default=[], metavar="ID", help="a hub id or a folder; may be repeated")
    add("--served-model-name", action="extend", nargs="+", default=[], metavar="NAME", help="one for each --model")
    add("--replicas", dest="replica_count", type=int, metavar="N", help="on each node, spread over its GPUs (1)")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--dtype", help="auto, bfloat16, float16 or float32")
    add("--device", help="auto, cpu or cuda")
    add("--kernels", help="auto, or reference for plain torch")
    add("--load-format", help="auto, safetensors, or dummy for random weights")
    add("--max-model-len", type=int, metavar="N", help="tokens of prompt and answer together")
    add("--max-num-seqs", type=int, metavar="N", help="sequences that run at once")
    add("--max-num-batched-tokens", type=int, metavar="N", help="tokens in one step")
    add("--kv-cache-memory-bytes", type=int, metavar="N", help="the size of the KV cache")
    add("--kv-cache-dtype", help="float16: on a CPU, twice the tokens, with slightly different logprobs")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="of a GPU's memory, above 0 and at most 1")
    add("--enable-prefix-caching", action=BooleanOptionalAction, help="reuse the start of earlier prompts (on)")
    add("--enforce-eager", action=BooleanOptionalAction, help="never use CUDA graphs")
    add("--limit-mm-per-prompt", type=_json, metavar="JSON", help='as in {"image": 1}')
    add("--chat-template", type=_template, metavar="FILE_OR_JINJA", help="in place of the checkpoint's")
    add("--trust-remote-code", action="store_true", help="changes nothing: a checkpoint's code is never run")
    add("--tensor-parallel-size", type=int, metavar="N", help="only 1")
    add("--quantization", help="int8: less memory and faster tokens, with slightly different logprobs")
    add("--speculative-config", type=_json, metavar="JSON", help='as in {"method": "ngram"}')


def read_model_flags(options: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Each model's source by its served name, and the settings that were given."""
    sources = options["model"]
    names = options["served_model_name"] or sources
    if len(names) != len(sources) or len(set(names)) != len(names):
        raise CommandError("Each --model needs one name of its own. Give as many of --served-model-name, or none.")
    given = {name: options[name] for name in (*ENGINE_SETTINGS, *ONLY_CHECKED) if options[name] is not None}
    try:
        EngineConfig(model="any", **given)
    except InvalidConfig as error:
        raise CommandError(f"{flag(error.param)}: {error}") from error
    settings = {name: value for name, value in given.items() if name in ENGINE_SETTINGS}
    if options["replica_count"] is not None:
        settings["replica_count"] = options["replica_count"]
    if settings and not sources:
        raise CommandError(f"{flag(min(settings))} needs a --model to apply to.")
    return dict(zip(names, sources, strict=True)), settings


def flag(field: str) -> str:
    return "--" + FLAG_NAMES.get(field, field).replace("_", "-")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"isn't JSON: {error}") from error


def _template(text: str) -> str:
    try:
        return read_template(text)
    except InvalidConfig as error:
        raise ArgumentTypeError(error.message) from error
