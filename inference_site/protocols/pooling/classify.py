"""vLLM's /classify, which gives the probability of each of a model's labels."""

from inference_site.jobs.models import Request
from inference_site.protocols import rendering
from inference_site.protocols.base import ApiProtocol, Json, ParsedRequest
from inference_site.protocols.fields import read_fields
from inference_site.protocols.history import NO_HISTORY, History
from inference_site.protocols.pooling.body import (
    A_MODEL,
    InputBody,
    PoolingAnswer,
    parse_pooling,
    read_inputs,
    refuse_chat,
)
from inference_site.protocols.rendering import Count, Response


class ClassificationRequest(InputBody, kw_only=True):
    """Texts to classify."""


class Classification(Response):
    index: Count
    label: str | None
    probs: list[float]
    num_classes: Count


class ClassificationList(PoolingAnswer, tag="list"):
    """The likeliest label of each input, and the probabilities of all labels."""

    data: list[Classification]


def parse(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    refuse_chat(values)
    body = read_fields(ClassificationRequest, values)
    return parse_pooling(body, values, read_inputs("classify", body), "input")


def render(request: Request) -> ClassificationList:
    labels, data = request.pooled.labels, []
    for index, probs in enumerate(request.pooled.vectors()):
        label = labels[probs.index(max(probs))] if labels else None
        data.append(Classification(index, label, list(probs), len(probs)))
    return ClassificationList.of(request, data)


PROTOCOL = ApiProtocol(
    kind="classification",
    path="/classify",
    id_prefix="classify-",
    parse=parse,
    render=render,
    error=rendering.render_error,
    summary="Classify texts",
    example={"model": A_MODEL, "input": ["What a fine day."]},
    body_type=ClassificationRequest,
    response_type=ClassificationList,
    error_type=rendering.Error,
)
