"""Facts about a loaded model, and the check of a request against them. Loads no torch, so a worker can run it."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from engine.types.errors import InvalidRequest
from engine.types.messages import Prompt
from engine.types.params import ALL_LOGPROBS, USUAL_LOGPROBS, SamplingParams
from engine.types.pooling import MAX_POOLING_INPUTS, PoolingInputs, PoolingParams, Task

SERVED = {"embed": ("embed", "score"), "score": ("score", "classify")}  # by the models that serve more than one task
TASKS = {  # each task: what a model for it is, what it does, and where it is asked for
    "generate": ("a generative model", "generate text", "/v1/chat/completions, or LLM.chat"),
    "embed": ("an embedding model", "make embeddings", "/v1/embeddings, or LLM.embed"),
    "score": ("a reranker", "score pairs of texts", "/v1/rerank, or LLM.score"),
    "classify": ("a classifier", "classify texts", "/classify, or LLM.classify"),
}


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What an engine reports of its loaded model: its identity, limits and defaults."""

    folder: str  # where the checkpoint's files are on this machine
    revision: str | None  # the hub commit; None for a folder
    gguf_file: str = ""  # in that folder, if the model is a GGUF file
    weight_format: str = ""  # as the model check shows it, such as "GGUF Q4_K_M"
    tokenizer_folder: str = ""  # where its tokenizer's files are, if elsewhere
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    fingerprint: str = ""  # of its files, and of the settings that change answers; a worker fills it in
    family: str
    route: str = "own"  # the backend: "own" is our decoder, and "general" is the Transformers backend
    device: str
    vocab_size: int
    added_tokens: int = 0  # ids past the vocabulary, which a prompt may hold
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int
    shortened: str = ""  # a sentence, if memory cut the default context or number of sequences
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]  # for every key of `params.NEUTRAL`, and `max_tokens` if the checkpoint has one
    max_new_tokens: int | None = None  # the operator's limit on every answer
    max_logprobs: int = USUAL_LOGPROBS
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # defaults for a request's own
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)  # likewise
    media_limits: dict[str, int] = field(default_factory=dict)  # the modalities that it takes, and how many of each
    unused_towers: str = ""  # a notice, if the checkpoint has vision or audio towers that aren't run
    task: Task = "generate"
    dimensions: int | None = None  # of an embedding model's vectors, unless a request asks for others
    most_dimensions: int | None = None  # that a request may ask for
    labels: tuple[str, ...] = ()  # of a classifier's or a reranker's outputs
    prompts: dict[str, str] = field(default_factory=dict)  # by name: texts that the checkpoint puts before an input
    default_prompt: str | None = None  # the name of the one for inputs that name none
    truncates: bool = False  # whether an input over the window is cut although its request didn't ask

    def serves(self, task: Task) -> bool:
        """Tells whether the model can do a task. An embedding model scores a pair by its cosine."""
        return task in SERVED.get(self.task, (self.task,))

    def require(self, task: Task, param: str = "model") -> None:
        """Raises `InvalidRequest`, which says what the model is for, unless it can do this task."""
        if not self.serves(task):
            (kind, _, place), (wanted, action, _) = TASKS[self.task], TASKS[task]
            message = f"This model is {kind}, and can't {action}. Use it with {place}, or choose {wanted}."
            raise InvalidRequest(message, param, "wrong_task")

    def resolve_pooling(self, inputs: PoolingInputs, params: PoolingParams) -> PoolingParams:
        """Returns the pooling settings in force. Raises `InvalidRequest` unless the engine can run the request."""
        if self.task == "generate":
            self.require("embed")
        if not 1 <= inputs.count <= MAX_POOLING_INPUTS:
            raise InvalidRequest(f"There must be 1 to {MAX_POOLING_INPUTS} inputs, not {inputs.count}.", "input")
        if params.dimensions is None:
            return replace(params, dimensions=self.dimensions)
        if self.task != "embed":
            raise InvalidRequest(f"dimensions is for embeddings. This model is {TASKS[self.task][0]}.", "dimensions")
        if params.dimensions > (most := self.most_dimensions or self.dimensions or 0):
            message = f"dimensions is {params.dimensions}, and this model's vectors have only {most}."
            raise InvalidRequest(message, "dimensions")
        return params

    def resolve_params(self, prompt: Prompt, params: SamplingParams, prompt_field: str = "prompt") -> SamplingParams:
        """Returns the settings in force: defaults filled in, a seed drawn, and `max_tokens` cut to fit the context.

        Raises `InvalidRequest` unless the engine can run the request. Admitting the result again changes nothing.
        """
        self.require("generate")
        if not prompt.token_ids:
            raise InvalidRequest(f"{prompt_field} is empty: give at least one token.", prompt_field)
        room = self.room_after(prompt, prompt_field, least=params.max_tokens != 0)
        self.check_ids(prompt_field, prompt.token_ids, self.added_tokens)
        unset = {name: value for name, value in self.sampling_defaults.items() if getattr(params, name) is None}
        if "max_tokens" in unset:
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        params = replace(params, **unset, **self._logprob_counts(params))
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids"):
            if ids := getattr(params, name):
                self.check_ids(name, [max(ids)])
        if self.max_new_tokens and params.min_tokens > self.max_new_tokens:
            message = (
                f"min_tokens is {params.min_tokens}, but this model's answers end at {self.max_new_tokens} tokens."
            )
            raise InvalidRequest(message, "min_tokens")
        if params.min_tokens > room:
            message = f"min_tokens is {params.min_tokens}, but the prompt leaves room for only {room} tokens."
            raise InvalidRequest(message, "min_tokens")
        seed = secrets.randbits(53) if params.seed is None else params.seed  # 53 bits survive any JSON reader
        asked = room if params.max_tokens is None else params.max_tokens
        return replace(params, seed=int(seed), max_tokens=min(asked, room, self.max_new_tokens or room))

    def _logprob_counts(self, params: SamplingParams) -> dict[str, Any]:
        """Returns how many top logprobs each of the two settings asks for, or raises `InvalidRequest`."""
        counts = {"logprobs": params.logprobs, "prompt_logprobs": params.prompt_logprobs}
        if params.logprob_token_ids and params.logprobs:
            counts["logprobs"] = 0  # the named ids take the place of the likeliest
        for name, asked in counts.items():
            counts[name] = count = self.vocab_size if asked == ALL_LOGPROBS else asked
            if count and self.max_logprobs != ALL_LOGPROBS and count > self.max_logprobs:
                message = f"{name} asks for {count} tokens, and this model's max_logprobs is {self.max_logprobs}."
                raise InvalidRequest(message, name)
        return counts

    def room_after(self, prompt: Prompt, prompt_field: str, least: int = 1) -> int:
        """Returns how many tokens an answer can have. Raises `InvalidRequest` if that is fewer than `least`.

        A long clip may take up more positions than it has tokens.
        """
        length = len(prompt.token_ids) + max(prompt.position_shift, 0)
        if length + least > self.max_model_len:
            raise self.too_long(f"{length} tokens", prompt_field, media=bool(prompt.media))
        return self.max_model_len - length

    def too_long(self, size: str, prompt_field: str, *, media: bool = False) -> InvalidRequest:
        """Returns the error for a prompt that exceeds the context. `size` is a phrase such as "9000 tokens"."""
        advice = ", or its media with mm_processor_kwargs or a low detail" if media else ""
        message = (  # clients know this error by its words: LangChain by the first five, LiteLLM by the limit's name
            f"The prompt is too long: it has {size}, and this model's maximum context length is "
            f"{self.max_model_len} tokens, including at least one for the answer. Shorten the prompt{advice}."
        )
        return InvalidRequest(message, prompt_field, "context_length_exceeded")

    def check_ids(self, name: str, token_ids: Iterable[int], added: int = 0) -> None:
        """Raises `InvalidRequest` unless each id is in the vocabulary, or among the `added` ids after it."""
        last = self.vocab_size + added - 1
        for token in token_ids:
            if not 0 <= token <= last:
                message = f"{name} holds the token id {token}; this model's ids run from 0 to {last}."
                raise InvalidRequest(message, name)
