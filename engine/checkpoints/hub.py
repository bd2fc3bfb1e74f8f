"""Finds a checkpoint in a folder or on the Hugging Face hub. The small files come first, the weights on request."""

import glob
import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled
from tqdm import tqdm

from engine.checkpoints.checkpoint import SMALL_FILES, TOKENIZER_FILES, WORDPIECE_FILES, Checkpoint
from engine.checkpoints.sentence_transformers import PIPELINE_FILES
from engine.host.progress import ProgressBar
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig, LoadError

Progress = Callable[[int, int], None]  # bytes done, bytes in all

FIRST_FILES = [*SMALL_FILES, *PIPELINE_FILES]


def find_checkpoint(
    model: str, revision: str | None = None, download_dir: str | None = None, files: list[str] = FIRST_FILES
) -> Checkpoint:
    """Returns the checkpoint in a folder, or fetches a hub model's small files. Raises `LoadError`.

    A `revision` that is a commit needs no network once its files have been fetched.
    """
    if (folder := Path(model).expanduser()).is_dir():
        return Checkpoint(folder.resolve())
    folder = _download(model, revision, download_dir, files, lambda done, total: None)
    if "tokenizer.json" in files and not (folder / "tokenizer.json").is_file():
        _download(model, folder.name, download_dir, WORDPIECE_FILES, lambda done, total: None)
    return Checkpoint(folder, revision=folder.name)


def configured_checkpoint(config: EngineConfig) -> Checkpoint:
    """Finds an engine's checkpoint, with the tokenizer and the overrides that its settings name."""
    checkpoint = replace(
        find_checkpoint(config.model, config.revision, config.download_dir), overrides=config.hf_overrides
    )
    if (source := config.tokenizer or config.model) == config.model and not config.tokenizer_revision:
        return checkpoint
    tokenizer = find_checkpoint(source, config.tokenizer_revision, config.download_dir, TOKENIZER_FILES)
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
    hidden = bool(on_progress) or are_progress_bars_disabled()
    with ProgressBar(desc=f"Downloading {model}", unit="B", unit_scale=True, disable=hidden) as bar:

        def draw(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        _download(model, checkpoint.revision, download_dir, missing, on_progress or draw)


def _download(model: str, revision: str | None, cache: str | None, files: list[str], on_progress: Progress) -> Path:
    """Downloads these files and returns their folder. The hub's errors become a `LoadError` that says what to do."""
    bar = _reporting_bar(on_progress)
    try:
        return Path(snapshot_download(model, revision=revision, cache_dir=cache, allow_patterns=files, tqdm_class=bar))
    except errors.HFValidationError as error:
        raise LoadError(f"{model} is neither a folder nor a hub id such as organisation/name.") from error
    except errors.GatedRepoError as error:
        raise LoadError(f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN to your token.") from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"{model} has no revision {revision}.") from error
    except errors.RepositoryNotFoundError as error:
        message = f"{model} is not a folder, and isn't on the hub. Check the name; a private model needs HF_TOKEN."
        raise LoadError(message) from error
    except (OSError, errors.HTTPError) as error:
        reason = " ".join(str(error.__cause__ or error).split())
        raise LoadError(f"{model} is not a folder, and can't be downloaded: {reason}") from error


def _reporting_bar(on_progress: Progress) -> type[tqdm]:
    """Returns a tqdm class that draws nothing, and passes its progress on."""

    class ReportingBar(tqdm):
        """The hub counts bytes received and bytes written on separate bars; progress is the further of the two."""

        furthest = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            if self.unit == "B" and self.total:
                ReportingBar.furthest = max(ReportingBar.furthest, min(self.n, self.total))
                on_progress(int(ReportingBar.furthest), int(self.total))

    return ReportingBar
