"""Writing an export or a bundle: whole or not at all, and never over something else."""

import filecmp
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cas.blobs import shown
from cas.errors import Conflict
from cas.system.durability import sync, sync_directory


@contextmanager
def building(destination: Path) -> Iterator[Path]:
    """Yield a temporary path at which to build a file or folder. If the block succeeds, sync it and move it into place.

    A folder may replace an empty folder, and an existing file with the same bytes is left as it is. If anything else is
    at `destination`, this raises `DESTINATION_EXISTS`.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=destination.parent) as folder:
        partial = Path(folder, "partial")
        yield partial
        if partial.is_file() and destination.is_file() and filecmp.cmp(partial, destination, shallow=False):
            return
        require_free(destination, for_folder=partial.is_dir())
        for path in (*partial.rglob("*"), partial):
            if path.is_dir():
                sync_directory(path)
            else:
                with open(path, "rb") as file:
                    sync(file.fileno())
        partial.rename(destination)
    sync_directory(destination.parent)


def require_free(destination: Path, *, for_folder: bool = False) -> None:
    """Raise if something is at `destination`. With `for_folder`, an empty folder may be there."""
    if for_folder and destination.is_dir() and not any(destination.iterdir()):
        return
    if os.path.lexists(destination):
        raise Conflict("DESTINATION_EXISTS", f"{shown(destination)} exists. Remove it, or export to another name.")
