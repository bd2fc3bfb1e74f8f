"""vLLM's offline interface. The engine runs in the caller's process, so a script needs no `__main__` guard."""

import logging
import os
import random
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, cast

from engine.chat.messages import Message
from engine.chat.prompts import PromptBuilder
from engine.chat.truncation import Truncation
from engine.checkpoints.local import checkpoint_of
from engine.core import Engine
from engine.grammar.checker import GrammarChecker
from engine.host.progress import ProgressBar
from engine.loader.lora import LoraFinder
from engine.multimodal.layout import PlannedPrompt
from engine.multimodal.parts import offline_parts
from engine.opening import open_engine
from engine.pooling_llm import PoolingMethods
from engine.types.checks import Validator
from engine.types.config import EngineConfig, read_template
from engine.types.errors import InvalidRequest
from engine.types.lora import LoraAdapter, LoRARequest
from engine.types.messages import Delta, EngineRequest
from engine.types.params import PRIORITIES, SamplingParams
from engine.types.results import RequestOutput
from engine.types.vllm_settings import read_settings

PromptLike = str | Sequence[int] | Mapping[str, Any]
Settings = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None

PROMPT_FIELDS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")
MEDIA_AHEAD = 16  # requests whose pixels are made before the engine has encoded them

logger = logging.getLogger(__name__)
_check = Validator(InvalidRequest)


