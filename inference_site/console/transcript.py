"""Lays out a request's content for a page. Text is never markup, and links lead only to our own stored files."""

import codecs
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from django.urls import reverse

from engine.types import Prompt
from engine.validation import MODALITIES, read_part
from inference_site.accounts.models import digest
from inference_site.console.phrases import Phrase
from inference_site.jobs.differences import Place
from inference_site.jobs.models import Request
from inference_site.jobs.spec import RawText
from inference_site.jobs.values import ChoiceOutput, Position
from inference_site.media.models import MediaFile

SECTION_CHARACTERS = 500_000
BLOCK_CHARACTERS = 250  # what a block counts for beside its text, so that many empty ones are bounded too
SHADED_TOKENS = 4000
SHADES = (0.9, 0.6, 0.3, 0.1)  # a token is one shade darker for each of these probabilities that it is under


@dataclass(frozen=True)
class PageBlock:
    """One piece of a message, an answer or a rendered prompt, as the templates show it."""

    kind: str  # "text", "thinking", "call", "result" (of a call), "image" or "video"
    text: str
    label: str = ""
    url: str = ""
    file: MediaFile | None = None
    note: str = ""  # a call's id
    agrees: int | None = None  # for how many characters, if it differs from the other answer of a comparison
    label_differs: bool = False

    @property
    def halves(self) -> tuple[str, str]:
        """The text that agrees with the other answer's, and the rest."""
        return (self.text, "") if self.agrees is None else (self.text[: self.agrees], self.text[self.agrees :])


