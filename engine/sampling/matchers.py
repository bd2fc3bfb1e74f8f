"""Holds sequences to their grammars. Grammars compile on other threads, while the step loop goes on."""

import json
import threading
from collections.abc import Collection, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, pre_tokenizers

from engine.grammar.builder import grammar_error, write_grammar
from engine.grammar.compiler import STACK_BYTES
from engine.grammar.vocabulary import Vocabulary
from engine.types.errors import InvalidRequest
from engine.types.messages import ReplyFormat
from engine.types.structured import FIELD, StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

THREADS = 2  # for each owner, so that its slow grammars hold up no other's


class GrammarMatcher:
    """One sequence's place in its grammar. It depends on the tokens alone, so preemption doesn't touch it."""

    def __init__(self, compiled: "Future[LLMatcher]", field: str, threads: ThreadPoolExecutor) -> None:
        self.compiled = compiled  # shared with other sequences, and never advanced
        self._threads = threads  # its owner's, which last as long as any of its matchers
        self._field = field
        self._own: LLMatcher | None = None

    @property
    def error(self) -> InvalidRequest | None:
        """Why the grammar can't be compiled, or has turned out too complex to follow. None if all is well."""
        if isinstance(error := self.compiled.exception(), InvalidRequest):
            return error
        if error is not None:
            return grammar_error(self._field, str(error))
        matcher = self._own or self.compiled.result()
        return grammar_error(self._field, matcher.get_error()) if matcher.is_error() else None

    @property
    def is_complete(self) -> bool:
        """Whether nothing but EOS may follow. It is known once the mask has been written."""
        return self._matcher.is_stopped()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def write_mask(self, words: NDArray[np.int32]) -> None:
        """Sets a bit for each token that may come next."""
        self._matcher.unsafe_compute_mask_ptr(words.ctypes.data, words.nbytes)

    @property
    def _matcher(self) -> "LLMatcher":
        """Its own llguidance matcher, copied when first needed, so that a waiting sequence holds no copy."""
        self._own = self._own or self.compiled.result().deep_copy()
        return self._own


class GrammarMatchers:
    """Compiles grammars for one model's vocabulary, and makes their matchers."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._eos_token_ids = list(eos_token_ids)
        self._threads: WeakValueDictionary[str, ThreadPoolExecutor] = WeakValueDictionary()  # by owner
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._in_use: WeakValueDictionary[Hashable, Future[LLMatcher]] = WeakValueDictionary()

    def start(
        self,
        structure: StructuredOutputsParams | None,
        reply: ReplyFormat | None,
        delivered: Sequence[Sequence[int]],
        owner: str = "",
    ) -> list[GrammarMatcher]:
        """Returns a matcher for each choice, placed after the tokens that it has delivered.

        One owner's requests share a grammar, which is compiled once for as long as any of them uses it.
        """
        field = FIELD if structure else "tools"
        if not self._eos_token_ids:
            raise grammar_error(field, "this checkpoint names no EOS token to end the answer with")
        threads = self._threads.setdefault(owner, ThreadPoolExecutor(THREADS, thread_name_prefix="grammars"))
        usual = threading.stack_size(2 * STACK_BYTES)  # for a thread that this starts
        try:
            if (fresh := self._in_use.get(key := (structure, reply, owner))) is None:
                fresh = self._in_use[key] = threads.submit(self._compile, structure, reply)
            placed = [threads.submit(_after, fresh, ids) if ids else fresh for ids in delivered]
            return [GrammarMatcher(compiled, field, threads) for compiled in placed]
        finally:
            threading.stack_size(usual)

    def prepare(self) -> "LLTokenizer | None":
        """Indexes the vocabulary for llguidance. That is done once, and holds the GIL for a few tenths of a second."""
        from llguidance import LLTokenizer

        with self._lock:
            if self._tokenizer is None and self._eos_token_ids:
                spelling: Any = _Spelling(self._vocabulary, self._vocab_size, self._eos_token_ids)
                self._tokenizer = LLTokenizer(spelling, eos_token=self._eos_token_ids)
            return self._tokenizer

    def _compile(self, structure: StructuredOutputsParams | None, reply: ReplyFormat | None) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        tokenizer, limits = self.prepare(), LLParserLimits(verbose_errors=False)
        assert tokenizer is not None
        matcher = LLMatcher(tokenizer, write_grammar(structure, reply), log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first mask is the slowest, and finds a grammar that allows nothing
        return matcher


def _after(fresh: "Future[LLMatcher]", token_ids: Sequence[int]) -> "LLMatcher":
    """Returns a copy of a grammar's matcher that has consumed these tokens."""
    matcher = fresh.result().deep_copy()
    for token in token_ids:  # one call each, so that the GIL changes hands
        matcher.consume_token(token)
    return matcher


class _Spelling:
    """Our vocabulary as llguidance reads one, so that a grammar sees the very bytes that the answer will have."""

    is_tokenizer_wrapper = True
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, eos_token_ids: list[int]) -> None:
        self.tokens = [vocabulary.spell(token) for token in range(size)]
        self.eos_token_id = eos_token_ids[0]
        self.special_token_ids = sorted({*(vocabulary.special_ids - vocabulary.delimiter_ids), *eos_token_ids})
        self._bytes = {spelling[0]: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}
        described = json.loads(vocabulary.tokenizer.to_str())
        for added in described["added_tokens"]:
            added["special"] = added["id"] in self.special_token_ids
        self._tokenizer = Tokenizer.from_str(json.dumps(described | {"normalizer": None}))
        self._tokenizer.encode_special_tokens = True
        if not vocabulary.is_byte_level:
            self._tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)

    def __call__(self, text: str) -> list[int]:
        """Tokenizes text that a grammar forces, in the tokens that the model would have chosen for it."""
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if max(ids, default=0) < len(self.tokens) and b"".join(self.tokens[i] for i in ids) == text.encode():
            return ids
        return [self._bytes[byte] for byte in text.encode() if byte in self._bytes]
