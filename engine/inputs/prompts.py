"""Builds prompts from text, ids or a conversation. Nothing is ever cut to fit. Safe to share between threads."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from engine.checkpoint import Checkpoint
from engine.checks import Check
from engine.errors import InvalidRequest
from engine.info import ModelInfo
from engine.inputs.chat import Message, check_messages, for_template
from engine.inputs.literals import Literals, encode
from engine.inputs.template import compile_template
from engine.messages import Prompt

_check = Check(InvalidRequest)


class PromptBuilder:
    def __init__(self, info: ModelInfo, chat_template: str | None = None) -> None:
        checkpoint = Checkpoint(Path(info.folder))
        self._info = info
        self._tokenizer = checkpoint.load_tokenizer()
        self._literals = Literals(self._tokenizer)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()), default=0)
        self._named_tokens = checkpoint.named_tokens
        source = chat_template or checkpoint.chat_template
        self._template = compile_template(source) if source else None
        self._knows_developer = "developer" in (source or "")

    def from_ids(self, token_ids: Iterable[int]) -> Prompt:
        ids = tuple(token_ids)
        if not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, ids))):
            _check.refuse("prompt", ids, "a list of integer token ids")
        return Prompt(tuple(map(int, ids)))

    def from_text(self, text: str, *, add_special_tokens: bool = True) -> Prompt:
        """The text is the caller's own template, so control tokens in it are parsed."""
        self._check_text(text, "prompt")
        return Prompt(tuple(encode(self._tokenizer, text, add_special_tokens=add_special_tokens)), text)

    def from_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        check_messages(messages)
        if self._template is None:
            message = "This model has no chat template. Send it completions, or give it one with --chat-template."
            raise InvalidRequest(message, "messages")
        own = {
            "messages": for_template(messages, knows_developer=self._knows_developer),
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        if taken := own.keys() & (chat_template_kwargs or {}):
            raise InvalidRequest(f"chat_template_kwargs can't set {min(taken)}.", "chat_template_kwargs")
        try:
            variables = self._literals.hide({**(chat_template_kwargs or {}), **own})
            rendered = self._template.render(self._named_tokens | variables)
        except Exception as error:  # a template is a program, and odd messages can fail it in any way
            raise InvalidRequest(f"The model's chat template refused these messages: {error}", "messages") from error
        text = self._literals.reveal(rendered)
        self._check_text(text, "messages")
        return Prompt(tuple(self._literals.encode(rendered)), text)

    def _check_text(self, text: str, field: str) -> None:
        if not self._longest_token:
            raise InvalidRequest("This checkpoint has no tokenizer.json, so it takes only token ids.", field)
        # Refuse what can't fit without spending seconds on tokenizing it.
        if (fewest := len(text) // self._longest_token) > self._info.max_model_len:
            raise self._info.too_long(f"{len(text)} characters, at least {fewest} tokens", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"{field} holds {text[error.start]!a}, half of a surrogate pair. Send whole characters."
            raise InvalidRequest(message, field) from error
