"""The metadata and tensors of a GGUF model, over all of its files, which may still be on the hub."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from engine.checkpoints.gguf.names import parts_of
from engine.types.errors import LoadError, UnsupportedModel

if TYPE_CHECKING:
    from engine.checkpoints.gguf.header import Entry, Header

REQUIRED: Any = object()  # in place of a default
KINDS = {int: "an integer", float: "a number", bool: "true or false", str: "text"}


class Remote(Protocol):
    """Files that haven't been downloaded."""

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each, by name."""

    def fetch(self, name: str, start: int, end: int) -> bytes:
        """Returns a stretch of one, or raises `LoadError`."""


class Contents:
    """What the headers of a model's files say. Making one reads them, and raises `LoadError` if it can't."""

    def __init__(self, folder: Path, file: str, remote: Remote | None = None) -> None:
        self._folder, self._remote, self.name = folder, remote, Path(file).name
        first, *others = files = parts_of(file)
        header = self._read_header(first)
        self.metadata = header.metadata
        self.tensors: dict[str, tuple[str, Entry]] = {name: (first, entry) for name, entry in header.tensors.items()}
        if (count := self.get("split.count", int, 0) or 1) != len(files):
            example = f"NAME-00001-of-{count:05}.gguf"
            raise LoadError(f"{self.name} belongs to a model in {count} parts, which must be named like {example}.")
        for number, other in enumerate(others, 1):
            header = self._read_header(other)
            if str(header.metadata.get("split.no")) != str(number) or header.tensors.keys() & self.tensors.keys():
                raise LoadError(f"{Path(other).name} is not part {number + 1} of {self.name}. Download it again.")
            self.tensors |= {name: (other, entry) for name, entry in header.tensors.items()}

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """Returns a single value of the metadata. Raises `UnsupportedModel` if it is missing, or of another kind."""
        if (value := self.metadata.get(key)) is None:
            return self._missing(key, default)
        if (type(value) is not kind and (kind, type(value)) != (float, int)) or value in (math.inf, -math.inf):
            raise self.refusal(f"{key} must be {KINDS[kind]}")
        return value

    def strings(self, key: str, default: Any = REQUIRED) -> list[str]:
        """Returns an array of strings, as `get` does a single value."""
        from engine.checkpoints.gguf.header import Strings

        if (value := self.metadata.get(key)) is None:
            return self._missing(key, default)
        try:
            if isinstance(value, Strings):
                return list(value)
        except UnicodeDecodeError:
            pass
        raise self.refusal(f"{key} must be an array of UTF-8 strings")

    def numbers(self, key: str, count: int, default: Any = REQUIRED) -> list[Any]:
        """Returns an array of so many numbers, as `get` does a single value."""
        if (value := self.metadata.get(key)) is None:
            return self._missing(key, default)
        if not isinstance(value, np.ndarray) or len(value) != count:
            raise self.refusal(f"{key} must be an array of {count} numbers")
        return value.tolist()

    @property
    def main_type(self) -> str:
        """The type that most of the values have."""
        counts: Counter[str] = Counter()
        for _, entry in self.tensors.values():
            counts[entry.kind] += math.prod(entry.shape)
        return max(counts, key=counts.__getitem__, default="F32")

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytearray:
        """Returns a tensor's bytes, or `size` of them from `start`. The file isn't mapped, so no page of it stays."""
        file, entry = self.tensors[name]
        start, size = entry.start + start, entry.size if size is None else size
        if self._remote and not (self._folder / file).is_file():
            return bytearray(self._remote.fetch(file, start, start + size))
        try:
            with (self._folder / file).open("rb") as stream:
                stream.seek(start)
                if stream.readinto(data := bytearray(size)) == size:
                    return data
        except OSError as error:
            raise LoadError(f"{Path(file).name} can't be read: {error.strerror}.") from error
        raise LoadError(f"{Path(file).name} is damaged or incomplete (it ends inside {name}). Download it again.")

    def refusal(self, reason: str) -> UnsupportedModel:
        return UnsupportedModel(f"{self.name}: {reason}.")

    def _missing(self, key: str, default: Any) -> Any:
        if default is REQUIRED:
            raise self.refusal(f"{key} is missing")
        return default

    def _read_header(self, file: str) -> Header:
        from engine.checkpoints.gguf.header import fetch_header, read_header  # only now is the package needed

        if (path := self._folder / file).is_file():
            return read_header(path)
        if self._remote is None or file not in self._remote.sizes:
            raise LoadError(f"{path.name} is missing. A split model needs all of its parts in one folder.")
        return fetch_header(path.name, self._remote.sizes[file], partial(self._remote.fetch, file))
