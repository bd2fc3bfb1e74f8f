"""Turns a response's tools into a chat's functions, and remembers which tool each function stands for."""

import json
from typing import Any

from msgspec import Struct

from engine.types import InvalidRequest
from engine.validation import MAX_TOOLS
from inference_site.protocols.base import Json
from inference_site.protocols.responses.body import Tool, read_object, require
from inference_site.protocols.translation import Translation

SEARCH = "tool_search"  # a tool's type, and the name of its function
CUSTOM_ARGUMENT = "input"
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class Target(Struct, frozen=True, array_like=True):
    """The tool that a function stands for."""

    type: str
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({CUSTOM_ARGUMENT: text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Returns the text that a custom tool was called with, or the arguments themselves if they were cut short."""
    try:
        return str(json.loads(arguments)[CUSTOM_ARGUMENT])
    except (ValueError, KeyError, TypeError, RecursionError):
        return arguments


class Toolbox:
    """The tools of one request, from its `tools` and from the input items that add more."""

    def __init__(self) -> None:
        self.targets: dict[str, Target] = {}  # by function name, for those that aren't simply a function of that name
        self.ignored: list[str] = []
        self._functions: list[tuple[str, Json, bool]] = []  # each with its field, and whether it is deferred

    def add(self, tools: list[Any] | None, field: str, *, load: bool = False) -> list[Json]:
        """Adds tools, and returns their functions. With `load`, a search has found them, so none is deferred."""
        start = len(self._functions)
        for index, given in enumerate(tools or ()):
            tool = read_object(Tool, given, where := f"{field}[{index}]", "tools")
            members = [(where, tool)]
            if tool.type == "namespace":
                require(tool.name, f"{where}.name")
                names = (f"{where}.tools[{position}]" for position in range(len(tool.tools or ())))
                members = [(one, read_object(Tool, raw, one)) for one, raw in zip(names, tool.tools or (), strict=True)]
            for name, member in members:
                function = self._function(member, name, tool.name if member is not tool else None)
                self._functions.append((name, function, member.defer_loading and not load))
                if len(self._functions) > 2 * MAX_TOOLS:  # each may be declared, and then loaded
                    raise InvalidRequest(f"A request has at most {MAX_TOOLS} tools.", field)
        return [function for _, function, _ in self._functions[start:]]

    def write(self, chat: Translation, choice: Any) -> None:
        """Sets the chat's `tools` and `tool_choice`. A deferred tool stays hidden, if the model can search for it."""
        can_search = any(target.type == SEARCH for target in self.targets.values())
        shown = [(field, function) for field, function, deferred in self._functions if not (deferred and can_search)]
        chat.set("tools", [{"type": "function", "function": function} for _, function in shown] or None)
        for index, (field, _) in enumerate(shown):
            chat.names |= {f"tools[{index}]": field, f"tools[{index}].function": field}
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = choice.get("tools")
            allowed = [one for tool in listed for one in self._chosen(tool)] if isinstance(listed, list) else listed
            choice = {
                "type": "allowed_tools",
                "allowed_tools": {"mode": choice.get("mode") or "auto", "tools": allowed},
            }
        elif isinstance(choice, dict):
            choice = self._chosen(choice)[0]
        chat.set("tool_choice", choice)

    def _function(self, tool: Tool, field: str, namespace: str | None) -> Json:
        function: Json = {"description": tool.description, "parameters": tool.parameters, "strict": tool.strict}
        if tool.type == SEARCH and tool.execution == "client":
            name = SEARCH
            function |= {"description": tool.description or "Finds more tools.", "parameters": tool.parameters or QUERY}
        elif tool.type in ("function", "custom"):
            name = require(tool.name, f"{field}.name")
            function |= self._custom(tool, field) if tool.type == "custom" else {}
        else:
            raise _hosted(tool.type, f"{field}.type")
        if namespace or tool.type != "function":
            self.targets[function_name(name, namespace)] = Target(tool.type, name, namespace)
        return {"name": function_name(name, namespace)} | {key: one for key, one in function.items() if one is not None}

    def _custom(self, tool: Tool, field: str) -> Json:
        """Describes a tool that takes free text. A regex is enforced, and a Lark grammar is only shown to the model."""
        text: Json = {"type": "string"}
        form = tool.format or {}
        if form.get("type") == "grammar" and form.get("syntax") == "regex":
            text["pattern"] = f"^(?:{form.get('definition')})$"
        elif form.get("type") == "grammar":
            text["description"] = f"Text that follows this grammar:\n{form.get('definition')}"
            self.ignored.append(f"{field}.format")
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return {"parameters": schema, "strict": True}

    def _chosen(self, choice: Any) -> list[Json]:
        """Returns the functions that an entry of `tool_choice` names. A tool may be named without its namespace."""
        tool = read_object(Tool, choice, "tool_choice")
        if tool.type not in ("function", "custom", "namespace", SEARCH):
            raise _hosted(tool.type, "tool_choice")
        name = SEARCH if tool.type == SEARCH else require(tool.name, "tool_choice.name")
        if tool.type == "namespace":
            names = [own for own, target in self.targets.items() if target.namespace == name] or [name]
        elif isinstance(namespace := choice.get("namespace"), str):
            names = [function_name(name, namespace)]
        else:
            inside = [own for own, target in self.targets.items() if target.name == name]
            is_declared = any(function["name"] == name for _, function, _ in self._functions)
            names = inside if len(inside) == 1 and not is_declared else [name]
        return [{"type": "function", "function": {"name": one}} for one in names]


def _hosted(kind: str, field: str) -> InvalidRequest:
    message = f"{field} names the tool {kind[:100]!a}, which only OpenAI's service has. Offer it as a function instead."
    return InvalidRequest(message, field, "unsupported_parameter")
