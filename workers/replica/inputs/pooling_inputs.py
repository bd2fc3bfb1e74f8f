"""Tokenizes a pooling request's spec, and bounds the size of its result."""

from typing import Any

from engine.prompts import PoolingBuilder
from engine.types import InvalidRequest, ModelInfo, PoolingInputs
from inference_site.jobs.pooling import PoolingRequestSpec
from inference_site.jobs.spec import RequestSpec

MAX_VALUES = 2**23  # of all of a request's vectors, which is 2,048 of 4,096 dimensions


class InputBuilder:
    """Builds the engine's inputs with one replica's tokenizer."""

    def __init__(self, info: ModelInfo, chat_template: str | None) -> None:
        self._info = info
        self._builder = PoolingBuilder(info, chat_template)

    def build(self, spec: RequestSpec) -> PoolingInputs:
        """Returns the inputs of a request that this model can run. Raises `InvalidRequest` for any other."""
        self._info.require(spec.pooling.task if spec.pooling else "generate")
        assert spec.pooling is not None
        self._check_result_size(spec.pooling, spec.prompt_field)
        inputs = self._tokenize(spec, spec.pooling)
        self._info.resolve_pooling(inputs, spec.pooling.params)
        return inputs

    def _tokenize(self, spec: RequestSpec, pooling: PoolingRequestSpec) -> PoolingInputs:
        given: Any = pooling.inputs
        common: dict[str, Any] = {
            "field": spec.prompt_field,
            "truncate_prompt_tokens": spec.truncate_prompt_tokens,
            "truncation_side": spec.truncation_side,
        }
        if pooling.task == "score":
            return self._builder.from_pairs(
                pooling.queries,
                given,
                instruction=pooling.instruction,
                max_tokens_per_query=pooling.max_tokens_per_query,
                max_tokens_per_doc=pooling.max_tokens_per_doc,
                **common,
            )
        if not isinstance(given[0], str):
            return self._builder.from_ids(pooling.task, given, add_special_tokens=pooling.add_special_tokens, **common)
        special = pooling.add_special_tokens is not False
        return self._builder.from_texts(
            pooling.task, given, prompt_name=pooling.prompt_name, add_special_tokens=special, **common
        )

    def _check_result_size(self, pooling: PoolingRequestSpec, field: str) -> None:
        info, count = self._info, len(pooling.inputs)
        asked = min(pooling.params.dimensions or info.dimensions or 1, info.most_dimensions or info.dimensions or 1)
        width = {"embed": asked, "classify": len(info.labels), "score": 1}[pooling.task]
        if count * width > MAX_VALUES:
            message = (
                f"{field} would give {count} vectors of {width} values, and one reply has at most {MAX_VALUES} values. "
                f"Send at most {MAX_VALUES // width} inputs at a time."
            )
            raise InvalidRequest(message, field)
