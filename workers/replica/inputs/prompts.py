"""Builds the engine's inputs from a request's spec. A later attempt gets the first one's, with the same settings.

An answer belongs to one fingerprint. Under another it starts again, or fails if a client may have seen its beginning.
"""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from msgspec.structs import asdict

from engine.prompts import CheckInterrupted, GrammarChecker, PromptBuilder, Truncation, latest_turns
from engine.types import InvalidRequest, ModelInfo, Prompt
from engine.validation import MediaPart
from inference_site.common.errors import ApiError, Failure
from inference_site.jobs.messaging.rpc import Call, DescribeTokenizer, Detokenize, DetokenizeResponse, TokenizeResponse
from inference_site.jobs.models import Request
from inference_site.jobs.spec import Conversation, RawText, RequestSpec, Source, sent_name
from inference_site.jobs.values import Echo, Input, StoredInputs
from inference_site.registry.models import Replica
from workers.replica.inputs.bounds import within_reply_limit
from workers.replica.sampling_defaults import SamplingDefaults

REPLACED = Failure(503, "model_replaced", "The model was replaced in the middle of this answer.", "model")
ADAPTER_DIGITS = 16  # of an adapter's digest, in a fingerprint
ANSWER_SHARE = 8  # when turns are dropped, an answer of no stated length gets one part in this many of the context

Read = Callable[[MediaPart], bytes]


class _Unread(Exception):
    """Raised when the builder asks for media, which it does only once all its other checks have passed."""


def _unread(part: MediaPart) -> NoReturn:
    raise _Unread


def _may_have_been_seen(row: Request) -> bool:
    """Returns whether a client may have part of an earlier attempt's answer. No output means that its worker died."""
    return row.stream and row.fingerprint is not None and (row.output is None or row.has_begun)


def cache_salt(row: Request) -> str:
    """Returns the salt of a request's cached blocks, which no other key shares."""
    return f"{row.key_id}:{row.spec.cache_salt}"


