"""The interface of a vision family's input processor: where media stand in a text, and what each item becomes.

A plan is made from a file's header alone, so a prompt's length is known before any pixel is decoded.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from engine.checkpoints.checkpoint import Checkpoint
from engine.multimodal.escaping import any_of
from engine.multimodal.parts import MediaPart
from engine.types.checks import Validator
from engine.types.errors import BadMedia, InvalidRequest, UnsupportedModel
from engine.types.messages import Grid, Tile

DEFAULT_LIMITS = {"image": 64, "video": 8}
MAX_ASPECT = 200

Size = tuple[int, int]  # width and height
Options = Mapping[str, Any]
OptionCheck = Callable[[str, Any], None]

check = Validator(InvalidRequest)


class Slots(NamedTuple):
    """A run of one placeholder token. Each token of it is a slot, which takes one of the tower's embeddings."""

    token: str
    length: int
    grid: Grid | None = None


@dataclass(frozen=True)
class Item:
    """A picture or clip that has been opened."""

    part: MediaPart
    source: Any  # a `Picture`, a `Clip`, or something of the family's own with a digest


@dataclass(frozen=True)
class Plan:
    """What one item becomes: the text and placeholders that replace its marker, and a function that makes its tiles."""

    pieces: Sequence[str | Slots]  # what stands in the marker's place
    cut: "partial[Iterator[Tile]]"  # takes the source; its tiles must depend on nothing but that and its arguments
    order: Sequence[int] | None = None  # each feature's place among the slots, or -1; None if they are in order

    @property
    def slots(self) -> int:
        """The number of its placeholder tokens."""
        return sum(piece.length for piece in self.pieces if isinstance(piece, Slots))

    def digest(self, source: Any) -> str:
        """Returns the item's cache key. Options that lead to the same tiles give the same key."""
        return hashlib.sha256(f"{source.digest} {self.cut.func.__name__} {self.cut.args}".encode()).hexdigest()


class TileShape(NamedTuple):
    """The shape of a tile without its pixels, for sizing a tower's memory."""

    frames: int
    size: Size
    facts: tuple[int, ...] = ()


