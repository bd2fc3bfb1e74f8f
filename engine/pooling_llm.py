"""vLLM's offline `embed`, `classify` and `score`, which `LLM` inherits."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, count, groupby, islice, pairwise
from numbers import Integral
from typing import Any

import numpy as np

from engine.host.progress import ProgressBar
from engine.pooling.builder import PoolingBuilder
from engine.pooling_core import PoolingEngine
from engine.types.checks import Validator
from engine.types.config import read_template
from engine.types.errors import InvalidRequest
from engine.types.info import ModelInfo
from engine.types.pooling import MAX_POOLING_TOKENS, PoolingInputs, PoolingParams, PoolingRequest, Task
from engine.types.pooling_results import ClassificationOutput, EmbeddingOutput, PoolingRequestOutput, ScoringOutput

PromptLike = str | Sequence[int] | Mapping[str, Any]
Settings = PoolingParams | Sequence[PoolingParams] | None
Part = tuple[PoolingInputs, PoolingParams]

INPUTS_A_REQUEST = 512  # the progress bar moves as each ends
OPTIONS = ("truncate_prompt_tokens", "truncation_side")

_check = Validator(InvalidRequest)


class PoolingMethods:
    """The methods of `LLM` for embedders, rerankers and classifiers. Each checks every input before it runs any."""

    def __init__(self, engine: Any, chat_template: str | None) -> None:
        self._info: ModelInfo = engine.info
        self._pooling_engine: PoolingEngine = engine  # or else every method refuses
        self._inputs = PoolingBuilder(engine.info, chat_template)
        self._ids = count()
        self._turn = threading.Lock()

    def embed(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        *,
        use_tqdm: bool = True,
        pooling_params: Settings = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Returns each prompt's vector. `prompt_name` picks one of the checkpoint's prompts, such as "query".

        A prompt is text, token ids with their special tokens, or an object with `prompt` or `prompt_token_ids`.
        """
        options = _options(tokenization_kwargs, truncate_prompt_tokens, "add_special_tokens")
        return self._pool(
            self._parts("embed", prompts, pooling_params, options, prompt_name), EmbeddingOutput, use_tqdm
        )

    def classify(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        *,
        use_tqdm: bool = True,
        pooling_params: Settings = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Returns each prompt's probability for each label."""
        options = _options(tokenization_kwargs, truncate_prompt_tokens, "add_special_tokens")
        return self._pool(self._parts("classify", prompts, pooling_params, options), ClassificationOutput, use_tqdm)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        instruction: str | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores one query against each document, or each query against its own. An embedder gives the cosine."""
        self._info.require("score")
        options = _options(tokenization_kwargs, truncate_prompt_tokens, "max_tokens_per_query", "max_tokens_per_doc")
        builder = PoolingBuilder(self._info, read_template(chat_template)) if chat_template else self._inputs
        queries, documents = ([_unwrapped(one) for one in _listed(given)] for given in (data_1, data_2))
        if len(queries) not in (1, len(documents)):
            message = f"There are {len(queries)} queries and {len(documents)} documents. Give one, or one for each."
            raise InvalidRequest(message, "data_2")
        params, parts = _settings(pooling_params, 1)[0], []
        for start in range(0, len(documents), self._part_size):
            own = slice(start, start + self._part_size)
            asked = queries if len(queries) == 1 else queries[own]
            inputs = builder.from_pairs(asked, documents[own], instruction=instruction, first_index=start, **options)
            parts.append((inputs, params))
        return self._pool(parts, lambda row: ScoringOutput(row[0]), use_tqdm)

    @property
    def _part_size(self) -> int:
        return max(min(INPUTS_A_REQUEST, MAX_POOLING_TOKENS // self._info.max_model_len), 1)

    def _parts(
        self, task: Task, prompts: Any, settings: Settings, options: dict[str, Any], prompt_name: str | None = None
    ) -> list[Part]:
        """Tokenizes prompts, in runs that are of one kind and have the same settings."""
        self._info.require(task)
        given = [_unwrapped(one) for one in _listed(prompts)]
        given = [given] if given and isinstance(given[0], Integral) else given
        entries, parts, done = zip(given, _settings(settings, len(given)), strict=True), [], 0
        for (is_text, params), run in groupby(entries, lambda entry: (isinstance(entry[0], str), entry[1])):
            while own := [prompt for prompt, _ in islice(run, self._part_size)]:
                named = {"field": "prompts", "first_index": done, **options}
                if is_text:
                    inputs = self._inputs.from_texts(task, own, prompt_name=prompt_name, **named)
                else:
                    inputs = self._inputs.from_ids(task, own, **{"add_special_tokens": False, **named})
                parts.append((inputs, params))
                done += len(own)
        return parts

    def _pool(self, parts: list[Part], output: Callable[[list[float]], Any], use_tqdm: bool) -> list[Any]:
        """Runs the parts in order, and leaves the engine empty whatever happens."""
        engine, results = self._pooling_engine, []
        for inputs, params in parts:
            self._info.resolve_pooling(inputs, params)
        total = sum(inputs.count for inputs, _ in parts)
        with self._turn, ProgressBar(total=total, desc="Processed prompts", disable=not use_tqdm) as bar:
            try:
                for inputs, params in parts:
                    engine.add(PoolingRequest("", inputs, params))
                    while not (deltas := engine.step()):
                        pass
                    if deltas[0].error:
                        raise FloatingPointError(deltas[0].error)
                    rows = np.frombuffer(deltas[0].pooled, "<f4").reshape(inputs.count, -1).tolist()
                    for row, ids in zip(rows, _token_ids(inputs), strict=True):
                        results.append(PoolingRequestOutput(str(next(self._ids)), output(row), ids))
                    bar.update(inputs.count)
            finally:
                engine.reset()
        return results


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Mapping) else list(given)


def _unwrapped(prompt: Any) -> Any:
    """Returns the text or the ids of a prompt that is an object."""
    if not isinstance(prompt, Mapping):
        return prompt
    given = {name: value for name, value in prompt.items() if value is not None}
    if others := given.keys() - {"prompt", "prompt_token_ids"}:
        raise InvalidRequest(f"A prompt's {min(others)} is not supported.", min(others))
    return given.get("prompt_token_ids", given.get("prompt"))


def _settings(given: Settings, prompts: int) -> Sequence[PoolingParams]:
    settings = given if isinstance(given, Sequence) else [given or PoolingParams()] * prompts
    if len(settings) != prompts or not all(isinstance(one, PoolingParams) for one in settings):
        _check.refuse("pooling_params", given, "a PoolingParams, or a list with one for each prompt")
    return settings


def _options(kwargs: Mapping[str, Any] | None, truncate_prompt_tokens: int | None, *allowed: str) -> dict[str, Any]:
    """Returns the builder's keywords, from `tokenization_kwargs` in vLLM's spelling or in that of transformers."""
    given = {OPTIONS[0]: truncate_prompt_tokens, **(kwargs or {})}
    if given.pop("truncation", False) not in (False, None, "do_not_truncate"):
        given[OPTIONS[0]] = given.pop("max_length", None) or -1
    given = {name: value for name, value in given.items() if value is not None}
    if others := given.keys() - {*OPTIONS, *allowed}:
        raise InvalidRequest(f"{min(others)} is not supported in tokenization_kwargs.", "tokenization_kwargs")
    return given


def _token_ids(inputs: PoolingInputs) -> Iterator[list[int]]:
    """Yields the tokens behind each row of a result."""
    ids = np.frombuffer(inputs.token_ids, np.int32).tolist()
    each = [ids[start:end] for start, end in pairwise(accumulate(inputs.lengths, initial=0))]
    return (each[first] + each[second] for first, second in inputs.pairs) if inputs.pairs else iter(each)
