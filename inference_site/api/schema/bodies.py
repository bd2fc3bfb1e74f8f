"""What callers send. A body that fits may still be refused, for what only the model or another field shows."""

from collections.abc import Mapping
from typing import Any

from engine.types import (
    MAX_CHOICES,
    MAX_COUNT,
    MAX_LOGIT_BIASES,
    MAX_LOGPROBS,
    MAX_STOP_LENGTH,
    MAX_STOP_TOKEN_IDS,
    MAX_STOPS,
)
from engine.validation import DETAILS, MAX_MESSAGES, MAX_NAME, MAX_TOOLS, NAME, ROLES
from inference_site.api import batches, files
from inference_site.api.schema.shapes import (
    COUNT,
    FLAG,
    OBJECT,
    TEXT,
    Schema,
    accepted,
    array,
    either,
    integer,
    mapping,
    noted,
    number,
    one_of,
    ref,
)
from inference_site.batches.models import ENDPOINTS
from inference_site.protocols.parsing import MAX_SALT_LENGTH
from inference_site.protocols.sources import MAX_DETOKENIZED, MAX_PROMPTS, ONLY_IN_A_CHAT
from inference_site.protocols.structure import REFUSED
from inference_site.protocols.unsupported import UNSUPPORTED


def _refused(fields: Mapping[str, tuple[Any, ...]]) -> dict[str, Schema]:
    note = "Not supported: any other value is a 400."
    return {name: noted({"enum": list(values) or [None]}, note) for name, values in fields.items()}


def _part(kind: str, content: Schema) -> Schema:
    return accepted(["type", kind], type=one_of(kind), **{kind: content})


MODEL = noted({**TEXT, "minLength": 1}, "A name from /v1/models.")
TOKEN = integer(0, MAX_COUNT)
LIMIT = integer(0, 2**63 - 1)
TOP = integer(0, MAX_LOGPROBS)
IDS = array(TOKEN, minItems=1)
STOP = {**TEXT, "minLength": 1, "maxLength": MAX_STOP_LENGTH}
JSON_SCHEMA = noted(either(OBJECT, TEXT), "A JSON schema. One that can't be enforced is a 400 naming the keyword.")
URL = either(accepted(["url"], url=TEXT, detail=one_of(*DETAILS)), TEXT)
NAMED = accepted(["function"], type=one_of("function"), function=accepted(["name"], name=TEXT))
LIFE = integer(files.SHORTEST_LIFE, files.LONGEST_LIFE)

CONVERSATION = {
    "messages": array(ref("Message"), minItems=1, maxItems=MAX_MESSAGES),
    "tools": array(ref("Tool"), maxItems=MAX_TOOLS),
    "tool_choice": ref("ToolChoice"),
    "parallel_tool_calls": noted(FLAG, "False allows one call at most.", default=True),
    "add_generation_prompt": noted(FLAG, "End the prompt with the start of the assistant's turn.", default=True),
    "continue_final_message": noted(FLAG, "Carry on from the end of the last message."),
    "chat_template_kwargs": noted(OBJECT, "Variables for the chat template, such as enable_thinking."),
    "mm_processor_kwargs": noted(OBJECT, "How pictures and clips are prepared."),
}
GENERATION = {
    "max_tokens": noted(
        LIMIT, "0 only reads the prompt. By default 16, or in a chat the checkpoint's max_new_tokens if it has one."
    ),
    "max_completion_tokens": noted(LIMIT, "Wins over max_tokens."),
    "min_tokens": noted(COUNT, "No ending token comes before this many. At most max_tokens."),
    "ignore_eos": FLAG,
    "n": noted(integer(1, MAX_CHOICES), "Answers for each prompt.", default=1),
    "temperature": noted(number(0, 2), "0 is greedy. This and the next four default to the checkpoint's."),
    "top_p": number(0, 1),
    "top_k": noted(integer(-1, MAX_COUNT), "0 and -1 keep every token."),
    "min_p": number(0, 1),
    "repetition_penalty": number(0.01, 100),
    "presence_penalty": number(-2, 2),
    "frequency_penalty": number(-2, 2),
    "logit_bias": mapping(
        number(-100, 100), propertyNames={"pattern": "^[0-9]{1,10}$"}, maxProperties=MAX_LOGIT_BIASES
    ),
    "seed": integer(-(2**63), 2**63 - 1),
    "stop": either(STOP, array(STOP, maxItems=MAX_STOPS)),
    "stop_token_ids": array(TOKEN, maxItems=MAX_STOP_TOKEN_IDS),
    "include_stop_str_in_output": FLAG,
    "skip_special_tokens": noted(FLAG, "Leave control tokens out of the text.", default=True),
    "response_format": ref("ResponseFormat"),
    "structured_outputs": ref("StructuredOutputs"),
    "guided_json": JSON_SCHEMA,
    "guided_regex": TEXT,
    "guided_choice": array(TEXT),
    "guided_grammar": TEXT,
    "guided_whitespace_pattern": TEXT,
    "echo": noted(FLAG, "Begin a completion with its prompt, and a chat with the assistant's final message."),
    "prompt_logprobs": noted(TOP, "Score each token of the prompt, beside this many of the likeliest."),
    "stream": noted(FLAG, "Answer in server-sent events."),
    "stream_options": accepted(include_usage=FLAG, continuous_usage_stats=FLAG),
    "cache_salt": noted({**TEXT, "maxLength": MAX_SALT_LENGTH}, "Divides this key's prefix cache."),
    "store": noted(FLAG, "False erases the content once it is delivered.", default=True),
    "background": noted(FLAG, "Return the stored request at once, to be polled."),
    "best_of": noted(integer(1, MAX_CHOICES), "Not supported unless it equals n."),
}

