"""Builds prompts from text, token ids or a chat. One that is too long is refused, unless it is to be truncated."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from engine.chat.effort import EFFORTS, EffortSettings
from engine.chat.history import parse_arguments
from engine.chat.messages import Message, check_messages, final_text
from engine.chat.normalizer import HistoryNormalizer
from engine.chat.renderer import ChatRenderer
from engine.chat.spellings import respell_messages
from engine.chat.tool_format import ToolFormatDetector
from engine.chat.truncation import Truncation, Truncator
from engine.checkpoints.local import checkpoint_of
from engine.grammar.tools import read_tools
from engine.models.vision import open_vision
from engine.multimodal.escaping import SpecialTokenEscaper
from engine.multimodal.layout import MediaLayout, PlannedPrompt, Reader, check_counts, read_source
from engine.multimodal.parts import MediaPart, media_parts
from engine.multimodal.processor import Options, Processor, given_options
from engine.types.checks import Validator
from engine.types.errors import InvalidRequest
from engine.types.info import ModelInfo
from engine.types.messages import Prompt

ALWAYS_THINKING = ("glm4v",)  # families that think although their template doesn't show it

_check = Validator(InvalidRequest)


class PromptBuilder:
    """Builds one model's prompts with its tokenizer, template and media processor. Safe to share between threads."""

    def __init__(self, info: ModelInfo, chat_template: str | None = None) -> None:
        checkpoint = checkpoint_of(info)
        tokenizer = checkpoint.load_tokenizer()
        vision = open_vision(checkpoint, info.family, {"image": 0, "video": 0} | info.media_limits)
        self._info = info
        self._tokenizer = tokenizer
        self._processor = vision.processor if vision else Processor(checkpoint, {})
        self._escaper = SpecialTokenEscaper(tokenizer, self._processor.markers)
        self._layout = MediaLayout(self._processor, self._escaper)
        self._truncator = Truncator(tokenizer, self._escaper)
        self._longest_token = max(map(len, tokenizer.get_vocab()), default=0)
        source, defaults = chat_template or checkpoint.chat_template, self._processor.template_defaults
        variables = {**checkpoint.named_tokens, **defaults}
        self._chat: tuple[ChatRenderer, ToolFormatDetector, HistoryNormalizer] | None = None
        self._effort: EffortSettings | None = None
        self.tokenizer_info = checkpoint.tokenizer_info | {"chat_template": source}
        if source:
            renderer = ChatRenderer(source, variables, self._processor.placeholders, self._escaper)
            always_thinks = info.family in ALWAYS_THINKING
            detector = ToolFormatDetector(source, renderer.render_unescaped, always_thinks=always_thinks)
            self._chat = renderer, detector, HistoryNormalizer(source, renderer.render)
            self._effort = EffortSettings(source, renderer.render_unescaped)

    def to_text(self, token_ids: Sequence[int], field: str = "tokens") -> str:
        """Decodes token ids, special tokens included. `field` is the name that an error gives them."""
        self._info.check_ids(field, token_ids, self._info.added_tokens)
        return self._tokenizer.decode(token_ids, skip_special_tokens=False)

    def to_pieces(self, token_ids: Iterable[int]) -> list[str]:
        """Returns each token's string as the vocabulary writes it, or "" for an id that it lacks."""
        return [self._tokenizer.id_to_token(token) or "" for token in token_ids]

    def text_span(self, prompt: Prompt, truncation: Truncation) -> range:
        """Returns which tokens of a truncated text's prompt are the text's own, and not added by the tokenizer."""
        head, tail = self._truncator.added(truncation)
        return range(head, len(prompt.token_ids) - tail)

    def from_ids(self, token_ids: Iterable[int], truncation: Truncation | None = None) -> Prompt:
        ids = tuple(token_ids)
        if not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, ids))):
            _check.refuse("prompt", ids, "a list of integer token ids")
        kept = truncation.span(0, len(ids)) if truncation else range(len(ids))
        return Prompt(tuple(map(int, ids[kept.start : kept.stop])))

    def from_text(self, text: str, **options: Any) -> Prompt:
        return self.plan_text(text, **options).complete()

    def from_chat(self, messages: Sequence[Message], **options: Any) -> Prompt:
        return self.plan_chat(messages, **options).complete()

    def plan_text(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        parts: Sequence[MediaPart] = (),
        mm_processor_kwargs: Options | None = None,
        truncation: Truncation | None = None,
    ) -> PlannedPrompt:
        """Plans a prompt from raw text, leaving its pixels for later.

        The text counts as the caller's own template, so special tokens and media markers in it are parsed.
        """
        check_counts(parts, self._info)
        return self._plan(text, parts, mm_processor_kwargs, "prompt", special=add_special_tokens, truncation=truncation)

    def plan_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        parse_reply: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Options | None = None,
        media_io_kwargs: Options | None = None,
        reasoning_effort: str | None = None,
        verbosity: str | None = None,
        add_special_tokens: bool = False,
        truncation: Truncation | None = None,
        read: Reader = read_source,
        cache_salt: str = "",
    ) -> PlannedPrompt:
        """Plans a prompt from a chat, leaving its pixels for later.

        `read` gives a media part's bytes. It is called once for each part, in order, and only after every check that
        needs no media. `continue_final_message` overrides `add_generation_prompt`. With `parse_reply`, the prompt
        carries the format by which thinking and tool calls are parsed out of the answer.
        """
        self._info.require("generate")
        check_messages(messages := respell_messages(messages))
        check_counts(parts := list(media_parts(messages, media_io_kwargs)), self._info)
        if self._chat is None:
            message = "This model has no chat template. Send it completions, or give it one with --chat-template."
            raise InvalidRequest(message, "messages")
        (renderer, detector, normalizer), toolset = self._chat, read_tools(tools, tool_choice, parallel_tool_calls)
        continued = final_text(messages) if continue_final_message else None
        sent = parse_arguments(messages)
        adapted, definitions = detector.adapt(sent, toolset, parsed=parse_reply)
        reserved = {"tools": definitions, "add_generation_prompt": add_generation_prompt and not continue_final_message}
        if taken := {"messages", *reserved} & (chat_template_kwargs or {}).keys():
            raise InvalidRequest(f"chat_template_kwargs can't set {min(taken)}.", "chat_template_kwargs")
        defaults, given = self._info.chat_template_kwargs, chat_template_kwargs or {}
        given = {name: value for name, value in given.items() if value is not None or name not in defaults}
        asked = self._settings(reasoning_effort, verbosity, given)
        variables = {**defaults, **asked["reasoning_effort"], **asked["verbosity"], **given, **reserved}
        normalize = partial(normalizer.normalize, variables=variables, sent=sent)
        if continue_final_message:
            text = renderer.render_continuation(adapted, variables, normalize)
        else:
            text = renderer.render(normalize(adapted), variables)
        planned = self._plan(
            self._processor.before_chat + text,
            parts,
            mm_processor_kwargs,
            "messages",
            special=add_special_tokens or self._processor.chat_adds_special_tokens,
            truncation=truncation,
            read=read,
            salt=cache_salt,
        )
        reply = detector.reply_format(planned.prompt.text or "", continued, toolset) if parse_reply else None
        return replace(planned, prompt=replace(planned.prompt, reply=reply))

    def ignored_settings(self, reasoning_effort: str | None, verbosity: str | None) -> list[str]:
        """Returns the names of those of the two settings that are set, and that the template has no place for."""
        asked = {"reasoning_effort": reasoning_effort, "verbosity": verbosity}
        found = self._settings(reasoning_effort, verbosity, {})
        return [name for name, value in asked.items() if value and not found[name]]

    def _settings(self, effort: str | None, verbosity: str | None, given: Mapping[str, Any]) -> dict[str, Options]:
        """Returns the template's variables for each of the two settings. `given` are the caller's own variables."""
        if effort is not None:
            _check.choice("reasoning_effort", effort, EFFORTS)
        takes_verbosity = verbosity and self._effort and self._effort.takes_verbosity
        return {
            "reasoning_effort": self._effort.variables(effort, given) if effort and self._effort else {},
            "verbosity": {"verbosity": verbosity} if takes_verbosity else {},
        }

    def _plan(
        self,
        rendered: str,
        parts: Sequence[MediaPart],
        kwargs: Any,
        field: str,
        *,
        special: bool,
        truncation: Truncation | None,
        read: Reader = read_source,
        salt: str = "",
    ) -> PlannedPrompt:
        """Tokenizes rendered text with its media. `kwargs` are the request's `mm_processor_kwargs`."""
        kwargs = {**given_options(self._info.mm_processor_kwargs if parts else None), **given_options(kwargs)}
        options, text = self._processor.read_options(kwargs), self._escaper.unescape(rendered)
        self._check_text(text, field, whole=truncation is None)
        arranged = self._layout.arrange(rendered, parts, options, read, field)
        if special and not text.startswith(self._processor.first_token):
            arranged.insert(0, self._processor.first_token)
        if truncation:
            arranged = self._truncator.shorten(arranged, truncation)
        limit = self._info.max_model_len  # far more placeholders than this are refused without laying them out
        if (slots := sum(one.plan.slots for one in arranged if not isinstance(one, str))) > 8 * limit:
            raise self._info.too_long(f"{slots} tokens of media alone", field, media=True)
        planned = self._layout.build(arranged, text, salt, add_special=special)
        if truncation:
            planned = self._truncator.cut(planned, truncation, add_special=special)
        if parts:
            self._info.room_after(planned.prompt, field)
        return planned

    def _check_text(self, text: str, field: str, *, whole: bool) -> None:
        if not self._longest_token:
            raise InvalidRequest("This checkpoint has no tokenizer.json, so it takes only token ids.", field)
        # Refuse what can't fit without spending seconds on tokenizing it.
        if whole and (fewest := len(text) // self._longest_token) > self._info.max_model_len:
            raise self._info.too_long(f"{len(text)} characters, at least {fewest} tokens", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            message = f"{field} holds {text[error.start]!a}, half of a surrogate pair. Send whole characters."
            raise InvalidRequest(message, field) from error
