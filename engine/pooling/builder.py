"""Builds a pooling request's inputs. One that is over the window is refused, unless it is to be truncated."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from numbers import Integral
from typing import NamedTuple

from engine.chat.truncation import FIELD, Truncation
from engine.checkpoints.local import checkpoint_of
from engine.checkpoints.sentence_transformers import Pipeline
from engine.pooling.template import InputTemplate, names_pair_roles
from engine.pooling.tokenizing import BatchTokenizer, Frame, check_texts, keep, share_room
from engine.types.checks import Validator
from engine.types.errors import InvalidRequest
from engine.types.info import ModelInfo
from engine.types.params import MAX_COUNT
from engine.types.pooling import MAX_POOLING_INPUTS, MAX_POOLING_TOKENS, PoolingInputs, Task

DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # names for one thing
MAX_INSTRUCTION = 4096  # characters, which are tokenized again with each query
IDS_REFUSED = (
    "{field} holds token ids, which mean other words to this model unless its own tokenizer made them. Send text: in "
    "LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False. If the ids are this model's, set "
    "add_special_tokens to true or false."
)

_check = Validator(InvalidRequest)


class Tokenized(NamedTuple):
    """One input, with its special tokens."""

    ids: list[int]
    types: bytes = b""
    skipped: int = 0
    is_cut: bool = False
    is_partial: bool = False  # whether its text may not have been read to the end


class PoolingBuilder:
    """Builds one model's inputs with its tokenizer, prompts and template. Safe to share between threads.

    In each method, `truncate_prompt_tokens` and `truncation_side` are vLLM's. An error names an input by `field`,
    and counts from `first_index`.
    """

    def __init__(self, info: ModelInfo, chat_template: str | None = None) -> None:
        self._info, checkpoint = info, checkpoint_of(info)
        if info.task == "generate":  # every method refuses
            return
        pipeline, tokenizer = Pipeline.read(checkpoint), checkpoint.load_tokenizer()
        self._has_tokenizer = checkpoint.has_tokenizer
        self._texts = BatchTokenizer(tokenizer, info.max_model_len, lower_case=pipeline.lower_case)
        self._single, self._pair = Frame.of(tokenizer, 1), Frame.of(tokenizer, 2)
        self._side = "left" if checkpoint.tokenizer_info.get("truncation_side") == "left" else "right"
        self._pools_prompt = not (pooling := pipeline.find("Pooling")) or pooling.config.get("include_prompt", True)
        # A language model's own chat template is no part of an embedder or a reranker, unless its files say so.
        own = checkpoint.chat_template or ""
        self._templates: dict[int, InputTemplate] = {}  # by the number of texts in an input
        if source := chat_template or (own if pipeline.uses_template or names_pair_roles(own) else ""):
            variables = {**checkpoint.named_tokens, **pipeline.template_kwargs, **info.chat_template_kwargs}
            for_pairs = info.task == "score" or (info.task == "classify" and names_pair_roles(source))
            if for_pairs or pipeline.uses_template:
                self._templates[1 + for_pairs] = template = InputTemplate(source, variables, tokenizer, self._texts)
                template.check(1 + for_pairs)

    def from_texts(
        self,
        task: Task,
        texts: Sequence[str],
        *,
        prompt_name: str | None = None,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        truncation_side: str | None = None,
        field: str = "input",
        first_index: int = 0,
    ) -> PoolingInputs:
        """Builds inputs to embed or classify, each after the named prompt, or else the default one."""
        self._info.require(task)
        truncation = self._truncation(truncate_prompt_tokens, truncation_side)
        self._check_texts(texts, field)
        prompt, side = self._prompt(prompt_name), truncation_side or self._side
        return self._pack(self._singles(texts, prompt, truncation, side, add_special_tokens), field, first_index)

    def from_ids(
        self,
        task: Task,
        inputs: Sequence[Sequence[int]],
        *,
        add_special_tokens: bool | None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: str | None = None,
        field: str = "input",
        first_index: int = 0,
    ) -> PoolingInputs:
        """Builds inputs from token ids, which get no prompt. The caller must say whether they need special tokens."""
        self._info.require(task)
        if add_special_tokens is None:
            raise InvalidRequest(IDS_REFUSED.format(field=field), field)
        truncation = self._truncation(truncate_prompt_tokens, truncation_side)
        _check_count(len(inputs), field)
        for ids in inputs:
            kinds = set(map(type, ids)) if isinstance(ids, Iterable) else {type(None)}
            if not all(issubclass(kind, Integral) and kind is not bool for kind in kinds):
                _check.refuse(field, ids, "lists of integer token ids")
            self._info.check_ids(field, [min(ids), max(ids)] if len(ids) else [])
        frame = self._single if add_special_tokens else Frame.bare(1)
        return self._pack((_framed([list(ids)], frame, truncation) for ids in inputs), field, first_index)

    def from_pairs(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        max_tokens_per_query: int | None = None,
        max_tokens_per_doc: int | None = None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: str | None = None,
        field: str = "documents",
        first_index: int = 0,
    ) -> PoolingInputs:
        """Builds inputs that score one query against each document, or each query against its own.

        An `instruction` takes the place of the model's prompt for a query.
        """
        self._info.require("score")
        truncation = self._truncation(truncate_prompt_tokens, truncation_side)
        self._check_texts(queries, "query")
        self._check_texts(documents, field)
        check_texts([instruction or ""], "instruction")
        if len(instruction or "") > MAX_INSTRUCTION:
            _check.refuse("instruction", instruction, f"text of at most {MAX_INSTRUCTION} characters")
        if len(queries) not in (1, len(documents)):
            message = f"There are {len(queries)} queries and {len(documents)} documents. Give one, or one for each."
            raise InvalidRequest(message, field)
        for name, limit in (("max_tokens_per_query", max_tokens_per_query), ("max_tokens_per_doc", max_tokens_per_doc)):
            _check.integer(name, limit or 0, 0, MAX_COUNT)
        limits, side = (max_tokens_per_query or None, max_tokens_per_doc or None), truncation_side or self._side
        if self._info.task == "embed":
            prompt = self._prompt("query") if instruction is None else instruction
            first = self._singles(queries, prompt, truncation, side, most=limits[0])
            second = self._singles(documents, self._prompt("document"), truncation, side, most=limits[1])
            return _with_cosines(self._pack(first, "query", first_index), self._pack(second, field, first_index))
        prompt = self._prompt(None) if instruction is None else instruction
        if template := self._templates.get(2):
            # A query is rendered with each document, so what can never be kept is dropped only once.
            most = min(limits[0] or MAX_COUNT, truncation.tokens) if truncation else limits[0]
            cut = self._texts.cut_all(queries, most, side), self._texts.cut_all(documents, limits[1], side)
            return self._pack(
                (self._rendered(template, pair, prompt, truncation) for pair in _paired(*cut)), field, first_index
            )
        asked = list(self._texts.encode_after(prompt, queries, limits[0], side))
        given = self._texts.encode_after("", documents, limits[1], side)
        framed = (_framed(pair, self._pair, truncation) for pair in _paired(asked, given))
        huge = (any(map(self._texts.is_huge, pair)) for pair in _paired(queries, documents))
        return self._pack(
            (one._replace(is_partial=partial) for one, partial in zip(framed, huge, strict=True)), field, first_index
        )

    def _singles(
        self,
        texts: Sequence[str],
        prompt: str,
        truncation: Truncation | None,
        side: str,
        special: bool = True,
        most: int | None = None,
    ) -> Iterator[Tokenized]:
        """Tokenizes texts after a prompt. Each keeps at `most` so many tokens, beside the prompt's and special ones."""
        if template := self._templates.get(1):
            cut = self._texts.cut_all(texts, most, side)
            yield from (self._rendered(template, [text], prompt, truncation) for text in cut)
            return
        frame, skipped = self._single if special else Frame.bare(1), 0
        if prompt and not self._pools_prompt:
            skipped = len(frame.around[0]) + len(next(self._texts.encode([prompt], side)))
        for text, ids in zip(texts, self._texts.encode_after(prompt, texts, most, side), strict=True):
            one = _framed([ids], frame, truncation)
            yield Tokenized(one.ids, one.types, min(skipped, len(one.ids) - 1), one.is_cut, self._texts.is_huge(text))

    def _rendered(
        self, template: InputTemplate, texts: Sequence[str], prompt: str, truncation: Truncation | None
    ) -> Tokenized:
        ids = template.encode(texts, prompt)
        if not truncation or len(ids) <= truncation.tokens:
            return Tokenized(ids, is_partial=any(len(text) >= self._texts.read_characters for text in texts))
        if len(ids := template.fit(texts, prompt, truncation.tokens, truncation.side)) > truncation.tokens:
            message = (
                f"{truncation.tokens} tokens leave no room for text: the template and instruction take {len(ids)}."
            )
            raise InvalidRequest(message, FIELD)
        return Tokenized(ids, is_cut=True)

    def _pack(self, inputs: Iterable[Tokenized], field: str, first_index: int) -> PoolingInputs:
        """Checks each input's length as it is made, and joins them."""
        ids, types, lengths, skipped, truncated = array("i"), bytearray(), [], [], 0
        for index, one in enumerate(inputs, first_index):
            if not one.ids:
                raise InvalidRequest(f"{field}[{index}] is empty: give at least one token.", field)
            if (length := len(one.ids)) > self._info.max_model_len:
                raise self._too_long(f"{field}[{index}]", f"{'at least ' * one.is_partial}{length}", field)
            if len(ids) + length > MAX_POOLING_TOKENS:
                raise InvalidRequest(f"{field} has over {MAX_POOLING_TOKENS} tokens in all. Send fewer at once.", field)
            ids.fromlist(one.ids)
            types += one.types or bytes(length)
            lengths.append(length)
            skipped.append(one.skipped)
            truncated += one.is_cut
        return PoolingInputs(
            token_ids=ids.tobytes(),
            lengths=tuple(lengths),
            type_ids=bytes(types) if types.count(0) < len(types) else b"",
            skipped=tuple(skipped) if any(skipped) else (),
            truncated=truncated,
        )

    def _too_long(self, name: str, size: str, field: str) -> InvalidRequest:
        message = (  # LiteLLM knows this error by the limit's name
            f"{name} is too long: it has {size} tokens, and this model's maximum context length is "
            f"{self._info.max_model_len} tokens. Split the text, or have it cut: send {FIELD}: -1, or serve the model "
            "with --truncate-inputs."
        )
        return InvalidRequest(message, field, "context_length_exceeded")

    def _truncation(self, tokens: int | None, side: str | None) -> Truncation | None:
        _check.choice("truncation_side", side := side or self._side, ("left", "right"))
        tokens = -1 if tokens is None and self._info.truncates else tokens
        return Truncation.asked(tokens, side, self._info.max_model_len, answers=False)

    def _prompt(self, name: str | None) -> str:
        """Returns a prompt's text. Queries and documents that have none of their own get the default one."""
        prompts = self._info.prompts
        if name is not None:
            _check.choice("prompt_name", name, dict.fromkeys((*prompts, "query", *DOCUMENT_PROMPTS)))
        names = (name, *(DOCUMENT_PROMPTS if name in DOCUMENT_PROMPTS else ()), self._info.default_prompt)
        return next((prompts[one] for one in names if one in prompts), "")

    def _check_texts(self, texts: Sequence[str], field: str) -> None:
        if not self._has_tokenizer:
            raise InvalidRequest("This checkpoint has no tokenizer.json, so it takes only token ids.", field)
        _check_count(len(texts), field)
        check_texts(texts, field)


