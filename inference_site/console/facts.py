"""What a request's page says beside its content: when each thing happened, the settings, and how to send it again."""

import json
import shlex
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from django.utils import timezone

from engine.types import NEUTRAL, SamplingParams
from engine.validation import MediaPart
from inference_site.accounts.models import digest
from inference_site.jobs.models import Request
from inference_site.jobs.pooling import PoolingRequestSpec
from inference_site.jobs.replay import added_settings, repeatable_body
from inference_site.jobs.spec import Conversation, RequestSpec, sent_name
from inference_site.media.models import REFERENCE_PREFIX
from inference_site.protocols.table import PROTOCOLS

ALWAYS_SHOWN = ("seed", "temperature", "top_p", "max_tokens")
POOLING_SETTINGS = ("prompt_name", "add_special_tokens", "max_tokens_per_query", "max_tokens_per_doc")
LONGEST_SETTING = 2000
USUAL_CHAT = RequestSpec(sources=[Conversation(messages=[])])
KEYWORDS = ("auto", "none", "required", "low", "medium", "high", "left", "right")  # other text is the caller's own
KEY_BOUND = dict.fromkeys(
    ("previous_response_id", "thread"), "It carries on from a stored request, so only the same key can send it."
)
SEVERAL_SEEDS = "Each prompt had its own seed, which a body cannot give. A replay in the console keeps them."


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
    """Returns the main sampling settings, and any other setting that isn't at its default, as text.

    A setting in which the prompts differ gives each of its values. Until a model has it, these are what was asked.
    """
    if (spec := row.spec) is None:
        return {}
    if spec.pooling:
        return _pooling_settings(spec, spec.pooling)
    each = [item.params for item in row.inputs.restore(spec.params)] if row.inputs else [spec.params]
    first = msgspec.to_builtins(replace(each[0])) | _prompt_settings(spec)  # a copy has the fields that weren't stored
    usual = msgspec.to_builtins(SamplingParams()) | NEUTRAL | _prompt_settings(USUAL_CHAT)
    if structure := first["structured_outputs"]:  # which has a field for each kind of structure
        first["structured_outputs"] = {name: value for name, value in structure.items() if value not in (None, False)}
    shown = {}
    for name in dict.fromkeys([*ALWAYS_SHOWN, *first]):
        if first[name] is not None and (name in ALWAYS_SHOWN or first[name] != usual[name]):
            values = [getattr(params, name) for params in each] if name in ALWAYS_SHOWN else [first[name]]
            text = ", ".join(dict.fromkeys(json.dumps(value, ensure_ascii=False) for value in values))
            clipped = text[:LONGEST_SETTING] + "…" * (len(text) > LONGEST_SETTING)
            is_content = not isinstance(first[name], int | float) and first[name] not in KEYWORDS
            shown[name] = "hidden" if is_content and not readable else clipped
    return shown


def _prompt_settings(spec: RequestSpec) -> dict[str, Any]:
    """Returns the settings that shape a prompt, such as `tool_choice`."""
    settings = msgspec.structs.asdict(spec.conversation) if spec.conversation else {}
    settings |= {"truncate_prompt_tokens": spec.truncate_prompt_tokens, "truncation_side": spec.truncation_side}
    return {name: value for name, value in settings.items() if name not in ("messages", "tools")}


def cut_off(row: Request) -> str:
    """Says what limit ended an answer whose finish reason is "length". Returns "" for any other."""
    if row.finish_reason != "length" or not (row.inputs and row.output):
        return "cut off" * (row.finish_reason == "length")
    most = row.inputs.max_tokens[0] or 0
    if most == row.spec.params.max_tokens:
        return "cut off at max_tokens"
    if row.output[0].is_capped:
        return f"cut off at the model's limit of {most:,} tokens"
    replica = row.model and row.model.best_replica()
    fills = replica and replica.info and len(row.inputs.prompts[0].token_ids) + most == replica.info.max_model_len
    was_shortened = row.spec.params.max_tokens is not None and not row.spec.pinned  # which only the context does
    return "cut off: the context is full" if fills or was_shortened else f"cut off at the {most:,} tokens allowed"


def _pooling_settings(spec: RequestSpec, pooling: PoolingRequestSpec) -> dict[str, str]:
    given = vars(pooling.params) | {name: getattr(pooling, name) for name in POOLING_SETTINGS}
    given |= {"truncate_prompt_tokens": spec.truncate_prompt_tokens, "truncation_side": spec.truncation_side}
    return {name: json.dumps(value, ensure_ascii=False) for name, value in given.items() if value is not None}


def curl(row: Request, api_url: str) -> str:
    """Returns a curl command with which any key can send the request again. Raises `ApiError`.

    The body is a quoted here-document, in which a shell expands nothing, and which no line of JSON can end.
    """
    protocol, body = PROTOCOLS[row.kind], repeatable_body(row)
    for name in added_settings(row).keys() - set(protocol.body_type.__struct_fields__):
        del body[name]
    if protocol.media:
        protocol.media.replace(body, _inline_media(row))
    notes = [note for field, note in KEY_BOUND.items() if body.get(field)]
    notes += [SEVERAL_SEEDS] if row.inputs and len(set(row.inputs.seeds)) > 1 else []
    url = shlex.quote(api_url.removesuffix("/v1") + protocol.path)
    headers = """-H "Authorization: Bearer $INFERENCE_API_KEY" \\\n  -H 'Content-Type: application/json'"""
    command = f"curl {url} \\\n  {headers} \\\n  --data-binary @- <<'JSON'\n{json.dumps(body, indent=2)}\nJSON\n"
    return "".join(f"# {note}\n" for note in notes) + command


def _inline_media(row: Request) -> Iterator[MediaPart]:
    """Yields each stored picture or clip as a data URL, since only the request's own key can use its reference."""
    files = row.links.by_source()
    for part in row.spec.media:
        if part.source.startswith(REFERENCE_PREFIX) and (file := files.get(digest(part.source))):
            source = f"data:{file.mime_type};base64,{b64encode(file.read()).decode()}"
            yield replace(part, field=sent_name(part.field, row.spec.field_names), source=source)
