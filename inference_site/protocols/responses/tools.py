"""Turns a response's tools into a chat's functions, and remembers which tool each function stands for."""

import json
from collections import defaultdict
from typing import Any

import msgspec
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


class Offer(Struct, frozen=True, array_like=True):
    """A tool as a chat's function, with the field that brought it."""

    field: str
    function: Json
    target: Target
    deferred: bool

    @property
    def name(self) -> str:
        return self.function["name"]


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({CUSTOM_ARGUMENT: text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Returns the text that a custom tool was called with, or the arguments themselves if they were cut short."""
    try:
        return str(msgspec.json.decode(arguments)[CUSTOM_ARGUMENT])  # unlike json, it refuses half a character
    except (ValueError, KeyError, TypeError, RecursionError):
        return arguments


class Toolbox:
    """The tools of one request, from its `tools` and from the input items that add more."""

    def __init__(self) -> None:
        self.ignored: list[str] = []
        self._declared: list[Offer] = []
        self._added: dict[str, Offer] = {}  # by name. Each takes the place of any earlier tool of that name

    @property
    def reply_fields(self) -> Json:
        """What the answer's calls are rendered by, and the tools that a later response inherits with these items."""
        targets = {one.name: one.target for one in self._offers() if one.target != Target("function", one.name)}
        return {"targets": targets, "added_tools": list(self._added.values())}

    def declare(self, tools: list[Any] | None) -> None:
        """Takes the body's `tools`."""
        self._declared = self._read(tools, "tools")

    def add(self, tools: list[Any] | None, field: str, *, load: bool = False) -> list[str]:
        """Adds an item's tools, and returns their names. With `load`, a search has found them, so none is deferred."""
        return self._keep(self._read(tools, field, load=load), field)

    def inherit(self, reply_fields: Json, field: str) -> None:
        """Adds the tools that the items of a stored response brought."""
        earlier = msgspec.convert(reply_fields.get("added_tools", []), list[Offer])
        self._keep([msgspec.structs.replace(one, field=field) for one in earlier], field)

    def write(self, chat: Translation, choice: Any) -> None:
        """Sets the chat's `tools` and `tool_choice`.

        A deferred tool stays hidden, if the model can search for it and the choice doesn't require it.
        """
        offers = self._offers()
        can_search = any(one.target.type == SEARCH for one in offers)
        hidden = {one.name for one in offers if one.deferred and can_search}
        if isinstance(choice, dict):
            mode, entries = _read_choice(choice)
            names = [name for name in _chosen_names(entries, offers) if mode != "auto" or name not in hidden]
            hidden -= set(names)
            allowed = [{"type": "function", "function": {"name": name}} for name in names]
            several = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
            choice = several if choice["type"] in ("allowed_tools", "namespace") else allowed[0]
        shown = [one for one in offers if one.name not in hidden]
        chat.set("tools", [{"type": "function", "function": one.function} for one in shown] or None)
        for index, one in enumerate(shown):
            chat.names |= {f"tools[{index}]": one.field, f"tools[{index}].function": one.field}
        chat.set("tool_choice", choice)

    def _offers(self) -> list[Offer]:
        return [*(one for one in self._declared if one.name not in self._added), *self._added.values()]

    def _keep(self, offers: list[Offer], field: str) -> list[str]:
        self._added |= {one.name: one for one in offers}
        _check_count(len(self._added), field)
        return [one.name for one in offers]

    def _read(self, tools: list[Any] | None, field: str, *, load: bool = False) -> list[Offer]:
        offers = []
        for index, given in enumerate(tools or ()):
            tool = read_object(Tool, given, where := f"{field}[{index}]", "tools")
            if tool.type == "namespace":
                namespace = require(tool.name, f"{where}.name")
                for position, member in enumerate(tool.tools or ()):
                    inside = f"{where}.tools[{position}]"
                    offers.append(self._offer(read_object(Tool, member, inside), inside, namespace, load=load))
            else:
                offers.append(self._offer(tool, where, None, load=load))
            _check_count(len(offers), field)
        return offers

    def _offer(self, tool: Tool, field: str, namespace: str | None, *, load: bool) -> Offer:
        function: Json = {"description": tool.description, "parameters": tool.parameters, "strict": tool.strict}
        if tool.type == SEARCH and tool.execution == "client":
            name = SEARCH
            function |= {"description": tool.description or "Finds more tools.", "parameters": tool.parameters or QUERY}
        elif tool.type in ("function", "custom"):
            name = require(tool.name, f"{field}.name")
            function |= self._custom(tool, field) if tool.type == "custom" else {}
        else:
            raise _hosted(tool.type, f"{field}.type")
        given = {key: one for key, one in function.items() if one is not None}
        target, deferred = Target(tool.type, name, namespace), tool.defer_loading and not load
        return Offer(field, {"name": function_name(name, namespace), **given}, target, deferred)

    def _custom(self, tool: Tool, field: str) -> Json:
        """Describes a tool that takes free text. A regex is enforced, and a Lark grammar is only shown to the model."""
        text: Json = {"type": "string"}
        form = tool.format or {}
        if form.get("type") == "grammar" and not isinstance(form.get("definition"), str):
            raise InvalidRequest(f"{field}.format.definition must be text.", f"{field}.format.definition")
        if form.get("type") == "grammar" and form.get("syntax") == "regex":
            text["pattern"] = f"^(?:{form.get('definition')})$"
        elif form.get("type") == "grammar":
            text["description"] = f"Text that follows this grammar:\n{form.get('definition')}"
            self.ignored.append(f"{field}.format")
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return {"parameters": schema, "strict": True}


def _read_choice(choice: Json) -> tuple[Any, list[Any]]:
    """Returns the mode of a `tool_choice` that is an object, and the entries that name its tools."""
    if choice.get("type") != "allowed_tools":
        return "required", [choice]
    if not isinstance(listed := choice.get("tools"), list) or len(listed) > MAX_TOOLS:
        raise InvalidRequest(f"tool_choice.tools must be a list of at most {MAX_TOOLS} tools.", "tool_choice.tools")
    return choice.get("mode") or "auto", listed


def _chosen_names(entries: list[Any], offers: list[Offer]) -> list[str]:
    """Returns each function that these entries name, once. A tool may be named without its namespace."""
    known, by_namespace, by_own_name = {one.name for one in offers}, defaultdict(list), defaultdict(list)
    for one in offers:
        by_namespace[one.target.namespace].append(one.name)
        by_own_name[one.target.name].append(one.name)
    names: dict[str, None] = {}
    for entry in entries:
        tool = read_object(Tool, entry, "tool_choice")
        if tool.type not in ("function", "custom", "namespace", SEARCH):
            raise _hosted(tool.type, "tool_choice")
        name = SEARCH if tool.type == SEARCH else require(tool.name, "tool_choice.name")
        if tool.type == "namespace":
            found = by_namespace[name] or [name]
        elif isinstance(namespace := entry.get("namespace"), str):
            found = [function_name(name, namespace)]
        else:
            found = by_own_name[name] if len(by_own_name[name]) == 1 and name not in known else [name]
        names |= dict.fromkeys(found)
    return list(names)


def _check_count(count: int, field: str) -> None:
    if count > 2 * MAX_TOOLS:  # deferred ones count here, and not in the chat
        raise InvalidRequest(f"A request has at most {MAX_TOOLS} tools, and as many more that are deferred.", field)


def _hosted(kind: str, field: str) -> InvalidRequest:
    message = f"{field} names the tool {kind[:100]!a}, which only OpenAI's service has. Offer it as a function instead."
    return InvalidRequest(message, field, "unsupported_parameter")
