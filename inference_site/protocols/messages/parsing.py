"""Parses a Messages body, by translating it to a chat's."""

from typing import Any

import msgspec

from engine.types import InvalidRequest
from inference_site.protocols.base import Json, ParsedRequest
from inference_site.protocols.fields import ignored_fields
from inference_site.protocols.history import NO_HISTORY, History
from inference_site.protocols.messages.body import (
    ANSWER_FIELDS,
    PROMPT_FIELDS,
    CountTokensRequest,
    MessagesPrompt,
    MessagesRequest,
    OutputConfig,
    ThinkingConfig,
    ThinkingTurns,
    ToolChoiceParam,
    read_request,
)
from inference_site.protocols.messages.turns import PREVIOUS, Turns
from inference_site.protocols.translation import Translation

MODES = {"auto": "auto", "any": "required", "none": "none"}
THINKING_ON = {"enable_thinking": True, "thinking": True}  # what templates call the switch


def parse(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    body, chat = read_request(MessagesRequest, values), Translation("messages")
    for name in ANSWER_FIELDS:
        chat.set(name, values.get(name))
    chat.set("max_tokens", body.max_tokens)
    chat.set("stop", body.stop_sequences or None, "stop_sequences")
    return _parse_prompt(body, values, history, chat)


def parse_count(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    """Parses a `count_tokens` body as a request that would only read its prompt, and keep nothing."""
    chat = Translation("messages")
    chat.set("max_tokens", 0)
    chat.set("store", value=False)
    return _parse_prompt(read_request(CountTokensRequest, values), values, history, chat)


def _parse_prompt(body: Any, values: Json, history: History, chat: Translation) -> ParsedRequest:
    """Adds to the chat all that shapes the prompt, and parses it."""
    turns = _read_turns(body, history)
    for name in PROMPT_FIELDS:
        chat.set(name, values.get(name))
    if body.tool_choice:
        _choose_tools(body.tool_choice, turns, chat)
    state, output = turns.give_to(chat), body.output_config or OutputConfig()
    if output.format and body.output_format:
        raise InvalidRequest("output_format can't be used together with output_config.format.", "output_format")
    if form := output.format or body.output_format:
        field = "output_config.format" if output.format else "output_format"
        chat.set("response_format", {"type": "json_schema", "json_schema": {"schema": form.schema}}, field)
        chat.names["response_format.json_schema"] = field
    chat.set("reasoning_effort", turns.effort or output.effort, "output_config.effort")
    if body.thinking:
        _set_thinking(body.thinking, body.chat_template_kwargs or {}, chat)
    omits = bool(body.thinking and body.thinking.display == "omitted")
    kept = {"thread": msgspec.to_builtins(state), "omits_thinking": omits}
    ignored = [*ignored_fields(body, values), *turns.ignored]
    return chat.parse(values, ignored, reply_fields={name: value for name, value in kept.items() if value})


def _read_turns(body: MessagesPrompt, history: History) -> Turns:
    turns = Turns()
    if body.thread and (body.thread.type == "continue") != (body.thread.previous_message_id is not None):
        raise InvalidRequest(f'{PREVIOUS} goes with the type "continue", which needs it.', PREVIOUS)
    if body.thread and body.thread.previous_message_id is not None:
        turns.inherit(history, body.thread.previous_message_id)
    if body.tools is not None:
        turns.tools.declare(body.tools)
    turns.add_system_prompt(body.system or "")
    for position, turn in enumerate(body.messages):
        turns.add(turn, f"messages[{position}]")
    keeps = [
        edit.keep or ThinkingTurns(1) for edit in (body.context_management and body.context_management.edits) or ()
    ]
    if counts := [keep.value for keep in keeps if isinstance(keep, ThinkingTurns)]:
        turns.clear_thinking(min(counts))
    return turns


def _choose_tools(choice: ToolChoiceParam, turns: Turns, chat: Translation) -> None:
    if choice.type == "tool":
        turns.tools.show(choice.name or "", "tool_choice.name")
    chat.set("tool_choice", MODES.get(choice.type) or {"type": "function", "function": {"name": choice.name}})
    chat.set("parallel_tool_calls", False if choice.disable_parallel_tool_use else None)


def _set_thinking(thinking: ThinkingConfig, template_variables: Json, chat: Translation) -> None:
    if thinking.type in ("disabled", "between_tools"):
        chat.set("reasoning_effort", "none", "thinking")
        return
    if thinking.type == "enabled" and thinking.budget_tokens is None:
        raise InvalidRequest('thinking.budget_tokens is needed with the type "enabled".', "thinking.budget_tokens")
    chat.set("thinking_token_budget", thinking.budget_tokens, "thinking.budget_tokens")
    if not template_variables.keys() & THINKING_ON:
        chat.set("chat_template_kwargs", THINKING_ON | template_variables)
