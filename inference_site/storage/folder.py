"""The file storage in a folder. What it has saved or removed stays so after a power cut."""

import fcntl
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from django.core.files import File
from django.core.files.storage import FileSystemStorage

from inference_site.common.disk import check_room, locked, sync


class Folder(FileSystemStorage):
    """Django's storage in a folder, which also syncs each change and refuses a file that would fill the disk."""

    def _save(self, name: str, content: File) -> str:
        root = Path(self.location)
        check_room(next(folder for folder in (root, *root.parents) if folder.exists()), content.size)
        name = super()._save(name, content)  # type: ignore[misc]
        sync(root / name, *(root / folder for folder in Path(name).parents))
        with suppress(PermissionError):  # a parent that we can't read is one in which we didn't create the root
            sync(root.parent)
        return name

    def delete(self, name: str) -> None:
        """Removes a file and syncs its folder. Raises `BlockingIOError` while a backup is being taken."""
        with suppress(FileNotFoundError), locked(Path(self.location), fcntl.LOCK_SH | fcntl.LOCK_NB):
            super().delete(name)
            sync(Path(self.path(name)).parent)


def removals_paused(root: Path) -> AbstractContextManager[None]:
    """Returns a lock that keeps every process from removing files, so that a backup finds all that its rows name."""
    return locked(root, fcntl.LOCK_EX)
