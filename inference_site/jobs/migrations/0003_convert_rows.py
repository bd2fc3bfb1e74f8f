"""Gives each request of release 0.1 a spec, and rewrites its inputs without the settings that the spec holds.

It imports none of our code, so that no later change can break it: it maps the JSON that the release stored to the JSON
of version 1 of the spec. It checks nothing, since the release stored only bodies that its parser had accepted, and it
leaves out `stream_options`, since no stream outlives an upgrade. If it is interrupted, it carries on with the rows that
are left.
"""

import zlib
from collections.abc import Callable
from typing import Any

import msgspec
from django.db import migrations, transaction

ROWS = 500  # in one transaction
UNCONVERTED = "(inputs IS NOT NULL OR (body IS NOT NULL AND spec IS NULL))"
DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
SAMPLING = (*DEFAULTED, "n", "seed", "presence_penalty", "frequency_penalty", "skip_special_tokens")
STOPPING = ("min_tokens", "ignore_eos", "stop", "stop_token_ids", "include_stop_str_in_output")
TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
TEMPLATE = ("add_generation_prompt", "continue_final_message", "chat_template_kwargs", "mm_processor_kwargs")
GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")
CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")

Json = dict[str, Any]


class ReleasedInput(msgspec.Struct):
    """One prompt with its settings. Token ids and schemas stay unparsed, since they can be very large."""

    prompt: dict[str, msgspec.Raw]
    params: dict[str, msgspec.Raw]


def convert_rows(apps: Any, schema_editor: Any) -> None:
    last = ""
    while True:
        with transaction.atomic(), schema_editor.connection.cursor() as cursor:
            cursor.execute(
                f"SELECT id FROM jobs_request WHERE id > %s AND {UNCONVERTED} ORDER BY id LIMIT {ROWS}", [last]
            )
            if not (ids := [pk for (pk,) in cursor.fetchall()]):
                return
            for last in ids:  # one at a time, since one can be hundreds of megabytes
                cursor.execute("SELECT kind, body, inputs FROM jobs_request WHERE id = %s", [last])
                kind, body, inputs = cursor.fetchone()
                new = [_compressed(_spec, body, kind), _compressed(_inputs, inputs), last]
                cursor.execute("UPDATE jobs_request SET spec = %s, new_inputs = %s, inputs = NULL WHERE id = %s", new)


def _compressed(convert: Callable[..., Json], text: str | None, *args: str) -> bytes | None:
    """Returns a column's new value. A damaged one becomes NULL, so that one row can't stop the upgrade."""
    try:
        return None if text is None else zlib.compress(msgspec.json.encode(convert(text, *args)), 3)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _inputs(text: str) -> Json:
    inputs = msgspec.json.decode(text, type=list[ReleasedInput])
    prompts: list[Json] = [item.prompt for item in inputs]
    for prompt in prompts:
        prompt["media"] = msgspec.json.decode(prompt["media"])
        for media in prompt["media"]:
            media["bidirectional"] = media.pop("mutual")
    return {
        "prompts": prompts,
        "seeds": [item.params["seed"] for item in inputs],
        "max_tokens": [item.params["max_tokens"] for item in inputs],
        "defaults": _pick(inputs[0].params, *DEFAULTED),
    }


def _spec(text: str, kind: str) -> Json:
    given = msgspec.json.decode(text).items()  # the release took null for "not set", and 4.0 for 4
    body: Json = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in given if v is not None}
    spec = {"version": 1, **_pick(body, "echo", "prompt_logprobs", "cache_salt")}
    if kind == "chat":
        spec["sources"] = [{"type": "conversation", **_pick(body, "messages", *TOOLS, *TEMPLATE)}]
        spec["prompt_field"] = "messages"
        logprobs, max_tokens = body.get("top_logprobs", 0) if body.get("logprobs") else None, None
    else:
        prompts = body["prompt"]
        prompts = prompts if isinstance(prompts, list) and not isinstance(prompts[0], int) else [prompts]
        raw = {"type": "text", "add_special_tokens": body.get("add_special_tokens", True)}
        spec["sources"] = [{**raw, "text": one} if isinstance(one, str) else one for one in prompts]
        logprobs, max_tokens = None if body.get("logprobs") is False else body.get("logprobs"), 16
        spec["echo_logprobs"] = logprobs if body.get("echo") else None
    counts = [spec[name] for name in ("echo_logprobs", "prompt_logprobs") if spec.get(name) is not None]
    structure, spec["field_names"] = _structured_outputs(body)
    spec["params"] = {
        **_pick(body, *SAMPLING, *STOPPING),
        "max_tokens": body.get("max_completion_tokens", body.get("max_tokens", max_tokens)),
        "logit_bias": {int(token): bias for token, bias in body.get("logit_bias", {}).items()} or None,
        "logprobs": logprobs,
        "prompt_logprobs": max(counts, default=None),
        "structured_outputs": structure,
    }
    return spec


def _structured_outputs(body: Json) -> tuple[Json | None, dict[str, str]]:
    """Returns the engine's settings, and the client's name for each."""
    own = _pick(body.get("structured_outputs", {}), *GUIDED, "json_object", "disable_any_whitespace")
    found = [(name, f"structured_outputs.{name}", value) for name, value in own.items()]
    found += [(name, f"guided_{name}", body.get(f"guided_{name}")) for name in GUIDED]
    if (form := body.get("response_format", {})).get("type") in ("json_object", "json_schema"):
        schema = form["json_schema"].get("schema") if form["type"] == "json_schema" else None
        found.append(("json", "response_format.json_schema.schema", schema))
        found.append(("json_object", "response_format", schema is None))
    found = [(name, field, value) for name, field, value in found if value not in (None, False, [])]
    if not (constraint := next((field for name, field, _ in found if name in CONSTRAINTS), None)):
        return None, {}
    names = {f"structured_outputs.{name}": field for name, field, _ in found}
    return {name: value for name, _, value in found}, {**names, "structured_outputs": constraint.partition(".")[0]}


def _pick(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if name in fields}


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("jobs", "0002_add_columns")]
    operations = [migrations.RunPython(convert_rows)]
