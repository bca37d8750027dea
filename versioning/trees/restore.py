"""From a tree to a directory."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from cas.blobs import ObjectSource, shown
from cas.durability import write_all
from cas.errors import Conflict, NoSpace
from cas.references import StateRef
from versioning.trees.lock import workspace_lock
from versioning.trees.nodes import Directory, Entry, File, Symlink, decode_name
from versioning.trees.reader import TreeReader
from versioning.trees.scan import Scanner

_AT_ONCE = 5_000


def restore(source: ObjectSource, tree: StateRef, root: bytes, *, exclude: Sequence[str] = ()) -> None:
    """Make `root` match `tree`, without changing or deleting anything that is there.

    Whatever `root` already holds must be in the tree just so, or be excluded. A failure removes what was written.
    """
    wanted = dict(TreeReader(source).walk(tree))
    created = [] if os.path.isdir(root) else [(root, True)]
    os.makedirs(root, exist_ok=True)
    with workspace_lock(os.fsdecode(root), exclusive=True):
        try:
            _drop_present(wanted, root, exclude)
            _write(source, wanted, root, created)
        except BaseException:
            for path, is_folder in reversed(created):
                with suppress(OSError):
                    (os.rmdir if is_folder else os.unlink)(path)
            raise


def _drop_present(wanted: dict[bytes, Entry], root: bytes, exclude: Sequence[str]) -> None:
    for folder in Scanner(root, exclude=exclude).scan().folders:
        for name, present in folder.entries.items():
            path = (folder.path + b"/" + name)[len(root) + 1 :]
            entry = wanted.pop(path, None)
            if entry != present and not (isinstance(entry, Directory) and isinstance(present, Directory)):
                fault = "differs from the recorded one" if entry else "is not in the recorded tree"
                message = f"{shown(root + b'/' + path)} {fault}. Restore into an empty folder, or move it away."
                raise Conflict("DESTINATION_NOT_EMPTY", message, path=shown(path))


def _write(source: ObjectSource, wanted: dict[bytes, Entry], root: bytes, created: list[tuple[bytes, bool]]) -> None:
    """Every call here fails on an existing name, and links come last, so nothing is ever written through one."""
    files = [(root + b"/" + path, entry) for path, entry in wanted.items() if isinstance(entry, File)]
    if (size := sum(entry.content.size for _path, entry in files)) > shutil.disk_usage(root).free:
        raise NoSpace("DISK_FULL", f"The tree needs {size:,} bytes, more than {shown(root)} has free.")
    for path, entry in wanted.items():
        if isinstance(entry, Directory):
            os.mkdir(root + b"/" + path)
            created.append((root + b"/" + path, True))
    for start in range(0, len(files), _AT_ONCE):
        part = files[start : start + _AT_ONCE]
        for blob, (path, file) in zip(source.fetch([file.content for _path, file in part]), part, strict=True):
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            created.append((path, False))
            try:
                for chunk in blob.chunks():
                    write_all(fd, chunk)
                if file.executable:
                    os.fchmod(fd, 0o600 | file.executable)
            finally:
                os.close(fd)
    for path, entry in wanted.items():
        if isinstance(entry, Symlink):
            os.symlink(decode_name(entry.target), root + b"/" + path)
            created.append((root + b"/" + path, False))
