"""Renders inputs with a template, as rerankers that were made from language models need."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from engine.chat.renderer import ChatRenderer
from engine.multimodal.escaping import SpecialTokenEscaper
from engine.pooling.tokenizing import BatchTokenizer, share_room
from engine.types.errors import InvalidRequest

ROLES = {1: ("user",), 2: ("query", "document")}  # by the number of texts


def names_pair_roles(source: str) -> bool:
    """Tells whether a template was written for a query and a document, and not for a chat."""
    return all(re.search(rf"""["']{role}["']""", source) for role in ROLES[2])


class InputTemplate:
    """Gives a template a text or a pair as messages. Special tokens that are typed in them stay text."""

    def __init__(self, source: str, variables: Mapping[str, Any], tokenizer: Tokenizer, texts: BatchTokenizer) -> None:
        self._escaper, self._texts = SpecialTokenEscaper(tokenizer), texts
        self._renderer = ChatRenderer(source, variables, {}, self._escaper)

    def check(self, texts: int) -> None:
        """Raises `InvalidRequest` unless the template writes each of so many texts."""
        probes = [f"probe{index}text" for index in range(texts)]
        if not all(map(self._render(probes, None).__contains__, probes)):
            message = f"The template leaves out messages with the role {' or '.join(ROLES[texts])}."
            raise InvalidRequest(message, "chat_template")

    def encode(self, texts: Sequence[str], instruction: str | None) -> list[int]:
        return self._escaper.encode([self._render(texts, instruction)])[0]

    def fit(self, texts: Sequence[str], instruction: str | None, limit: int, side: str) -> list[int]:
        """Cuts the texts, and never the template's own words, until the ids are within a limit or no text is left."""
        lengths = [len(ids) for ids in self._texts.encode(texts, side)]
        room = limit - len(ids := self.encode([""] * len(texts), instruction))
        while room > 0:
            counts = share_room(lengths, room)
            kept = [self._texts.cut(text, count, side) for text, count in zip(texts, counts, strict=True)]
            if (over := len(ids := self.encode(kept, instruction)) - limit) <= 0:
                break
            room = min(room, sum(lengths)) - over  # tokens merge differently beside the template's words
        return ids

    def _render(self, texts: Sequence[str], instruction: str | None) -> str:
        messages = [{"role": role, "content": text} for role, text in zip(ROLES[len(texts)], texts, strict=True)]
        if not instruction:
            return self._renderer.render(messages, {})
        return self._renderer.render(
            [{"role": "system", "content": instruction}, *messages], {"instruction": instruction}
        )
