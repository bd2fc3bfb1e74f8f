"""Tokenizes a prompt with pictures and clips, and records where their placeholder tokens are.

The whole text is tokenized once. Each placeholder's position comes from its offset in the text, so no token id is ever
searched for.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from engine.host.lru import Cache
from engine.media.clips import Clip
from engine.media.frame_lists import split_frames
from engine.media.frames import DEFAULT_FPS, Frames, is_frame
from engine.media.limits import most_bytes
from engine.media.pictures import Picture
from engine.media.signatures import FRAME_LIST, media_type
from engine.media.urls import FetchRule, read_url
from engine.multimodal.escaping import SpecialTokenEscaper, any_of
from engine.multimodal.parts import MediaPart, as_invalid_request
from engine.multimodal.processor import Item, Options, Plan, Processor, Slots
from engine.types.errors import InvalidRequest
from engine.types.info import ModelInfo
from engine.types.messages import Grid, Media, Prompt, Tile

CACHE_BYTES = 2**27
LISTED_FPS = 1  # the rate of a list of frames that states none, as in vLLM
NOUNS = {"image": "a picture", "video": "a clip"}

Reader = Callable[[MediaPart], Any]  # gives a part's bytes


@dataclass(frozen=True)
class PlannedPrompt:
    """A prompt that is complete except for its pixels, which are large and slow to make."""

    prompt: Prompt
    tile_makers: Sequence[Callable[[], tuple[Tile, ...]]] = ()

    def complete(self) -> Prompt:
        """Decodes and resizes the media, and returns the prompt with their tiles."""
        media = zip(self.prompt.media, self.tile_makers, strict=True)
        return replace(self.prompt, media=tuple(replace(item, tiles=make()) for item, make in media))


class PlannedItem(NamedTuple):
    """A picture or clip with its plan, and the span of its marker in the prompt's text."""

    item: Item
    plan: Plan
    characters: tuple[int, int]


def read_source(part: MediaPart) -> Any:
    """Returns a part's bytes if its source is a URL, and otherwise the source itself. It is the default `Reader`."""
    rule = FetchRule(max_bytes=most_bytes(part.modality))
    return read_url(part.source, rule) if isinstance(part.source, str) else part.source


def check_counts(parts: Sequence[MediaPart], info: ModelInfo) -> None:
    """Raises `InvalidRequest` for the first part that exceeds its modality's limit for a prompt."""
    counts: Counter[str] = Counter()
    limits = info.media_limits
    for part in parts:
        counts[part.modality] += 1
        if counts[part.modality] > (limit := limits.get(part.modality, 0)):
            allowed = f"at most {limit} in a prompt" if limit else "none" if limits else "only text"
            message = f"{part.field} is {NOUNS[part.modality]}, and this model takes {allowed}."
            raise InvalidRequest(message if limits else f"{message} {info.unused_towers}".rstrip(), part.field)


