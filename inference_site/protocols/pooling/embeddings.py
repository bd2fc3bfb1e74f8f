"""OpenAI's embeddings, with vLLM's extensions."""

import struct
from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from engine.types import MAX_COUNT
from inference_site.jobs.models import Request
from inference_site.jobs.pooling import Pooled
from inference_site.protocols import rendering
from inference_site.protocols.base import ApiProtocol, Json, ParsedRequest
from inference_site.protocols.fields import UnsupportedFlag, about, only, read_fields
from inference_site.protocols.history import NO_HISTORY, History
from inference_site.protocols.pooling.body import (
    A_MODEL,
    InputBody,
    PoolingAnswer,
    parse_pooling,
    read_inputs,
    refuse_chat,
)
from inference_site.protocols.rendering import ApiObject, Count

USUAL_ENCODING = {"encoding_format": "float", "embed_dtype": "float32", "endianness": "native"}
FLOAT16_OVERFLOW = 65520  # the least that rounds to infinity


class EmbeddingRequest(InputBody, kw_only=True):
    """Texts to embed, and how to write their vectors."""

    dimensions: Annotated[int, about("Keep only the first so many.", ge=1, le=MAX_COUNT)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Annotated[Literal["float32", "float16", "bfloat16"], about("Of base64.")] = "float32"
    endianness: Annotated[Literal["native", "little", "big"], about("Of base64. Native is little.")] = "native"
    output_dimension: Annotated[Any, only(instead="Use dimensions instead.")] = None
    output_dtype: Annotated[Any, only("float")] = None
    embedding_type: Annotated[Any, only("float", ["float"], instead="For base64, use encoding_format.")] = None
    late_chunking: UnsupportedFlag = None


class Embedding(ApiObject, tag="embedding"):
    index: Count
    embedding: list[float] | str


class EmbeddingList(PoolingAnswer, tag="list"):
    """One vector for each input, in their order."""

    data: list[Embedding]


def parse(values: Json, history: History = NO_HISTORY) -> ParsedRequest:
    refuse_chat(values)
    body = read_fields(EmbeddingRequest, values)
    encoding = {name: getattr(body, name) for name, usual in USUAL_ENCODING.items() if getattr(body, name) != usual}
    names = {"prompt_name": "input_type"} if body.prompt_name is None and body.input_type is not None else {}
    pooling = read_inputs("embed", body, body.dimensions)
    return parse_pooling(body, values, pooling, "input", reply_fields=encoding, field_names=names)


def render(request: Request) -> EmbeddingList:
    encoding = USUAL_ENCODING | request.spec.reply_fields
    vectors: Iterator[Any]
    if encoding["encoding_format"] == "float":  # each is written at once, since Python's floats take 32 bytes apiece
        vectors = (msgspec.Raw(msgspec.json.encode(vector)) for vector in request.pooled.vectors())
    else:
        packed = _packed(request.pooled, encoding["embed_dtype"], ">" if encoding["endianness"] == "big" else "<")
        vectors = (b64encode(row).decode() for row in packed)
    return EmbeddingList.of(request, [Embedding(index, vector) for index, vector in enumerate(vectors)])


def _packed(pooled: Pooled, dtype: str, order: str) -> Iterator[bytes]:
    """Yields each vector's bytes in this type and byte order, rounded to the nearest, and ties to even."""
    width = pooled.width
    if dtype == "bfloat16":
        for bits in struct.iter_unpack(f"<{width}I", pooled.data):
            yield struct.pack(f"{order}{width}H", *((one + 0x7FFF + (one >> 16 & 1)) >> 16 for one in bits))
    elif dtype == "float16":
        for vector in pooled.vectors():
            fitted = (one if abs(one) < FLOAT16_OVERFLOW else one * float("inf") for one in vector)
            yield struct.pack(f"{order}{width}e", *fitted)
    elif order == ">":
        yield from (struct.pack(f">{width}f", *vector) for vector in pooled.vectors())
    else:
        yield from pooled.rows()


PROTOCOL = ApiProtocol(
    kind="embedding",
    path="/v1/embeddings",
    id_prefix="embd-",
    parse=parse,
    render=render,
    error=rendering.render_error,
    summary="Embed texts",
    example={"model": A_MODEL, "input": ["The first passage.", "The second passage."]},
    body_type=EmbeddingRequest,
    response_type=EmbeddingList,
    error_type=rendering.Error,
)
