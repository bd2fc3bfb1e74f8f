"""A model's identity: a digest of its files' contents, and of the settings that change its answers.

Names of folders and times of files aren't in it, so copies on two machines agree.
"""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from engine.checkpoints.checkpoint import SMALL_FILES, WORDPIECE_FILES, Checkpoint
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.local import checkpoint_of, local_checkpoint
from engine.checkpoints.sentence_transformers import Pipeline
from engine.types.config import EngineConfig
from engine.types.errors import LoadError, UnsupportedModel
from engine.types.info import ModelInfo

LENGTH = 32  # hexadecimal digits
ROUNDING_REVISION = 2  # raise it when a value of `quantization` comes to give other weights
THREADS = 8
REMEMBERED_BYTES = 2**24  # a smaller file is read every time
MAX_REMEMBERED = 4096  # files
SETTLED_SECONDS = 2  # a file's times are coarse, so one that was just written may change again and keep them

Stamp = tuple[int, int, int, int]


def fingerprint(config: EngineConfig, info: ModelInfo, cache: Path) -> str:
    """Returns a model's fingerprint, which takes reading every byte of it once.

    The folder `cache` keeps the digests of large files until they change.
    """
    files = _files(checkpoint_of(info), weights=config.load_format != "dummy", pooled=info.task != "generate")
    with ThreadPoolExecutor(THREADS) as pool:
        digests = dict(zip(files, pool.map(partial(_digest, cache=cache), files.values()), strict=True))
    settings = config.answer_settings() | {"device": info.device.partition(":")[0], "route": info.route}
    if config.rounding:
        settings["rounding"] = ROUNDING_REVISION
    if info.task != "generate":
        settings["pooling"] = [info.task, info.max_model_len]  # the window decides what truncation keeps
    if config.replaces_generation_config:  # by what it came to, since a folder's name says nothing
        settings["generation"] = [info.sampling_defaults, info.max_new_tokens]
    return hashlib.sha256(json.dumps([digests, settings], sort_keys=True).encode()).hexdigest()[:LENGTH]


def stamps(model: str) -> dict[str, Stamp]:
    """Returns a cheap stamp of each of a model's files, and none for a model that isn't found on this machine.

    If two results are equal, no file was written or replaced between them.
    """
    try:
        checkpoint = local_checkpoint(model)
    except LoadError:  # loading it will say what is wrong
        checkpoint = None
    if checkpoint is None:
        return {}
    try:
        files = _files(checkpoint, weights=True, pooled=True)
    except UnsupportedModel:  # its sentence-transformers files, which a model that generates doesn't read
        files = _files(checkpoint, weights=True, pooled=False)
    return {name: _stamp(path) for name, path in files.items()}


def _files(checkpoint: Checkpoint, *, weights: bool, pooled: bool) -> dict[str, Path]:
    names = [*SMALL_FILES, *(checkpoint.weight_files if weights else ())]
    if pooled:
        pipeline = Pipeline.read(checkpoint)
        names += [*pipeline.small_files, *(pipeline.weight_files if weights else ())]
        names += [] if checkpoint.path("tokenizer.json").is_file() else WORDPIECE_FILES
    paths = {name: checkpoint.path(name) for name in names}
    if isinstance(checkpoint, GgufCheckpoint):  # by their numbers, since anyone may rename them
        paths |= {f"{number}.gguf": checkpoint.folder / name for number, name in enumerate(checkpoint.weight_files)}
    return {name: path for name, path in paths.items() if path.is_file()}


def _stamp(path: Path) -> Stamp:
    """Returns a file's inode, size and times.

    Copying can keep a file's size and its time of modification, but nothing can set the time of its last change.
    """
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path, cache: Path) -> str:
    """Returns a file's SHA-256, from the cache if its stamp hasn't changed."""
    stamp, began = _stamp(path), time.time()
    _, size, _, changed_ns = stamp
    entry = cache / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with suppress(OSError, ValueError):  # it is missing, or half written
        *known, digest = json.loads(entry.read_text())
        if tuple(known) == stamp:
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if size >= REMEMBERED_BYTES and began - changed_ns / 1e9 >= SETTLED_SECONDS:
        with suppress(OSError):  # a full disk is no reason not to run
            _remember(entry, json.dumps([*stamp, digest]))
    return digest


def _remember(entry: Path, text: str) -> None:
    """Writes an entry of the cache, and removes the oldest ones past its limit."""
    entry.parent.mkdir(mode=0o700, exist_ok=True)
    entry.touch(mode=0o600)
    entry.write_text(text)
    for oldest in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-MAX_REMEMBERED]:
        oldest.unlink()