class Transcript:
    """The sections of a request's page. Each has a limit on its length, and `cut` says whether any reached it."""

    def __init__(self, row: Request, answer_characters: int = SECTION_CHARACTERS) -> None:
        self.cut = False
        self._row, self._answer_characters = row, answer_characters
        self._left = 0

    def conversation(self) -> list[tuple[str, list[PageBlock]]]:
        """Returns each message's role and blocks. A raw prompt is a message with the role "prompt"."""
        self._left, files = SECTION_CHARACTERS, self._row.links.by_source()
        called: dict[str, Any] = {}  # the name of each call so far, by its id
        turns = []
        for message in takewhile(lambda _: self._has_room(), _messages(self._row)):
            called |= {str(call.get("id")): call["function"].get("name") for call in message.get("tool_calls") or ()}
            blocks = list(self._blocks(message, files))
            if call_id := message.get("tool_call_id"):
                name = called.get(str(call_id)) or "a call that the conversation doesn't have"
                blocks.insert(0, PageBlock("result", "", self._take(name), note=self._take(call_id)))
            turns.append((str(message["role"]), blocks))
        return turns

    def answers(self, differences: Mapping[Place, int]) -> list[dict[str, Any]]:
        """Returns each choice with its blocks, and with its tokens shaded by probability if it has logprobs.

        `differences` are those from another request's answers, which the blocks mark.
        """
        self._left = self._answer_characters
        choices = self._row.output or ()
        return [
            {
                "choice": choice,
                "blocks": list(self._answer_blocks(index, choice, differences)),
                "ends_differently": Place(index, "ending") in differences,
                "tokens": list(_shade(choice.logprobs[: SHADED_TOKENS // len(choices)])),
            }
            for index, choice in enumerate(choices)
            if self._has_room()
        ]

    def tools(self) -> str:
        """Returns the JSON of the tools that the request offered, or ""."""
        self._left, chat = SECTION_CHARACTERS, self._row.spec and self._row.spec.conversation
        return self._take(json.dumps(chat.tools, indent=2, ensure_ascii=False)) if chat and chat.tools else ""

    def prompts(self) -> list[list[PageBlock]]:
        """Returns each prompt as the model got it, split into text and the placeholders of its media."""
        self._left, prompts = SECTION_CHARACTERS, self._row.inputs.prompts if self._row.inputs else []
        return [list(self._spans(prompt)) for prompt in prompts if self._has_room()]

    def _blocks(self, message: dict[str, Any], files: dict[str, MediaFile]) -> Iterator[PageBlock]:
        if thinking := message.get("reasoning") or message.get("reasoning_content"):
            yield PageBlock("thinking", self._take(thinking))
        for part in _parts(message):
            if not self._has_room():
                return
            if part["type"] in MODALITIES:
                media = read_part("", part)
                file = files.get(digest(media.source))
                yield PageBlock(media.modality, self._take(media.source), url=media_url(self._row, file), file=file)
            else:
                yield PageBlock("text", self._take(part.get(part["type"], part)))
        for call in message.get("tool_calls") or ():
            arguments, name = (self._take(call["function"].get(key, "")) for key in ("arguments", "name"))
            yield PageBlock("call", arguments, name, note=self._take(call.get("id") or ""))

    def _answer_blocks(self, index: int, choice: ChoiceOutput, differences: Mapping[Place, int]) -> Iterator[PageBlock]:
        for kind, text in (("thinking", choice.reasoning), ("text", choice.text)):
            if text:
                yield PageBlock(kind, self._take(text), agrees=differences.get(Place(index, kind)))
        for number, call in enumerate(choice.calls):
            agrees, renamed = differences.get(Place(index, "arguments", number)), Place(index, "name", number)
            text, name = self._take(call.arguments), call.name or ""
            yield PageBlock("call", text, name, agrees=agrees, label_differs=renamed in differences)

    def _spans(self, prompt: Prompt) -> Iterator[PageBlock]:
        if prompt.text is None:
            yield PageBlock("text", self._take(list(prompt.token_ids)))
            return
        done = 0
        for item in prompt.media:
            start, end = (max(done, offset) for offset in item.characters)
            yield PageBlock("text", self._take(prompt.text[done:start]))
            label = f"{item.modality} · {item.length:,} tokens from {item.offset:,}"
            yield PageBlock(item.modality, self._take(prompt.text[start:end]), label)
            done = end
        yield PageBlock("text", self._take(prompt.text[done:]))

    def _has_room(self) -> bool:
        """Counts one more block against the section's limit, and tells whether it fits."""
        self._left -= BLOCK_CHARACTERS
        self.cut |= self._left <= 0
        return self._left > 0

    def _take(self, value: Any) -> str:
        """Returns as much of a value's text as the section has room for, and counts it against the limit."""
        text, room = _as_text(value), max(self._left, 0)
        self._left -= len(text)
        self.cut |= len(text) > room
        return visible(text[:room]) + "…" * (len(text) > room)


def media_url(row: Request, file: MediaFile | None) -> str:
    """Returns the console's URL for a request's picture or clip, or "" if that isn't stored."""
    return reverse("admin:jobs_request_picture", args=[row.pk, file.digest]) if file and file.digest else ""


def visible(text: str) -> str:
    """Replaces NUL, which a browser would drop, with its symbol."""
    return text.replace("\0", "␀")


def texts(row: Request) -> Iterator[str]:
    """Yields all the text of a request that a search looks at."""
    yield from _prompt_texts(row)
    for choice in row.output or ():
        yield from (choice.text, choice.reasoning, *(f"{call.name} {call.arguments}" for call in choice.calls))
    yield row.custom_id or ""


def excerpt(row: Request, wanted: Phrase | None) -> tuple[str, str, str]:
    """Returns the first match of `wanted` as (before, match, after), or else (the last prompt text, "", "")."""
    if wanted and (found := next(filter(None, map(wanted.search, texts(row))), None)):
        text, (at, end) = found.string, found.span()
        return "…" * (at > 20) + visible(text[max(0, at - 20) : at]), found[0], visible(text[end : end + 120])
    return visible(next(filter(None, reversed(list(_prompt_texts(row)))), "")[:160]), "", ""


def _prompt_texts(row: Request) -> Iterator[str]:
    if pooling := row.spec and row.spec.pooling:
        yield from map(_as_text, reversed(pooling.inputs))  # the list shows the last of these
        yield from reversed(pooling.queries)
    for message in _messages(row):
        yield from (f"{call.get('name')} {call.get('arguments')}" for call in _calls(message))
        yield from (_as_text(part.get(part["type"], "")) for part in _parts(message) if part["type"] not in MODALITIES)


def _messages(row: Request) -> list[dict[str, Any]]:
    if row.spec is None:
        return []
    if pooling := row.spec.pooling:  # only what its inputs share, since they have a table of their own
        shared = {"instruction": pooling.instruction, "query": len(pooling.queries) == 1 and pooling.queries[0]}
        return [{"role": role, "content": text} for role, text in shared.items() if text]
    if row.spec.conversation:
        return [message for chat in row.spec.sources for message in chat.messages]
    prompts = (source.text if isinstance(source, RawText) else _as_text(source) for source in row.spec.sources)
    return [{"role": "prompt", "content": prompt} for prompt in prompts]


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls") or ()]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shade(positions: list[Position]) -> Iterator[tuple[str, int, str]]:
    """Yields each token's text, its shade, and a tooltip with its alternatives.

    A character that takes several tokens is shown with the last of them.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for position in positions:
        chance = math.exp(position.chosen.logprob)
        alternatives = (f"{c.token.decode(errors='replace')!r}  {math.exp(c.logprob):.1%}" for c in position.top[:5])
        note = "\n".join([f"{chance:.1%}, logprob {position.chosen.logprob:.3f}", *alternatives])
        yield visible(decoder.decode(position.chosen.token)), sum(chance < shade for shade in SHADES), note
