"""Finds an adapter's files, in a folder or on the hub."""

import os
from collections.abc import Collection
from pathlib import Path

from engine.checkpoints.checkpoint import ADAPTER_CONFIG
from engine.checkpoints.hub_files import download
from engine.checkpoints.local import files_in
from engine.checkpoints.lora.config import LoraConfig
from engine.checkpoints.lora.tensors import ADAPTER_WEIGHTS, MAX_ADAPTER_BYTES
from engine.types.errors import UnsupportedModel

FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)


def find_adapter(source: str, revision: str | None, download_dir: str | None) -> tuple[Path, str | None]:
    """Returns an adapter's folder, and its commit if it came from the hub. Raises `LoadError`."""
    if path := _local_path(source):
        _check_names(source, files_in(path) if path.is_dir() else [path.name])
        return path.resolve(), None
    snapshot = download(source, revision, download_dir, [ADAPTER_CONFIG])
    _check_names(source, snapshot.sizes)
    LoraConfig(snapshot.folder)  # which may refuse it before the download
    if snapshot.sizes[ADAPTER_WEIGHTS] > MAX_ADAPTER_BYTES:
        raise UnsupportedModel(f"{ADAPTER_WEIGHTS} is over {MAX_ADAPTER_BYTES // 2**30} GiB.")
    download(source, snapshot.folder.name, download_dir, [ADAPTER_WEIGHTS])
    return snapshot.folder, snapshot.folder.name


def adapter_stamp(source: str) -> tuple[tuple[int, ...], ...]:
    """Returns what changes whenever a local adapter's files are written or replaced."""
    folder = _local_path(source)
    found = [(folder / name).stat() for name in FILES if folder and (folder / name).is_file()]
    return tuple((one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in found)


def _local_path(source: str) -> Path | None:
    """Returns the path if it exists. One of an adapter's own files stands for its folder."""
    if not os.path.exists(expanded := os.path.expanduser(source)):  # noqa: PTH110, PTH111 (`Path` raises for odd names)
        return None
    return path.parent if (path := Path(expanded)).name in FILES and path.is_file() else path


def _check_names(source: str, names: Collection[str]) -> None:
    if ADAPTER_CONFIG not in names:
        if "config.json" in names:
            raise UnsupportedModel(f"{source} is a whole model, not an adapter: it has no {ADAPTER_CONFIG}.")
        form = "GGUF adapters are not read" if any(name.endswith(".gguf") for name in names) else "It isn't an adapter"
        raise UnsupportedModel(f"{source} has no {ADAPTER_CONFIG}. {form}: give the folder that peft saved.")
    if ADAPTER_WEIGHTS not in names:
        if "adapter_model.bin" in names:
            raise UnsupportedModel(
                f"{source} has only adapter_model.bin, a pickle, which could run code. Save it again with peft."
            )
        raise UnsupportedModel(f"{source} has no {ADAPTER_WEIGHTS}.")
