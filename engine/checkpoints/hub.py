"""Finds a checkpoint on this machine or on the Hugging Face hub. The small files come first, the weights on request."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from huggingface_hub.utils.tqdm import are_progress_bars_disabled

from engine.checkpoints.checkpoint import (
    SMALL_FILES,
    TOKENIZER_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    WORDPIECE_FILES,
    Checkpoint,
)
from engine.checkpoints.gguf.checkpoint import GgufCheckpoint
from engine.checkpoints.hub_files import Progress, Snapshot, download
from engine.checkpoints.local import choose_gguf, local_checkpoint, refuse_adapter
from engine.checkpoints.sentence_transformers import PIPELINE_FILES
from engine.host.progress import ProgressBar
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig

FIRST_FILES = [*SMALL_FILES, *PIPELINE_FILES]


def find_checkpoint(model: str, revision: str | None = None, download_dir: str | None = None) -> Checkpoint:
    """Returns the checkpoint on this machine, or fetches a hub model's small files. Raises `LoadError`.

    A `revision` that is a commit needs no network once its files have been fetched.
    """
    if checkpoint := local_checkpoint(model):
        return checkpoint
    repository, _, wanted = model.partition(":")
    snapshot = download(repository, revision, download_dir, [] if wanted else FIRST_FILES)
    is_ordinary = not wanted and any((snapshot.folder / name).is_file() for name in (WEIGHTS, WEIGHTS_INDEX))
    if not is_ordinary and (file := choose_gguf(repository, snapshot.sizes, wanted)):
        return GgufCheckpoint(snapshot.folder, snapshot.folder.name, file=file, remote=snapshot)
    if not is_ordinary:
        refuse_adapter(repository, snapshot.sizes)
    return _with_vocabulary(snapshot)


def find_files(source: str, revision: str | None, download_dir: str | None, files: list[str]) -> Checkpoint:
    """Returns a folder, or fetches just these files of a hub repository. Raises `LoadError`."""
    if (folder := Path(source).expanduser()).is_dir():
        return Checkpoint(folder.resolve())
    snapshot = download(source, revision, download_dir, files)
    return (
        _with_vocabulary(snapshot) if "tokenizer.json" in files else Checkpoint(snapshot.folder, snapshot.folder.name)
    )


def _with_vocabulary(snapshot: Snapshot) -> Checkpoint:
    """Returns a snapshot's checkpoint, having fetched what stands in for a missing tokenizer.json."""
    if not (snapshot.folder / "tokenizer.json").is_file():
        download(snapshot.repository, snapshot.folder.name, snapshot.cache, WORDPIECE_FILES)
    return Checkpoint(snapshot.folder, snapshot.folder.name)


def configured_checkpoint(config: EngineConfig) -> Checkpoint:
    """Finds an engine's checkpoint, with the tokenizer and the overrides that its settings name."""
    checkpoint = replace(
        find_checkpoint(config.model, config.revision, config.download_dir), overrides=config.hf_overrides
    )
    if (source := config.tokenizer or config.model) == config.model and not config.tokenizer_revision:
        return checkpoint
    tokenizer = find_files(source, config.tokenizer_revision, config.download_dir, TOKENIZER_FILES)
    if not tokenizer.has_tokenizer:
        raise InvalidConfig(f"tokenizer must name a place with a tokenizer.json, and {source} has none.", "tokenizer")
    return replace(checkpoint, tokenizer_folder=tokenizer.folder)


def fetch_weights(
    model: str,
    checkpoint: Checkpoint,
    on_progress: Progress | None = None,
    download_dir: str | None = None,
    others: Sequence[str] = (),
) -> None:
    """Downloads a hub checkpoint's missing weights, and any `others` of its files.

    Without `on_progress`, a bar is drawn on standard error.
    """
    missing = [
        glob.escape(name) for name in (*checkpoint.weight_files, *others) if not (checkpoint.folder / name).is_file()
    ]
    if not missing or checkpoint.revision is None:
        return
    missing += checkpoint.other_weight_files if WEIGHTS in missing else []
    hidden = bool(on_progress) or are_progress_bars_disabled()
    with ProgressBar(desc=f"Downloading {model}", unit="B", unit_scale=True, disable=hidden) as bar:

        def draw(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        download(model.partition(":")[0], checkpoint.revision, download_dir, missing, on_progress or draw)