class LLM(PoolingMethods):
    """A model for offline use, with vLLM's `generate` and `chat`, or its `embed`, `classify` and `score`."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """Loads a model, with the fields of `EngineConfig` as `settings`.

        Any other keyword of vLLM's is logged as ignored, or refused if it would change answers.
        """
        settings, notes = read_settings(settings)
        config = EngineConfig(model=os.fspath(model), **settings)
        for note in notes:
            logger.warning("%s", note)
        self.engine = cast(Engine, open_engine(config))  # or a `PoolingEngine`, and then `generate` and `chat` refuse
        super().__init__(self.engine, config.chat_template)
        for notice in filter(None, (self.engine.info.shortened, self.engine.info.unused_towers)):
            logger.warning("%s", notice)
        self._chat_template = config.chat_template
        self._grammars = GrammarChecker()
        self._seeds = random.Random(config.seed)
        self._adapters = LoraFinder(config, self.engine.info)

    @cached_property
    def _prompts(self) -> PromptBuilder:
        self.engine.info.require("generate")
        return PromptBuilder(self.engine.info, self._chat_template)

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Settings = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: Priority = None,
    ) -> list[RequestOutput]:
        """Completes one prompt or several, and returns the results in their order.

        A prompt is text, token ids, or an object with some of `PROMPT_FIELDS`. `tokenization_kwargs` may ask for it
        to be truncated. A lower `priority` starts earlier. `lora_request` is one for all, or one for each.
        """
        given: Any = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if given and isinstance(given[0], Integral):
            given = [given]
        truncation = Truncation.from_kwargs(tokenization_kwargs, self.engine.info.max_model_len)
        planned = [self._build(prompt, truncation) for prompt in given]
        return self._run(planned, sampling_params, priority, lora_request, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Settings = None,
        *,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        priority: Priority = None,
        chat_template: str | None = None,
        parse_reply: bool = False,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them.

        It also takes the options of `PromptBuilder.plan_chat`, such as `tools`. The text is all that the model wrote,
        as in vLLM. `parse_reply`, or a `tool_choice`, takes it apart instead.
        """
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        builder = PromptBuilder(self.engine.info, read_template(chat_template)) if chat_template else self._prompts
        options["truncation"] = Truncation.from_kwargs(tokenization_kwargs, self.engine.info.max_model_len)
        parsed = parse_reply or options.get("tool_choice") is not None
        prompts = [builder.plan_chat(conversation, parse_reply=parsed, **options) for conversation in conversations]
        return self._run(prompts, sampling_params, priority, lora_request, use_tqdm)

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer for this checkpoint, for the script's own use."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast  # slow, and the engine has no use for them

        if (info := self.engine.info).gguf_file and not info.tokenizer_folder:
            checkpoint = checkpoint_of(info)
            parts = {"tokenizer_object": checkpoint.load_tokenizer(), "chat_template": checkpoint.chat_template}
            return PreTrainedTokenizerFast(**parts, **checkpoint.named_tokens)
        return AutoTokenizer.from_pretrained(info.tokenizer_folder or info.folder, trust_remote_code=False)

    def _build(self, prompt: Any, truncation: Truncation | None = None) -> PlannedPrompt:
        """Checks one prompt of `generate` and tokenizes it. Its media aren't decoded yet."""
        given = (
            {k: v for k, v in prompt.items() if v is not None} if isinstance(prompt, Mapping) else {"prompt": prompt}
        )
        for name, value in given.items():
            if name not in PROMPT_FIELDS and (hasattr(value, "ndim") or value):  # an array has no truth value
                raise InvalidRequest(f"A prompt's {name} is not supported.", name)
        prompt, parts = given.get("prompt_token_ids", given.get("prompt")), offline_parts(given.get("multi_modal_data"))
        if isinstance(prompt, str):
            return self._prompts.plan_text(
                prompt, parts=parts, truncation=truncation, mm_processor_kwargs=given.get("mm_processor_kwargs")
            )
        if parts:
            _check.refuse("prompt", prompt, "text, with its media's markers")
        if not isinstance(prompt, list | tuple):
            _check.refuse("prompt", prompt, "text or a list of token ids")
        return PlannedPrompt(self._prompts.from_ids(prompt, truncation))

    def _run(
        self, prompts: list[PlannedPrompt], settings: Settings, priority: Priority, loras: Loras, use_tqdm: bool
    ) -> list[RequestOutput]:
        """Checks all the requests, runs them to their end, and leaves the engine empty whatever happens."""
        self.engine.info.require("generate")
        if not isinstance(settings, Sequence):
            usual = self.engine.info.sampling_defaults.get("max_tokens", SamplingParams.max_tokens)
            settings = [settings or SamplingParams(max_tokens=usual)] * len(prompts)
        if len(settings) != len(prompts):
            message = f"There are {len(prompts)} prompts and {len(settings)} sampling_params."
            raise InvalidRequest(message, "sampling_params")
        priorities = priority if isinstance(priority, Sequence) else [priority or 0] * len(prompts)
        if len(priorities) != len(prompts):
            _check.refuse("priority", priority, f"an integer, or a list with one for each of {len(prompts)} prompts")
        loras = loras if isinstance(loras, list | tuple) else [cast(LoRARequest | None, loras)] * len(prompts)
        if len(loras) != len(prompts):
            raise InvalidRequest(f"There are {len(prompts)} prompts and {len(loras)} lora_request.", "lora_request")
        # All are checked before any is added, so a bad one leaves nothing behind.
        requests = [
            self._request(*each) for each in zip(prompts, settings, priorities, self._adapters.find(loras), strict=True)
        ]
        grammars = [(request.params.structured_outputs, request.prompt.reply) for request in requests]
        replies = {grammar: self._grammars.check(*grammar) for grammar in dict.fromkeys(grammars)}
        prompts = [
            replace(planned, prompt=replace(planned.prompt, reply=replies[grammar]))
            for planned, grammar in zip(prompts, grammars, strict=True)
        ]
        with self._turn, ProgressBar(total=len(requests), desc="Processed prompts", disable=not use_tqdm) as bar:
            try:
                results = self._drain(requests, prompts, bar)
            except BaseException:  # such as Ctrl-C in a notebook, in the middle of a step
                self.engine.reset()
                raise
        return [replace(result, lora_request=lora) for result, lora in zip(results, loras, strict=True)]

    def _request(
        self, planned: PlannedPrompt, params: SamplingParams, priority: int, lora: LoraAdapter | None
    ) -> EngineRequest:
        """Returns the engine's request for a prompt, with its settings checked and its defaults filled in."""
        if not isinstance(params, SamplingParams):
            _check.refuse("sampling_params", params, "a SamplingParams, or a list with one for each prompt")
        _check.integer("priority", priority, *PRIORITIES)
        if params.max_tokens is None:  # offline, that asks for the whole context
            params = replace(params, max_tokens=max(self.engine.info.max_model_len, params.min_tokens))
        if params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(53))
        params = self.engine.info.resolve_params(planned.prompt, params)
        return EngineRequest(str(next(self._ids)), planned.prompt, params, priority=int(priority), lora=lora)

    def _drain(
        self, requests: list[EngineRequest], prompts: list[PlannedPrompt], bar: ProgressBar
    ) -> list[RequestOutput]:
        """Feeds the engine a few requests at a time, and steps it until all have ended."""
        results = {r.id: RequestOutput(r.id, r.prompt.text, list(r.prompt.token_ids), [], 0) for r in requests}
        choices = {request.id: request.params.n for request in requests}
        growing: dict[tuple[str, int], list[Delta]] = {}
        tokens, unsent = 0, deque(sorted(zip(requests, prompts, strict=True), key=lambda pair: pair[0].priority))
        places = 4 * self.engine.info.max_num_seqs  # a request that waits in the engine may hold a compiled grammar
        while unsent or self.engine.has_work:
            while unsent and places and len(self.engine.encoder.jobs) < MEDIA_AHEAD:
                (request, planned), places = unsent.popleft(), places - 1
                self.engine.add(replace(request, prompt=planned.complete()))
            for delta in self.engine.step():
                key, result = (delta.request_id, delta.index), results[delta.request_id]
                growing.setdefault(key, []).append(delta)
                tokens += len(delta.token_ids)
                if delta.finish_reason is None:
                    continue
                if delta.error_param:
                    raise InvalidRequest(delta.error or "", delta.error_param)
                result.add(growing.pop(key))
                if len(result.outputs) == choices[delta.request_id]:
                    places += 1
                    bar.set_postfix_str(f"{tokens} tokens out", refresh=False)
                    bar.update()
        return list(results.values())
