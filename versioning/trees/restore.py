"""From a tree to a directory."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from cas.blobs import ObjectSource, shown
from cas.errors import Conflict, NoSpace
from cas.references import StateRef
from cas.system import parallel
from cas.system.durability import write_chunks
from versioning.trees.lock import workspace_lock
from versioning.trees.nodes import Directory, Entry, File, Symlink, decode_name
from versioning.trees.reader import TreeReader
from versioning.trees.scan import Scanner


def restore(source: ObjectSource, tree: StateRef, root: bytes, *, exclude: Sequence[str] = ()) -> None:
    """Make `root` match `tree`, without changing or deleting anything that is there.

    Whatever `root` already holds must match the tree or be excluded. A failure removes what was written.
    """
    wanted = dict(TreeReader(source).walk(tree))
    is_new = not os.path.isdir(root)
    os.makedirs(root, exist_ok=True)
    with workspace_lock(os.fsdecode(root), exclusive=True):
        if not is_new:
            _drop_present(wanted, root, exclude)
        entries = [(root + b"/" + path, entry) for path, entry in wanted.items()]
        try:
            _write(source, entries, root)
        except BaseException as error:
            if is_new:
                entries.insert(0, (root, Directory("", tree)))
            _remove_written(entries, error)
            raise


def _remove_written(entries: list[tuple[bytes, Entry]], error: BaseException) -> None:
    # If we failed because a name was taken, that file is somebody else's, and must stay.
    taken = (error.filename, error.filename2) if isinstance(error, FileExistsError) else ()
    for path, entry in reversed(entries):
        if path in taken:
            continue
        with suppress(OSError):
            if isinstance(entry, Directory):
                os.rmdir(path)
            else:
                os.unlink(path)


def _drop_present(wanted: dict[bytes, Entry], root: bytes, exclude: Sequence[str]) -> None:
    """Take out of `wanted` what `root` holds already. Raises if it holds anything else that is not excluded."""
    for folder in Scanner(root, exclude=exclude).scan().folders:
        for name, present in folder.entries.items():
            path = (folder.path + b"/" + name)[len(root) + 1 :]
            entry = wanted.pop(path, None)
            if entry != present and not (isinstance(entry, Directory) and isinstance(present, Directory)):
                fault = "differs from the recorded one" if entry else "is not in the recorded tree"
                message = f"{shown(root + b'/' + path)} {fault}. Restore into an empty folder, or move it away."
                raise Conflict("DESTINATION_NOT_EMPTY", message, path=shown(path))
    # A wanted path that exists, though the scan did not list it, is excluded. Leave it and all below it alone.
    kept = tuple(path + b"/" for path in wanted if exclude and os.path.lexists(root + b"/" + path))
    for path in [path for path in wanted if (path + b"/").startswith(kept)]:
        del wanted[path]


def _write(source: ObjectSource, entries: list[tuple[bytes, Entry]], root: bytes) -> None:
    """Every call here fails on an existing name, and symlinks come last, so nothing is written through a symlink."""
    files = [(path, entry) for path, entry in entries if isinstance(entry, File)]
    sizes = [entry.content.size for _path, entry in files]
    if sum(sizes) > shutil.disk_usage(root).free:
        raise NoSpace("DISK_FULL", f"The tree needs {sum(sizes):,} bytes, more than {shown(root)} has free.")
    for path, entry in entries:
        if isinstance(entry, Directory):
            os.mkdir(path)
    parallel.spread(partial(_write_files, source), parallel.shares_of(files, sizes), uses_store=True)
    for path, entry in entries:
        if isinstance(entry, Symlink):
            os.symlink(decode_name(entry.target), path)


def _write_files(source: ObjectSource, files: Sequence[tuple[bytes, File]]) -> None:
    for blob, (path, file) in zip(source.fetch([file.content for _path, file in files]), files, strict=True):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            write_chunks(fd, blob.chunks(), blob.ref.size)
            if file.executable:
                os.fchmod(fd, 0o600 | file.executable)
        finally:
            os.close(fd)
