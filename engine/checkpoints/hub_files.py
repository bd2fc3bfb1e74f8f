"""Downloads files of a repository on the Hugging Face hub, or stretches of them. Its errors say what to do."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, utils
from tqdm import tqdm

from engine.checkpoints.local import files_in
from engine.types.errors import LoadError

Progress = Callable[[int, int], None]  # bytes done, bytes in all


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, of which `folder` holds the files that have been downloaded."""

    repository: str
    folder: Path  # named after the commit
    cache: str | None

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each of its files, by name. It needs no network, since `download` has the list kept."""
        try:
            tree = huggingface_hub.get_cached_repo_tree(
                self.repository, revision=self.folder.name, cache_dir=self.cache
            )
        except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that another program filled
            return {name: (self.folder / name).stat().st_size for name in files_in(self.folder)}
        return {file.path: file.size for file in tree}

    def fetch(self, name: str, start: int, end: int) -> bytes:
        """Returns a stretch of a file, without downloading the rest."""
        url = huggingface_hub.hf_hub_url(self.repository, name, revision=self.folder.name)
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options: dict[str, Any] = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with _explained(self.repository, self.folder.name), utils.http_stream_backoff("GET", url, **options) as answer:
            utils.hf_raise_for_status(answer)
            position, data = start if answer.status_code == 206 else 0, bytearray()  # a mirror may ignore the range
            for chunk in answer.iter_bytes():
                data += chunk[max(start - position, 0) : end - position]
                if (position := position + len(chunk)) >= end:
                    return bytes(data)
        raise LoadError(f"The hub sent less of {name} than it lists. Try again.")


def download(
    repository: str, revision: str | None, cache: str | None, files: list[str], on_progress: Progress | None = None
) -> Snapshot:
    """Downloads those of these files that the repository has. Raises `LoadError`."""
    logging.getLogger(huggingface_hub.snapshot_download.__module__).addFilter(_is_news)
    with _explained(repository, revision), _reporting_bar(on_progress) as bar:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, cache_dir=cache, allow_patterns=files, tqdm_class=bar
        )
    return Snapshot(repository, Path(folder), cache)


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the hub's warning that a repository has none of the files, which is usual for one of GGUF files."""
    return not record.getMessage().startswith("No files matched")


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """Turns the hub's errors into a `LoadError` that says what to do."""
    try:
        yield
    except errors.HFValidationError as error:
        raise LoadError(f"{model} is neither a folder, a file nor a hub id such as organisation/name.") from error
    except errors.GatedRepoError as error:
        raise LoadError(f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN to your token.") from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"{model} has no revision {revision}.") from error
    except errors.RepositoryNotFoundError as error:
        advice = "Check the name; a private model needs HF_TOKEN."
        raise LoadError(f"{model} is not a folder or a file, and isn't on the hub. {advice}") from error
    except (OSError, errors.HTTPError) as error:
        reason = " ".join(str(error.__cause__ or error).split())
        raise LoadError(f"{model} is not a folder or a file, and can't be downloaded: {reason}") from error


@contextmanager
def _reporting_bar(on_progress: Progress | None) -> Iterator[type[tqdm]]:
    """Yields a tqdm class that draws nothing, and passes its progress on until the block ends.

    A bar that the hub leaves open draws once more whenever it is collected, which may be during another download.
    """

    class ReportingBar(tqdm):
        """The hub counts bytes received and bytes written on separate bars; progress is the further of the two."""

        furthest = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            if on_progress and self.unit == "B" and self.total:
                ReportingBar.furthest = max(ReportingBar.furthest, min(self.n, self.total))
                on_progress(int(ReportingBar.furthest), int(self.total))

    try:
        yield ReportingBar
    finally:
        on_progress = None