def _check_count(count: int, field: str) -> None:
    if not 1 <= count <= MAX_POOLING_INPUTS:
        raise InvalidRequest(f"{field} must have 1 to {MAX_POOLING_INPUTS} entries, not {count}.", field)


def _paired(queries: Sequence, documents: Iterable) -> Iterator[tuple]:
    return zip(repeat(queries[0]) if len(queries) == 1 else queries, documents, strict=False)


def _framed(texts: Sequence[list[int]], frame: Frame, truncation: Truncation | None) -> Tokenized:
    """Puts the special tokens around one text or a pair, which is first cut to leave room for them."""
    is_cut = False
    if truncation and sum(map(len, texts)) + frame.size > truncation.tokens:
        if truncation.tokens < frame.size + len(texts):
            _check.refuse(FIELD, truncation.tokens, f"at least {frame.size + len(texts)}, to leave room for text")
        counts, is_cut = share_room([len(ids) for ids in texts], truncation.tokens - frame.size), True
        texts = [keep(ids, count, truncation.side) for ids, count in zip(texts, counts, strict=True)]
    return Tokenized(frame.ids(texts), frame.types(texts) if any(frame.text_types) else b"", is_cut=is_cut)


def _with_cosines(queries: PoolingInputs, documents: PoolingInputs) -> PoolingInputs:
    """Joins two sets of single texts, and asks for the cosine of each document with its query."""
    both, count = (queries, documents), queries.count
    return replace(
        queries,
        token_ids=queries.token_ids + documents.token_ids,
        lengths=queries.lengths + documents.lengths,
        type_ids=b"".join(one.type_ids or bytes(one.tokens) for one in both if queries.type_ids or documents.type_ids),
        skipped=tuple(skipped for one in both for skipped in one.skipped or (0,) * one.count),
        pairs=tuple(_paired(range(count), range(count, count + documents.count))),
        truncated=queries.truncated + documents.truncated,
    )
