"""The routes that score pairs of texts: Cohere's and Jina's rerank, and vLLM's score."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from engine.types import MAX_COUNT, InvalidRequest, PoolingParams
from inference_site.common.errors import Failure
from inference_site.jobs.models import Request
from inference_site.jobs.pooling import PoolingRequestSpec
from inference_site.protocols import rendering
from inference_site.protocols.base import ApiProtocol, Json, ParsedRequest
from inference_site.protocols.fields import Body, about, only, read_fields, unsupported
from inference_site.protocols.history import NO_HISTORY, History
from inference_site.protocols.pooling.body import A_MODEL, PoolingAnswer, PoolingBody, parse_pooling, refuse_chat
from inference_site.protocols.rendering import ApiObject, Count, Response

PAIR_FIELDS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class ScoredPart(Body, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class TextObject(Body):
    """A text as Cohere and Jina wrap it, in `text`, or as vLLM does, in `content`."""

    text: str | None = None
    content: Annotated[list[ScoredPart], Meta(min_length=1, max_length=1)] | None = None
    image: None = None


Text = str | TextObject
Texts = str | Annotated[list[Text], Meta(min_length=1)]
Kept = Annotated[int, about("Keep only its first so many tokens. 0 keeps all.", ge=0, le=MAX_COUNT)]


class ScoringBody(PoolingBody, kw_only=True):
    """The base of the bodies that score pairs."""

    max_tokens_per_query: Kept = 0
    max_tokens_per_doc: Kept = 0
    instruction: Annotated[str, about("The task, for a reranker whose template has a place for one.")] | None = None
    chat_template_kwargs: Annotated[dict[str, Any], about("Only instruction is read.")] = {}
    add_special_tokens: Annotated[Any, only(True)] = None


class RerankRequest(ScoringBody, kw_only=True):
    """A query, and the documents to put in order of relevance to it."""

    query: Text
    documents: Texts
    top_n: Annotated[int, about("How many of the best to give. 0 gives all.", ge=0, le=2**63 - 1)] = 0
    return_documents: bool = True
    top_k: Annotated[Any, only(instead="Use top_n instead.")] = None
    rank_fields: Annotated[Any, only(["text"], [], instead="Join the fields into one text.")] = None
    max_chunks_per_doc: Annotated[Any, only(1, instead="Split long documents, or truncate them.")] = None


class ScoreRequest(ScoringBody, kw_only=True):
    """Pairs to score: one query with each document, or as many queries as documents.

    `text_1` and `data_1` are other names for `queries`, and `items`, `text_2` and `data_2` for `documents`.
    """

    queries: Texts | TextObject | None = None
    documents: Texts | TextObject | None = None
    items: Texts | TextObject | None = None
    text_1: Texts | TextObject | None = None
    text_2: Texts | TextObject | None = None
    data_1: Texts | TextObject | None = None
    data_2: Texts | TextObject | None = None


class RankedDocument(Response):
    text: str


class RerankResult(Response):
    index: Count
    relevance_score: float
    document: RankedDocument | UnsetType = UNSET


class Ranking(PoolingAnswer, tag="list"):
    """The documents, the most relevant first. Those that score the same keep their order."""

    results: list[RerankResult]


class RerankError(rendering.Error):
    """OpenAI's error, with its message also where Jina's and Cohere's clients read it."""

    detail: str
    message: str


class Score(ApiObject, tag="score"):
    index: Count
    score: float


class ScoreList(PoolingAnswer, tag="list"):
    """One score for each pair, in their order."""

    data: list[Score]


def parse_rerank(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    refuse_chat(values)
    body = read_fields(RerankRequest, values)
    reply = {"top_n": body.top_n, "return_documents": body.return_documents}
    return _parse_pairs(body, values, "query", "documents", reply)


def parse_score(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    refuse_chat(values)
    body = read_fields(ScoreRequest, values)
    given = {name for pair in PAIR_FIELDS for name in pair if getattr(body, name) is not None}
    if not (names := next((pair for pair in PAIR_FIELDS if set(pair) == given), None)):
        raise InvalidRequest("Send either queries and documents, or text_1 and text_2.", "queries")
    return _parse_pairs(body, values, *names, {})


def _parse_pairs(body: ScoringBody, values: Json, first: str, second: str, reply_fields: Json) -> ParsedRequest:
    """Builds the spec of a body whose queries and documents are in the fields `first` and `second`."""
    queries, documents = _texts(getattr(body, first), first), _texts(getattr(body, second), second)
    if len(queries) not in (1, len(documents)):
        message = f"{first} has {len(queries)} texts and {second} has {len(documents)}. Send one, or one for each."
        raise InvalidRequest(message, first)
    instruction = body.chat_template_kwargs.get("instruction", body.instruction)
    if body.chat_template_kwargs.keys() - {"instruction"} or not isinstance(instruction, str | None):
        raise unsupported("chat_template_kwargs", "It may hold only instruction, which is text.")
    pooling = PoolingRequestSpec(
        task="score",
        inputs=list(documents),
        queries=queries,
        params=PoolingParams(use_activation=body.use_activation),
        instruction=instruction,
        max_tokens_per_query=body.max_tokens_per_query or None,
        max_tokens_per_doc=body.max_tokens_per_doc or None,
    )
    return parse_pooling(body, values, pooling, second, reply_fields=reply_fields)


def _texts(given: Any, field: str) -> list[str]:
    if not isinstance(given, list):
        return [_text(given, field)]
    return [_text(one, f"{field}[{index}]") for index, one in enumerate(given)]


def _text(given: Text | None, field: str) -> str:
    if isinstance(given, str):
        return given
    if given and given.content and given.text is None:
        return given.content[0].text
    if given and given.text is not None and given.content is None:
        return given.text
    raise InvalidRequest(f'{field} must be text, or an object such as {{"text": "…"}}.', field)


def render_ranking(request: Request) -> Ranking:
    asked, texts = request.spec.reply_fields, request.spec.pooling.inputs
    ranked = sorted(enumerate(score for (score,) in request.pooled.vectors()), key=lambda pair: -pair[1])
    results = [
        RerankResult(index, score, RankedDocument(texts[index]) if asked["return_documents"] else UNSET)
        for index, score in ranked[: asked["top_n"] or None]
    ]
    return Ranking.of(request, results)


def render_scores(request: Request) -> ScoreList:
    return ScoreList.of(request, [Score(index, score) for index, (score,) in enumerate(request.pooled.vectors())])


def render_error(failure: Failure) -> RerankError:
    return RerankError(rendering.render_error(failure).error, failure.message, failure.message)


RERANK = ApiProtocol(
    kind="rerank",
    path="/v1/rerank",
    other_paths=("/v2/rerank", "/rerank"),
    id_prefix="rerank-",
    parse=parse_rerank,
    render=render_ranking,
    error=render_error,
    summary="Rank documents by relevance to a query",
    example={"model": A_MODEL, "query": "Where is Paris?", "documents": ["Paris is in France.", "Cats sleep a lot."]},
    body_type=RerankRequest,
    response_type=Ranking,
    error_type=RerankError,
)

SCORE = ApiProtocol(
    kind="score",
    path="/v1/score",
    other_paths=("/score",),
    id_prefix="score-",
    parse=parse_score,
    render=render_scores,
    error=rendering.render_error,
    summary="Score pairs of texts",
    example={"model": A_MODEL, "queries": "Where is Paris?", "documents": ["Paris is in France."]},
    body_type=ScoreRequest,
    response_type=ScoreList,
    error_type=rendering.Error,
)
