"""What a request's page says beside its content: when each thing happened, the settings, and how to send it again."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

import msgspec
from django.utils import timezone

from engine.types import SamplingParams
from inference_site.jobs.models import Request
from inference_site.jobs.pooling import PoolingRequestSpec
from inference_site.jobs.spec import RequestSpec
from inference_site.protocols.table import PROTOCOLS

ALWAYS_SHOWN = ("seed", "temperature", "top_p", "max_tokens")
POOLING_SETTINGS = ("prompt_name", "add_special_tokens", "max_tokens_per_query", "max_tokens_per_doc")
LONGEST_SETTING = 2000


@dataclass(frozen=True)
class Phase:
    """One part of a request's life, with its length and its share of the whole."""

    name: str
    seconds: float
    share: float


def timeline(row: Request) -> list[Phase]:
    """Returns the phases that a request has reached: queued, reading the prompt, and generating."""
    end = row.finished_at or timezone.now()
    begun = {"Queued": row.created_at, "Reading the prompt": row.started_at, "Generating": row.first_token_at}
    starts = {name: at for name, at in begun.items() if at}
    ends = [*list(starts.values())[1:], end]
    lengths = [max((stop - start).total_seconds(), 0) for start, stop in zip(starts.values(), ends, strict=True)]
    return [Phase(name, seconds, seconds / (sum(lengths) or 1)) for name, seconds in zip(starts, lengths, strict=True)]


def settings_in_force(row: Request, *, readable: bool) -> dict[str, str]:
    """Returns the main sampling settings, and any other that isn't at its default, as text.

    A setting in which the prompts differ gives each of its values.
    """
    if row.spec and row.spec.pooling:
        return _pooling_settings(row.spec, row.spec.pooling)
    usual = msgspec.to_builtins(SamplingParams(top_k=0, min_p=0, repetition_penalty=1))
    inputs = row.inputs.restore(row.spec.params) if row.inputs and row.spec else []
    first = msgspec.to_builtins(inputs[0].params) if inputs else {}
    shown = {}
    for name in dict.fromkeys([*ALWAYS_SHOWN, *usual] if first else []):
        if name in ALWAYS_SHOWN or first[name] != usual[name]:
            values = [getattr(item.params, name) for item in inputs] if name in ALWAYS_SHOWN else [first[name]]
            text = ", ".join(dict.fromkeys(json.dumps(value, ensure_ascii=False) for value in values))
            clipped = text[:LONGEST_SETTING] + "…" * (len(text) > LONGEST_SETTING)
            is_content = not isinstance(first[name], int | float | None)  # the caller's words, or their token ids
            shown[name] = "hidden" if is_content and not readable else clipped
    return shown


def _pooling_settings(spec: RequestSpec, pooling: PoolingRequestSpec) -> dict[str, str]:
    given = vars(pooling.params) | {name: getattr(pooling, name) for name in POOLING_SETTINGS}
    given |= {"truncate_prompt_tokens": spec.truncate_prompt_tokens, "truncation_side": spec.truncation_side}
    return {name: json.dumps(value, ensure_ascii=False) for name, value in given.items() if value is not None}


def curl(row: Request, body: dict[str, Any], api_url: str) -> str:
    """Returns a curl command that sends this body to the request's route.

    The body is a quoted here-document, in which a shell expands nothing, and which no line of JSON can end.
    """
    protocol = PROTOCOLS[row.kind]
    if "seed" not in protocol.body_type.__struct_fields__:
        body.pop("seed", None)
    url = shlex.quote(api_url.removesuffix("/v1") + protocol.path)
    headers = """-H "Authorization: Bearer $INFERENCE_API_KEY" \\\n  -H 'Content-Type: application/json'"""
    return f"curl {url} \\\n  {headers} \\\n  --data-binary @- <<'JSON'\n{json.dumps(body, indent=2)}\nJSON\n"


def agreement(first: Request, second: Request) -> int | None:
    """Returns for how many characters two requests' first answers agree, or None if all their answers are equal."""
    said = [
        [(c.text, c.reasoning, [(f.name, f.arguments) for f in c.calls]) for c in row.output or ()]
        for row in (first, second)
    ]
    if said[0] == said[1] and first.pooled == second.pooled:
        return None
    ours, theirs = (answers[0][0] if answers else "" for answers in said)
    shared = min(len(ours), len(theirs))
    return next((at for at in range(shared) if ours[at] != theirs[at]), shared)
