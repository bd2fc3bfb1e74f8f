"""The messages, content blocks and tools that Anthropic's clients send. A type that isn't here is refused by name."""

from typing import Annotated, Literal

from msgspec import Meta

from engine.validation import MAX_NAME, NAME
from inference_site.protocols.base import Json
from inference_site.protocols.fields import Body, about

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class TextBlockParam(Body, tag="text"):
    text: str


class Base64Source(Body, tag="base64"):
    data: str
    media_type: Annotated[str, about("The bytes themselves decide.")] | None = None


class UrlSource(Body, tag="url"):
    url: str


class FileSource(Body, tag="file"):
    file_id: str


class ImageTransformations(Body):
    oversized_image: Literal["downsize"] | None = None


class ImageBlockParam(Body, tag="image"):
    source: Base64Source | UrlSource | FileSource
    transformations: ImageTransformations | None = None


class PlainTextSource(Body, tag="text"):
    data: str


class ContentSource(Body, tag="content"):
    content: str | list[TextBlockParam | ImageBlockParam]


class CitationsConfig(Body):
    """Answers have no citations, so asking for them is listed as ignored."""

    enabled: bool | None = None


class DocumentBlockParam(Body, tag="document"):
    source: PlainTextSource | ContentSource
    title: str | None = None
    context: str | None = None
    citations: CitationsConfig | None = None


class SearchResultBlockParam(Body, tag="search_result"):
    content: list[TextBlockParam]
    source: str
    title: str
    citations: CitationsConfig | None = None


class ToolReferenceBlockParam(Body, tag="tool_reference"):
    tool_name: str


InputBlock = TextBlockParam | ImageBlockParam | DocumentBlockParam | SearchResultBlockParam


class ToolResultBlockParam(Body, tag="tool_result"):
    tool_use_id: str
    content: str | list[InputBlock | ToolReferenceBlockParam] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class ToolUseBlockParam(Body, tag="tool_use"):
    id: str
    name: str
    input: Json | None = None


class ThinkingBlockParam(Body, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingBlockParam(Body, tag="redacted_thinking"):
    """Another model's encrypted thinking, which is left out of the prompt."""


class ToolParam(Body, kw_only=True):
    """A tool that the client runs. Those that Anthropic defines have another type."""

    type: Literal["custom"] | None = None
    name: Annotated[str, Meta(pattern=f"^{NAME}{{1,{MAX_NAME}}}$")]
    input_schema: Json
    description: str | None = None
    input_examples: list[Json] | None = None
    strict: Annotated[bool, about("Enforce the schema even when the call isn't required.")] | None = None
    defer_loading: Annotated[bool, about("Hide it until a message refers to it.")] | None = None
    allowed_callers: list[Literal["direct"]] | None = None


class NamedTool(Body, tag="tool_reference"):
    name: str


class InlineTool(Body, tag="tool_definition"):
    definition: ToolParam


class ToolAdditionBlockParam(Body, tag="tool_addition"):
    tool: NamedTool | InlineTool


class ToolRemovalBlockParam(Body, tag="tool_removal"):
    tool: NamedTool


class TurnConfig(Body):
    effort: Effort | None = None


class UserTurn(Body, tag_field="role", tag="user"):
    content: str | list[InputBlock | ToolResultBlockParam]


class AssistantTurn(Body, tag_field="role", tag="assistant"):
    """What the model said. If it is the last message, the answer carries on from its text."""

    content: str | list[InputBlock | ThinkingBlockParam | RedactedThinkingBlockParam | ToolUseBlockParam]


class SystemTurn(Body, tag_field="role", tag="system"):
    content: str | list[TextBlockParam | ToolAdditionBlockParam | ToolRemovalBlockParam] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


Turn = UserTurn | AssistantTurn | SystemTurn