class Prompts:
    """Builds prompts with one replica's tokenizer and chat template."""

    def __init__(self, replica: Replica, info: ModelInfo, defaults: SamplingDefaults) -> None:
        self.checkpoint = replica.config.model + (f"@{info.revision}" if info.revision else "")
        self.fingerprint = info.fingerprint
        self._info, self._defaults = info, defaults
        self._builder = PromptBuilder(info, replica.config.chat_template)
        self._grammars = GrammarChecker()
        seed = replica.config.seed  # a node's replicas each get their own, or they would repeat each other's samples
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed + (replica.number << 64))

    def check_media(self, row: Request) -> None:
        """Refuses what the model can't take, before anything is fetched or waits its turn."""
        with suppress(_Unread):
            self._build(row, _unread)

    def inputs(self, row: Request, read: Read = _unread) -> list[Input]:
        """Returns each prompt with its settings in force. `read` gives a media part's bytes."""
        if row.spec.pooling:
            self._info.require(row.spec.pooling.task)
        spec, inputs = row.spec, self._restore_or_build(row, read)
        self._note_ignored(row)
        cap = self._info.max_new_tokens
        return [
            Input(item.prompt, item.params, self._echo(spec, source, item.prompt), item.params.max_tokens == cap)
            for source, item in zip(spec.sources, inputs, strict=True)
        ]

    def answer(self, call: Call) -> TokenizeResponse | DetokenizeResponse | dict[str, Any]:
        """Returns the response to an RPC."""
        if isinstance(call, DescribeTokenizer):
            return self._builder.tokenizer_info
        if isinstance(call, Detokenize):
            return DetokenizeResponse(self._builder.to_text(call.tokens))
        ids = list(self._prompt(call.source, _unread, "").token_ids)
        strings = self._builder.to_pieces(ids) if call.return_token_strs else None
        return TokenizeResponse(count=len(ids), max_model_len=self._info.max_model_len, tokens=ids, token_strs=strings)

    def can_resume(self, row: Request) -> bool:
        """Returns whether an earlier attempt was accepted by this very model, so that its answer can be continued."""
        return bool(row.inputs) and row.fingerprint == self.fingerprint_of(row)

    def fingerprint_of(self, row: Request) -> str:
        """Returns the fingerprint of what answers a request: the model's, and then any adapter's digest."""
        return f"{self.fingerprint}+{row.lora.digest[:ADAPTER_DIGITS]}" if row.lora else self.fingerprint

    def checkpoint_of(self, row: Request) -> str:
        """Returns the source and revision of what answers a request."""
        if row.lora is None:
            return self.checkpoint
        return f"{self.checkpoint} + {row.adapter.source}" + (f"@{row.lora.revision}" if row.lora.revision else "")

    def _restore_or_build(self, row: Request, read: Read) -> list[Input]:
        """Returns the stored inputs, or new ones. The row has no pixels, so each attempt builds prompts with media."""
        spec, asked = row.spec, row.spec.params
        stored = row.inputs.restore(asked) if self.can_resume(row) else None
        if stored and not spec.media:
            return stored
        prompts = self._build(row, read)
        if stored and [prompt.token_ids for prompt in prompts] == [item.prompt.token_ids for item in stored]:
            pairs = zip(prompts, stored, strict=True)
            return [Input(replace(item.prompt, media=prompt.media), item.params) for prompt, item in pairs]
        if _may_have_been_seen(row):
            raise ApiError(REPLACED)
        row.output = None
        if unset := {name: value for name, value in self._defaults.values.items() if getattr(asked, name) is None}:
            asked = replace(asked, **unset)
        given = spec.pinned or [(asked.seed, asked.max_tokens)] * len(prompts)
        seeds = row.inputs.seeds if row.inputs else [self._seed(seed) for seed, _ in given]
        each = zip(prompts, seeds, given, strict=True)
        inputs = [Input(prompt, asked.for_prompt(seed, max_tokens)) for prompt, seed, (_, max_tokens) in each]
        try:
            return self._admit(inputs, spec)
        except (InvalidRequest, ApiError):  # its page shows what was refused
            row.inputs = StoredInputs.of_refused(inputs, spec.params, self._info.sampling_defaults | unset)
            row.checkpoint = self.checkpoint_of(row)
            raise

    def _admit(self, inputs: list[Input], spec: RequestSpec) -> list[Input]:
        """Returns the inputs with the settings in force and the reply's grammar, or raises why they can't run."""
        resolve, first = self._info.resolve_params, inputs[0].prompt  # only a lone prompt has tools
        inputs = [Input(item.prompt, resolve(item.prompt, item.params, spec.prompt_field)) for item in inputs]
        inputs = within_reply_limit(inputs, spec)
        try:
            reply = self._grammars.check(spec.params.structured_outputs, first.reply)
        except CheckInterrupted as error:
            raise ApiError(Failure(503, "grammar_check_interrupted", f"{error} Try again.")) from error
        return [Input(replace(first, reply=reply), inputs[0].params), *inputs[1:]]

    def _seed(self, asked: int | None) -> int:
        return self._seeds.getrandbits(53) if asked is None else asked  # 53 bits survive any JSON reader

    def _note_ignored(self, row: Request) -> None:
        """Lists the settings that this model's template has no place for. A replay may bring another model's list."""
        if (chat := row.spec.conversation) and (chat.reasoning_effort or chat.verbosity):
            names = {name: sent_name(name, row.spec.field_names) for name in ("reasoning_effort", "verbosity")}
            ignored = self._builder.ignored_settings(chat.reasoning_effort, chat.verbosity)
            others = [name for name in row.ignored_fields or () if name not in names.values()]
            row.ignored_fields = others + [names[name] for name in ignored]

    def _echo(self, spec: RequestSpec, source: Source, prompt: Prompt) -> Echo | None:
        if not (spec.echo or spec.return_token_ids or spec.return_prompt_text) and spec.prompt_logprobs is None:
            return None
        text = ""
        if spec.echo and isinstance(source, Conversation):
            text = source.prefilled_answer
        elif spec.echo:
            text = self._builder.to_text(prompt.token_ids, "prompt") if prompt.text is None else prompt.text
        ids = list(prompt.token_ids) if spec.return_token_ids else None
        span, truncation = None, self._truncation(spec)
        if truncation and isinstance(source, RawText) and source.add_special_tokens:
            span = self._builder.text_span(prompt, truncation)
        rendered = prompt.text if spec.return_prompt_text else None
        return Echo(text, spec.echo_logprobs, spec.prompt_logprobs, ids, rendered, span)

    def _truncation(self, spec: RequestSpec) -> Truncation | None:
        answers, context = spec.params.max_tokens != 0, self._info.max_model_len
        return Truncation.asked(spec.truncate_prompt_tokens, spec.truncation_side, context, answers=answers)

    def _build(self, row: Request, read: Read) -> list[Prompt]:
        spec = row.spec
        if spec.drops_turns and spec.conversation:
            return [self._from_latest_turns(spec.conversation, spec.params.max_tokens, read, cache_salt(row))]
        truncation = self._truncation(spec)
        return [self._prompt(source, read, cache_salt(row), truncation) for source in spec.sources]

    def _from_latest_turns(self, chat: Conversation, max_tokens: int | None, read: Read, salt: str) -> Prompt:
        """Builds a prompt from the turns that leave room for the answer. A last turn that can't be run is cut."""
        context = self._info.max_model_len

        def plan(messages: Any, truncation: Truncation | None = None) -> Any:
            options = asdict(chat) | {"messages": messages}
            return self._builder.plan_chat(**options, read=read, cache_salt=salt, truncation=truncation)

        def fits(messages: Any, most: int) -> bool:
            try:
                return len(plan(messages).prompt.token_ids) <= most
            except InvalidRequest as error:
                if error.code != "context_length_exceeded":
                    raise
                return False

        most = context - (context // ANSWER_SHARE if max_tokens is None else min(max_tokens, context // 2))
        kept = latest_turns(chat.messages, lambda messages: fits(messages, most))
        return plan(kept, None if fits(kept, context - 1) else Truncation(most)).complete()

    def _prompt(self, source: Source, read: Read, salt: str, truncation: Truncation | None = None) -> Prompt:
        match source:
            case Conversation():
                return self._builder.from_chat(**asdict(source), read=read, cache_salt=salt, truncation=truncation)
            case RawText(text, add_special_tokens):
                return self._builder.from_text(text, add_special_tokens=add_special_tokens, truncation=truncation)
            case _:
                return self._builder.from_ids(source, truncation)
