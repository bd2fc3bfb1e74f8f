"""Gives tools to a model whose template has none, by writing them, earlier calls and results as ordinary messages."""

import json

from engine.chat.content import join
from engine.chat.history import SYSTEM_ROLES, History, write_calls_as_text
from engine.grammar.tools import Toolset

# Small models copy whatever tags they are shown, so the instructions end on the call's and never name the result's.
INSTRUCTIONS = """You have access to these functions:
<tools>
{functions}
</tools>

When you need one, your reply MUST be in exactly this format:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
{rule}"""
MAY_CALL = "Call a function if the user's request is about what it does. Otherwise reply in plain sentences."
AFTER_RESULTS = "Answer me with this result, in plain words, unless you need another function."


def rewrite(messages: History, tools: Toolset) -> History:
    """Returns the history with its calls and results as text, and the tools described in the system message."""
    plain = write_calls_as_text(messages, AFTER_RESULTS)
    if not tools.allowed:
        return plain
    first, instructions = plain[0], _instructions(tools)
    if first["role"] in SYSTEM_ROLES:
        return [{**first, "content": join([first["content"], instructions])}, *plain[1:]]
    return [{"role": "system", "content": instructions}, *plain]


def _instructions(tools: Toolset) -> str:
    names = {tool.name for tool in tools.allowed}
    listed = (tool["function"] for tool in tools.shown if tool["function"]["name"] in names)
    rule = "You must call a function now." if tools.must_call else MAY_CALL
    return INSTRUCTIONS.format(functions="\n".join(json.dumps(one, ensure_ascii=False) for one in listed), rule=rule)
