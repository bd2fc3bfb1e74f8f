"""The header of one GGUF file: its metadata, and where its tensors lie. Every count in it is checked before use."""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from engine.checkpoints.gguf.blocks import TYPES
from engine.types.errors import LoadError, UnsupportedModel

MAX_HEADER_BYTES = 2**26
MAX_KEYS = 2**12
MAX_TENSORS = 2**14  # in one file
MAX_ITEMS = 2**21  # of one array
MAX_DIMENSIONS = 4
FIRST_FETCH_BYTES = 2**21  # and four times as many at each further try

Fetch = Callable[[int, int], bytes]  # returns a file's bytes from one offset up to another

_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """A tensor as the header lists it."""

    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # with the outputs first, as in torch
    start: int  # in the file
    size: int  # in bytes


@dataclass(frozen=True)
class Strings:
    """An array of strings, kept as the file has it, which takes a fifth of the memory of a list."""

    data: bytes

    def __iter__(self) -> Iterator[str]:
        data, end = self.data, 0
        while end < len(data):
            start, end = end + 8, end + 8 + _LENGTH.unpack_from(data, end)[0]
            yield data[start:end].decode()


@dataclass(frozen=True)
class Header:
    """One file's metadata by key, and its tensors by name. An array is a `Strings` or a numpy array."""

    metadata: dict[str, Any]
    tensors: dict[str, Entry]


class _CutShort(Exception):
    """The header runs past the bytes at hand."""


def read_header(path: Path) -> Header:
    """Reads the header of a file on this machine. Raises `LoadError`."""
    try:
        return _parse(path, path.name, path.stat().st_size)
    except _CutShort:
        raise damaged(path.name, "it ends inside its header") from None
    except OSError as error:
        raise LoadError(f"{path.name} can't be read: {error.strerror}.") from error


def fetch_header(name: str, size: int, fetch: Fetch) -> Header:
    """Reads the header of a file that isn't here, by fetching ever more of its beginning. Raises `LoadError`."""
    with NamedTemporaryFile() as beginning:
        fetched, wanted = 0, FIRST_FETCH_BYTES
        while fetched < size:  # `_Reader` ends this at `MAX_HEADER_BYTES`
            beginning.write(fetch(fetched, fetched := min(wanted, size, MAX_HEADER_BYTES)))
            beginning.flush()
            try:
                return _parse(Path(beginning.name), name, size)
            except _CutShort:
                wanted *= 4
    raise damaged(name, "it ends inside its header")


def damaged(name: str, reason: object) -> LoadError:
    return LoadError(f"{name} is damaged or incomplete ({reason}). Download it again.")


def _parse(path: Path, name: str, size: int) -> Header:
    """Reads the header in `path`, of a file that has this name and size."""
    with path.open("rb") as file:
        magic, version = file.read(4), int.from_bytes(file.read(4), "little")
    if magic != b"GGUF":
        raise UnsupportedModel(f"{name} is not a GGUF file. A model is a GGUF file, a folder or a hub id.")
    if version not in (2, 3):
        raise UnsupportedModel(f"{name} isn't in version 2 or 3 of GGUF with little-endian numbers, which are read.")
    try:
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
        tensors = {field.name: _entry(name, field, int(reader.data_offset)) for field in reader.tensor_fields}
    except (ValueError, KeyError) as error:
        raise damaged(name, str(error)[:200]) from error
    if len(tensors) < len(reader.tensor_fields):
        raise damaged(name, "two tensors have one name")
    end = 0
    for entry in sorted(tensors.values(), key=lambda entry: entry.start):
        if entry.start < end:  # a small file could otherwise ask for any amount of memory
            raise damaged(name, "its tensors overlap")
        end = entry.start + entry.size
    if end > size:
        raise damaged(name, f"it has {size:,} bytes, and its tensors need {end:,}")
    return Header(metadata, tensors)


def _value(field: ReaderField) -> Any:
    """Returns a field's value, as a copy, so that the file needn't stay mapped."""
    if field.types[0] == GGUFValueType.ARRAY:
        return Strings(field.parts[-1].tobytes()) if field.types[1] == GGUFValueType.STRING else field.parts[-1].copy()
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # 0.7 as it was written, and not 0.699999988
    return field.contents()


def _entry(file: str, field: ReaderField, data_start: int) -> Entry:
    *_, dimensions, (number,), (offset,) = field.parts
    if not 1 <= len(dimensions) <= MAX_DIMENSIONS or not dimensions.all():
        raise ValueError(f"{field.name} has no valid shape")
    kind = next((kind for kind in GGMLQuantizationType if kind == number), None)
    if kind is None or kind.name not in TYPES:
        stored = f"the type {number}" if kind is None else kind.name
        raise UnsupportedModel(f"{file} stores {field.name[:100]} as {stored}. These are read: {', '.join(TYPES)}.")
    shape, (values, size) = tuple(reversed(dimensions.tolist())), GGML_QUANT_SIZES[kind]
    if shape[-1] % values:
        raise ValueError(f"the rows of {field.name} aren't whole blocks of {kind.name}")
    return Entry(kind.name, shape, data_start + int(offset), math.prod(shape) // values * size)


def _check_count(what: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"it lists {count:,} {what}, and the limit is {most:,}")


class _Reader(GGUFReader):
    """The package's reader, bounded, and made to read only the header.

    As it comes, it trusts every count, and makes objects for each item of an array, which for a large vocabulary takes
    seconds and hundreds of megabytes.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _require(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if end > len(self.data):
            raise _CutShort

    def _build_fields(self, offs: int, count: int) -> int:
        _check_count("keys", count, MAX_KEYS)
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        _check_count("tensors", count, MAX_TENSORS)
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """Returns an array as one part."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, start = GGUFValueType(self._get(orig_offs, np.uint32)[0]), orig_offs + 12
        _check_count("items in one array", count := int(self._get(orig_offs + 4, np.uint64)[0]), MAX_ITEMS)
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind == GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._end_of_strings(start, count) - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY, kind]

    def _end_of_strings(self, end: int, count: int) -> int:
        data = self.data.data[:MAX_HEADER_BYTES]
        for _ in range(count):
            if end + 8 > len(data):
                self._require(end + 8)
            end += 8 + _LENGTH.unpack_from(data, end)[0]
        return end