BODIES = {
    "Message": accepted(
        ["role"],
        role=one_of(*ROLES),
        content=noted(either(TEXT, array(ref("Part"))), "Only an assistant's may be null."),
        name=TEXT,
        reasoning=TEXT,
        reasoning_content=TEXT,
        tool_calls=array(
            accepted(["function"], id=TEXT, type=TEXT, function=accepted(name=TEXT, arguments=either(TEXT, OBJECT)))
        ),
        tool_call_id=TEXT,
    ),
    "Part": either(
        _part("text", TEXT),
        _part("refusal", TEXT),
        _part("image_url", URL),
        _part("video_url", URL),
        _part("file", accepted(["file_id"], file_id=TEXT)),
    ),
    "Tool": accepted(
        ["function"],
        type=one_of("function"),
        function=accepted(
            ["name"],
            name={**TEXT, "pattern": f"^{NAME}{{1,{MAX_NAME}}}$"},
            description=TEXT,
            parameters=noted(OBJECT, "A JSON schema."),
            strict=noted(FLAG, "Enforce the schema even when the call isn't required."),
        ),
    ),
    "ToolChoice": either(
        one_of("none", "auto", "required"),
        NAMED,
        _part("allowed_tools", accepted(["mode", "tools"], mode=one_of("auto", "required"), tools=array(NAMED))),
    ),
    "ResponseFormat": either(
        accepted(["type"], type=one_of("text", "json_object")),
        _part("json_schema", accepted(name=TEXT, description=TEXT, schema=JSON_SCHEMA, strict=FLAG)),
    ),
    "StructuredOutputs": accepted(
        json=JSON_SCHEMA,
        json_object=FLAG,
        regex=TEXT,
        choice=array(TEXT, minItems=1),
        grammar=noted(TEXT, "GBNF or Lark."),
        disable_any_whitespace=noted(FLAG, "Keep JSON on one line."),
        whitespace_pattern=noted(TEXT, "A regex for what may stand between JSON's tokens."),
        **_refused(REFUSED),
    ),
    "ChatRequest": accepted(
        ["model", "messages"],
        model=MODEL,
        **CONVERSATION,
        logprobs=FLAG,
        top_logprobs=noted(TOP, "Needs logprobs."),
        **GENERATION,
        **_refused({**UNSUPPORTED, "add_special_tokens": (False,)}),
    ),
    "CompletionRequest": accepted(
        ["model", "prompt"],
        model=MODEL,
        prompt=either(TEXT, IDS, array(either(TEXT, IDS), minItems=1, maxItems=MAX_PROMPTS)),
        add_special_tokens=noted(FLAG, "Add the tokenizer's own, such as BOS.", default=True),
        logprobs=either(TOP, {"const": False}),
        **GENERATION,
        **_refused({**UNSUPPORTED, **ONLY_IN_A_CHAT, "top_logprobs": (0,)}),
    ),
    "TokenizeRequest": either(
        accepted(["prompt"], model=MODEL, prompt=TEXT, add_special_tokens=FLAG, return_token_strs=FLAG),
        accepted(["messages"], model=MODEL, **CONVERSATION, return_token_strs=FLAG),
    ),
    "DetokenizeRequest": accepted(["tokens"], model=MODEL, tokens=array(TOKEN, maxItems=MAX_DETOKENIZED)),
    "FileUpload": {
        **OBJECT,
        "required": ["file", "purpose"],
        "properties": {
            "file": {**TEXT, "format": "binary"},
            "purpose": one_of(*files.UPLOADED),
            "expires_after[anchor]": one_of("created_at"),
            "expires_after[seconds]": LIFE,
        },
    },
    "BatchRequest": accepted(
        ["input_file_id", "endpoint"],
        input_file_id=TEXT,
        endpoint=one_of(*ENDPOINTS),
        completion_window={**TEXT, "pattern": f"^{batches.WINDOW.pattern}$", "default": "24h"},
        metadata=mapping(
            {**TEXT, "maxLength": batches.MAX_VALUE},
            propertyNames={"maxLength": batches.MAX_NAME},
            maxProperties=batches.MAX_PAIRS,
        ),
        output_expires_after=accepted(["anchor", "seconds"], anchor=one_of("created_at"), seconds=LIFE),
    ),
}
