"""Finds a checkpoint in a folder or on the Hugging Face hub. The small files come first, the weights on request."""

import glob
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm import tqdm

from engine.checkpoints.checkpoint import SMALL_FILES, Checkpoint
from engine.types.errors import LoadError

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def find_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Returns the checkpoint in a folder, or fetches a hub model's small files. Raises `LoadError`.

    A `revision` that is a commit needs no network once its files have been fetched.
    """
    if (folder := Path(model).expanduser()).is_dir():
        return Checkpoint(folder.resolve())
    folder = _download(model, revision, SMALL_FILES, lambda done, total: None)
    return Checkpoint(folder, revision=folder.name)


def fetch_weights(model: str, checkpoint: Checkpoint, on_progress: Progress | None = None) -> None:
    """Downloads a hub checkpoint's missing weights. Without `on_progress`, a bar is drawn on standard error."""
    missing = [name for name in checkpoint.weight_files if not (checkpoint.folder / name).is_file()]
    if missing and checkpoint.revision is not None:
        _download(model, checkpoint.revision, [glob.escape(name) for name in missing], on_progress)


def _download(model: str, revision: str | None, files: list[str], on_progress: Progress | None) -> Path:
    """Downloads these files and returns their folder. The hub's errors become a `LoadError` that says what to do."""
    bar = _reporting_bar(on_progress) if on_progress else None
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files, tqdm_class=bar))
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