class Processor:
    """A text model's processor, which each vision family subclasses. It holds nothing that a request changes."""

    placeholders: Mapping[str, str] = {}  # by modality, the text that a chat gets in an item's place
    markers: Mapping[str, str] = {}  # each text that a plan replaces, with its modality; by default, the placeholders
    slot_tokens: tuple[str, ...] = ()
    options: Mapping[str, OptionCheck] = {}  # the `mm_processor_kwargs` that it takes, by their flattened names
    low_detail: Options = {}  # the options that "detail": "low" stands for
    most: Mapping[str, int] = {}  # by modality, a cap on the items in one prompt that the operator can't raise
    most_frames = 0  # the most frames of one clip that the model sees; with any, it takes fps and num_frames too
    bidirectional_tokens: tuple[str, ...] = ()  # slots of these tokens attend to the later ones of their run
    sees_other_runs = False  # and to those of all the prompt's other runs
    template_defaults: Options = {}  # default variables for the chat template
    eos_tokens: tuple[str, ...] = ()  # EOS tokens that the checkpoint's files leave out
    first_token = ""  # a BOS that the tokenizer doesn't add by itself
    before_chat = ""  # text that goes before a rendered chat
    chat_adds_special_tokens = False

    def __init__(self, checkpoint: Checkpoint, limits: Mapping[str, int]) -> None:
        asked = {modality: limits.get(modality, DEFAULT_LIMITS[modality]) for modality in self.placeholders}
        self.limits = {
            modality: min(count, self.most.get(modality, count)) for modality, count in asked.items() if count
        }
        self.markers = self.markers or {text: modality for modality, text in self.placeholders.items()}
        if self.most_frames:
            fps = partial(check.number, low=0.001, high=120)
            self.options = {**self.options, "fps": fps, "num_frames": integer(1, self.most_frames)}
        self.configure(checkpoint)

    def configure(self, checkpoint: Checkpoint) -> None:
        """Reads the family's settings from the checkpoint. A text model has none."""

    def plan_image(self, picture: Any, options: Options, number: int) -> Plan:
        """Returns a picture's plan, or raises `BadMedia`.

        `number` counts the prompt's items of this modality from 0.
        """
        raise BadMedia("is a picture, and this model takes none.")

    def plan_video(self, clip: Any, options: Options, number: int) -> Plan:
        """Returns a clip's plan, as `plan_image` does a picture's."""
        raise BadMedia("is a clip, and this model takes none.")

    def sample(self, clip: Any, options: Options) -> Sequence[int]:
        """Returns the indices of the frames that the family's reference code would take: at least one."""
        raise BadMedia("is a clip, and this model takes none.")

    def frames_of(self, clip: Any, options: Options) -> list[int]:
        """Returns the indices of the frames that the model is to see.

        Frames that the caller has already sampled are all kept, unless an option asks for a number of them.
        """
        if not clip.sampled or "num_frames" in options:
            return list(self.sample(clip, options))
        if clip.frame_count > self.most_frames:
            raise BadMedia(f"has {clip.frame_count} frames, and this model takes {self.most_frames}. Set num_frames.")
        return list(range(clip.frame_count))

    def largest_tile(self, context: int) -> TileShape:
        """Returns the shape of the costliest tile that a request can have, under these limits and this context."""
        return TileShape(0, (0, 0))

    def most_unsplit(self, context: int) -> int:
        """Returns the most tokens of a prompt that must run in one step."""
        return context if self.bidirectional_tokens and self.limits else 0

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raises `UnsupportedModel` unless each placeholder is a single token."""
        whole = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        if missing := {*self.slot_tokens, *self.bidirectional_tokens} - whole:
            raise UnsupportedModel(f"The tokenizer lacks {min(missing)}, a placeholder for this family's media.")

    def read_options(self, given: Any) -> Options:
        """Returns a request's `mm_processor_kwargs`, flattened and validated for this family."""
        options = given_options(given)
        for name, value in options.items():
            if name not in self.options:
                known = ", ".join(self.options) or "none"
                check.refuse("mm_processor_kwargs", name, f"limited to this model's options ({known})")
            self.options[name](f"mm_processor_kwargs.{name}", value)
        return options

    def place(self, text: str, items: list[Item], options: Options, field: str) -> list[str | Item]:
        """Splits the text at its markers, and puts each modality's items in their places, in order."""
        placed: list[Any] = any_of(self.markers).split(text)
        found = [self.markers[marker] for marker in placed[1::2]]
        for modality, placeholder in self.placeholders.items():
            own = [item for item in items if item.part.modality == modality]
            places = [2 * i + 1 for i, kind in enumerate(found) if kind == modality]
            if len(places) != len(own):
                advice = f"Write {placeholder} for each" if field == "prompt" else "Put them in user messages"
                message = f"The prompt has places for {len(places)} {modality}s, and {len(own)} were given. {advice}."
                raise InvalidRequest(message, field)
            for place, item in zip(places, own, strict=True):
                placed[place] = item
        return placed


def given_options(given: Any) -> Options:
    """Returns `mm_processor_kwargs` flattened. Raises `InvalidRequest` unless it is an object or None."""
    if not isinstance(given, Mapping | None):
        check.refuse("mm_processor_kwargs", given, "an object")
    return flattened(given or {})


def flattened(given: Options) -> Options:
    """Returns the options without nulls, and with an inner object's keys named as in `size.longest_edge`."""
    flat: dict[str, Any] = {}
    for name, value in given.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, Mapping) else {name: value}
    return {name: value for name, value in flat.items() if value is not None}


def integer(low: int, high: int) -> OptionCheck:
    """Returns the check for an option that is an integer from `low` to `high`."""
    return partial(check.integer, low=low, high=high)


def check_aspect(size: Size) -> None:
    """Raises `BadMedia` if one side is more than `MAX_ASPECT` times the other."""
    if max(size) > MAX_ASPECT * min(size):
        raise BadMedia(f"is {size[0]} by {size[1]} pixels. One side may be at most {MAX_ASPECT} times the other.")