class MediaLayout:
    """Lays out one model's prompts, and caches the tiles that it has made."""

    def __init__(self, processor: Processor, escaper: SpecialTokenEscaper) -> None:
        self.processor = processor
        self._escaper = escaper
        self._tiles: Cache[tuple[Tile, ...]] = Cache(CACHE_BYTES)

    def arrange(
        self, text: str, parts: Sequence[MediaPart], options: Options, read: Reader, field: str
    ) -> list[str | PlannedItem]:
        """Opens and plans each part, and returns the text split at their markers, with the items in between."""
        items = [Item(part, _open(part, read, options)) for part in parts]
        arranged: list[str | PlannedItem] = []
        counts: Counter[str] = Counter()
        markers = self._find_markers(text, parts) if parts else {}
        for piece in self.processor.place(text, items, options, field) if items else [text]:
            if isinstance(piece, str):
                arranged.append(piece)
                continue
            own = {**options, **self.processor.low_detail} if piece.part.detail == "low" else options
            modality = piece.part.modality
            own = {**_sampling(piece, self.processor.most_frames), **own} if modality == "video" else own
            plan = self.processor.plan_video if modality == "video" else self.processor.plan_image
            with as_invalid_request(piece.part):
                planned = plan(piece.source, own, counts[modality])
            arranged.append(PlannedItem(piece, planned, markers.get(piece.part.field, (0, 0))))
            counts[modality] += 1
        return arranged

    def build(self, arranged: Sequence[str | PlannedItem], text: str, salt: str, *, add_special: bool) -> PlannedPrompt:
        """Tokenizes what `arrange` returned. `text` is the prompt's text, and `salt` is its cache salt."""
        pieces = [piece for one in arranged for piece in ([one] if isinstance(one, str) else one.plan.pieces)]
        ids, starts = self._tokenize(pieces, add_special)
        planned = [one for one in arranged if not isinstance(one, str)]
        media = [_describe(one, starts, self.processor) for one in planned]
        makers = [partial(self._make_tiles, one, (salt, item.digest)) for one, item in zip(planned, media, strict=True)]
        return PlannedPrompt(Prompt(tuple(ids), text, tuple(media)), makers)

    def _find_markers(self, text: str, parts: Sequence[MediaPart]) -> dict[str, tuple[int, int]]:
        """Returns the span of each part's marker in the unescaped text, by the part's field.

        Typed markers don't count.
        """
        pieces = any_of(self.processor.markers).split(text)
        ends = list(accumulate(len(self._escaper.unescape(piece)) for piece in pieces))
        found: dict[str, tuple[int, int]] = {}
        for modality in NOUNS:
            indices = (i for i in range(1, len(pieces), 2) if self.processor.markers[pieces[i]] == modality)
            own = (part for part in parts if part.modality == modality)
            found |= {part.field: (ends[i - 1], ends[i]) for part, i in zip(own, indices, strict=False)}
        return found

    def _tokenize(self, pieces: Sequence[str | Slots], add_special: bool) -> tuple[list[int], Iterator[int]]:
        """Returns the ids, and where each run of placeholders starts.

        A run is tokenized as one token, then repeated.
        """
        runs = {i: piece for i, piece in enumerate(pieces) if isinstance(piece, Slots)}
        texts = [piece if isinstance(piece, str) else piece.token for piece in pieces]
        short, indices = self._escaper.encode(texts, runs, add_special_tokens=add_special)
        ids: list[int] = []
        starts, done = [], 0
        for index, run in zip(indices, runs.values(), strict=True):
            ids += short[done:index]
            starts.append(len(ids))
            ids += [short[index]] * run.length
            done = index + 1
        return ids + short[done:], iter(starts)

    def _make_tiles(self, planned: PlannedItem, key: tuple[str, str]) -> tuple[Tile, ...]:
        if (tiles := self._tiles.get(key)) is None:
            with as_invalid_request(planned.item.part):
                tiles = tuple(planned.plan.cut(planned.item.source))
            self._tiles.put(key, tiles, sum(len(frame.data) for tile in tiles for frame in tile.frames))
        return tiles


def _open(part: MediaPart, read: Reader, options: Options) -> Any:
    """Returns a part as a `Picture`, a `Clip` or `Frames`."""
    with as_invalid_request(part):
        source = read(part)
        if part.modality == "image":
            return Picture(source)
        if isinstance(source, bytes) and media_type(source, "video") == FRAME_LIST:
            timing = {"fps": LISTED_FPS, "do_sample_frames": False, **(part.video_options or {})}
            return Frames(split_frames(source), timing)
        if isinstance(source, bytes):
            return Clip(source)
        paired = isinstance(source, tuple) and len(source) == 2 and not is_frame(source[0])
        frames, metadata = source if paired else (source, None)
        return Frames(frames, metadata, options.get("fps", DEFAULT_FPS))


def _sampling(item: Item, most_frames: int) -> Options:
    """Returns the processor's options that `media_io_kwargs` stand for. Its fps is a list of frames' own rate."""
    given, clip = item.part.video_options or {}, item.source
    fps, most = given.get("fps") if isinstance(clip, Clip) else None, given.get("num_frames")
    if most is None or not isinstance(clip, Clip | Frames) or (fps and fps * clip.duration <= most):
        return {"fps": fps} if fps else {}
    if clip.sampled and clip.frame_count <= most:
        return {}
    return {"num_frames": min(most, clip.frame_count, most_frames)}


def _describe(planned: PlannedItem, starts: Iterator[int], processor: Processor) -> Media:
    """Returns an item's place in the prompt, without its tiles. It takes the next of `starts` for each of its runs."""
    item, plan, characters = planned
    slots: list[int] = []
    grids: list[tuple[int, Grid]] = []
    bidirectional: list[tuple[int, int]] = []
    for run in plan.pieces:
        if isinstance(run, Slots):
            start = next(starts)
            slots += range(start, start + run.length)
            grids += [(start, run.grid)] if run.grid else []
            if run.token in processor.bidirectional_tokens:
                first = bidirectional.pop()[0] if bidirectional and bidirectional[-1][1] == start else start
                bidirectional.append((first, start + run.length))
    ordered = slots if plan.order is None else [slots[index] if index >= 0 else -1 for index in plan.order]
    length = slots[-1] + 1 - slots[0]
    return Media(
        item.part.modality,
        plan.digest(item.source),
        offset=slots[0],
        length=length,
        slots=tuple(ordered),
        grids=tuple(grids),
        bidirectional=tuple(bidirectional),
        sees_other_ranges=processor.sees_other_runs,
        characters=characters,
    )
