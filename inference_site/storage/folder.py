"""The file storage in a folder. What it has saved or removed stays so after a power cut."""

import fcntl
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from django.core.files import File
from django.core.files.storage import FileSystemStorage

from inference_site.common.disk import check_room, locked, sync


class Folder(FileSystemStorage):
    def _save(self, name: str, content: File) -> str:
        root = Path(self.location)
        check_room(next(folder for folder in (root, *root.parents) if folder.exists()), content.size)
        name = super()._save(name, content)  # type: ignore[misc]
        sync(root / name, *(root / folder for folder in Path(name).parents))
        with suppress(PermissionError):  # then the root is older than we are
            sync(root.parent)
        return name

    def delete(self, name: str) -> None:
        """Raises `BlockingIOError` while a backup is being taken."""
        with suppress(FileNotFoundError), locked(Path(self.location), fcntl.LOCK_SH | fcntl.LOCK_NB):
            super().delete(name)
            sync(Path(self.path(name)).parent)


def removals_paused(root: Path) -> AbstractContextManager[None]:
    """Keeps every process from removing files, so that all those that the database names can be copied."""
    return locked(root, fcntl.LOCK_EX)
