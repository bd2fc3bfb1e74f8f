"""Keeps track of a conversation's tools. A chat template takes one list, so it gets those in force at the end."""

import json
from collections.abc import Iterable

from engine.types import InvalidRequest
from inference_site.protocols.base import Json
from inference_site.protocols.messages.blocks import ToolParam
from inference_site.protocols.translation import Translation


class Tools:
    """The tools that have been declared, as a chat writes them. Deferred and removed ones are hidden from the model."""

    def __init__(self) -> None:
        self._declared: dict[str, tuple[Json, str]] = {}  # each with its field, by its name
        self._hidden: set[str] = set()

    @property
    def hidden(self) -> list[Json]:
        return [tool for name, (tool, _) in self._declared.items() if name in self._hidden]

    def inherit(self, shown: Iterable[Json], hidden: list[Json], field: str) -> None:
        """Takes over the tools of a thread."""
        self._declared = {tool["function"]["name"]: (tool, field) for tool in (*shown, *hidden)}
        self._hidden = {tool["function"]["name"] for tool in hidden}

    def declare(self, tools: list[ToolParam]) -> None:
        """Takes a body's `tools`, in place of any that were inherited. The same tool twice is one tool."""
        self._declared, self._hidden = {}, set()
        for index, tool in enumerate(tools):
            converted, field = _as_function(tool), f"tools[{index}]"
            if self._declared.setdefault(tool.name, (converted, field))[0] != converted:
                raise InvalidRequest(f"{field}.name is {tool.name}, which another tool has too.", f"{field}.name")
            if tool.defer_loading:
                self._hidden.add(tool.name)

    def add(self, tool: ToolParam, field: str) -> None:
        self._declared[tool.name] = _as_function(tool), field
        self._hidden.discard(tool.name)

    def load(self, name: str) -> None:
        """Shows a deferred tool. An old result may refer to one that the client no longer has, which is no error."""
        self._hidden.discard(name)

    def show(self, name: str, field: str) -> None:
        self._hidden.discard(self._known(name, field))

    def hide(self, name: str, field: str) -> None:
        self._hidden.add(self._known(name, field))

    def give_to(self, chat: Translation) -> None:
        shown = [entry for name, entry in self._declared.items() if name not in self._hidden]
        chat.set("tools", [tool for tool, _ in shown] or None)
        for index, (_, field) in enumerate(shown):
            name = f"tools[{index}]"
            chat.names |= {name: field, f"{name}.function": field}
            chat.names[f"{name}.function.parameters"] = f"{field}.input_schema"

    def _known(self, name: str, field: str) -> str:
        if name not in self._declared:
            raise InvalidRequest(f"{field} must be the name of one of the tools, not {name[:100]!a}.", field)
        return name


def _as_function(tool: ToolParam) -> Json:
    examples = [f"Example input: {json.dumps(one, ensure_ascii=False)}" for one in tool.input_examples or ()]
    description = "\n".join(filter(None, [tool.description, *examples])) or tool.description
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}
