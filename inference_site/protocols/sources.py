"""What a body's prompts are to be made from: a conversation, text or token ids. None of these checks needs a model."""

from dataclasses import dataclass
from typing import Any

from engine.types import MAX_COUNT, InvalidRequest, Validator
from engine.validation import check_messages, final_text, media_parts, read_tools
from inference_site.protocols.fields import Fields
from inference_site.protocols.unsupported import refuse_unless

MAX_PROMPTS = 1024
MAX_DETOKENIZED = 2**20
ONLY_IN_A_CHAT: dict[str, tuple[Any, ...]] = {
    "mm_processor_kwargs": ({},),
    "tool_choice": ("auto", "none"),
    "continue_final_message": (False,),
}

_check = Validator(InvalidRequest)


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """Under the names that `PromptBuilder.from_chat` takes."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]

    @property
    def begun_answer(self) -> str:
        """The text of a final message that is the assistant's own."""
        last = self.messages[-1]
        content = (last.get("content") or "") if last["role"] == "assistant" else ""
        return content if isinstance(content, str) else "\n".join(p["text"] for p in content if p["type"] == "text")


@dataclass(frozen=True)
class RawText:
    text: str
    add_special_tokens: bool


Source = Conversation | RawText | list[int]


def read_conversation(fields: Fields) -> Conversation:
    check_messages(messages := fields.take("messages"))
    refuse_unless("add_special_tokens", fields.take("add_special_tokens"), (False,))
    chat = Conversation(
        messages=messages,
        tools=fields.take("tools"),
        tool_choice=fields.take("tool_choice"),
        parallel_tool_calls=fields.take("parallel_tool_calls"),
        add_generation_prompt=fields.flag("add_generation_prompt", True),
        continue_final_message=fields.flag("continue_final_message"),
        chat_template_kwargs=fields.mapping("chat_template_kwargs"),
        mm_processor_kwargs=fields.mapping("mm_processor_kwargs"),
    )
    read_tools(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
    if chat.continue_final_message:
        final_text(messages)
    return chat


def read_prompts(fields: Fields) -> list[Source]:
    for name, neutral in ONLY_IN_A_CHAT.items():
        refuse_unless(name, fields.take(name), neutral)
    given = fields.take("prompt")
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequest(f"prompt must be a list of at most {MAX_PROMPTS}. Split the request.", "prompt")
    add_special_tokens = fields.flag("add_special_tokens", True)
    for prompt in prompts:
        if not isinstance(prompt, str) and not _is_token_ids(prompt):
            _check.refuse("prompt", prompt, "text, a list of token ids, or a list of either")
    return [RawText(prompt, add_special_tokens) if isinstance(prompt, str) else prompt for prompt in prompts]


def read_tokenize(fields: Fields) -> tuple[Source, bool]:
    """What to tokenize, and whether its tokens are to be spelled too."""
    refuse_unless("chat_template", fields.take("chat_template"), ())
    spelled = fields.flag("return_token_strs")
    if "messages" not in fields.left_over():
        if not isinstance(text := fields.take("prompt"), str):
            _check.refuse("prompt", text, "text, unless there are messages")
        return RawText(text, fields.flag("add_special_tokens", True)), spelled
    if fields.take("prompt") is not None:
        raise InvalidRequest("Send either prompt or messages, not both.", "prompt")
    chat = read_conversation(fields)
    if part := next(media_parts(chat.messages), None):
        advice = "Send the chat with max_tokens 0, and read usage.prompt_tokens."
        raise InvalidRequest(f"{part.field} isn't text. {advice}", part.field, "unsupported_parameter")
    return chat, spelled


def read_detokenize(fields: Fields) -> list[int]:
    tokens = fields.take("tokens")
    if tokens != [] and not (_is_token_ids(tokens) and len(tokens) <= MAX_DETOKENIZED):
        _check.refuse("tokens", tokens, f"a list of at most {MAX_DETOKENIZED} token ids")
    return tokens


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int} and min(value) >= 0 and max(value) <= MAX_COUNT
