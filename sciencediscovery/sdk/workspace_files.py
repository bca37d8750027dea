"""Reading and writing single files in a workspace. Paths that lead out of it are refused, and so are symlinks."""

import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from cas import limits
from cas.blobs import Blob, ObjectSource, blob_of_file
from cas.errors import Conflict, Invalid, NoSpace, NotFound
from cas.references import DataRef, sha256
from cas.system.durability import sync, write_all
from sciencediscovery.protocol import every
from sciencediscovery.protocol.artifacts import ListMaterialized
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.recording.workspaces import PathLike
from versioning.records.descriptors import logical_path
from versioning.trees.scan import check_workspace

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


class WorkspaceFiles:
    def __init__(self, project: ProjectConnection, workspace: PathLike) -> None:
        self._backend = project.backend
        self._as_given = os.path.abspath(workspace)
        self.path = Path(os.fsdecode(check_workspace(workspace, project.data_dir)))

    @property
    def key(self) -> str:
        """The workspace's id in the store. It includes the inode, since two containers may each have a `/work`."""
        return sha256(b"%d %s" % (self.path.stat().st_ino, os.fsencode(self.path)))

    def require(self) -> None:
        if not self.path.is_dir():
            raise Invalid("INVALID_WORKSPACE", f"{self.path} does not exist.")

    def relative(self, path: PathLike) -> str:
        """`path` relative to the workspace. A string must be relative already, but a `Path` may be absolute."""
        if not isinstance(path, str):
            for root in (self.path, self._as_given):
                with suppress(ValueError):
                    path = Path(path).relative_to(root)
        text = os.fspath(path)
        logical_path(text)  # Raises unless it is a valid path for an artifact.
        return text

    def materialized(self) -> list[str]:
        """The ids of the versions that were copied here, and whose path still holds a file, edited or not."""
        placed = every(self._backend.call, ListMaterialized(self.key, limit=5_000))
        return [copy.version_id for copy in placed if os.path.isfile(self.path / copy.path)]

    def stamps(self, exclude: Sequence[str]) -> dict[str, tuple[int, int]]:
        """The size and mtime of each regular file. Skips whatever vanishes meanwhile or cannot be listed."""
        patterns = _patterns(exclude)
        found = {}
        pending = [""]  # Folders to list, each as a prefix that ends in "/".
        while pending:
            prefix = pending.pop()
            with suppress(OSError), os.scandir(self.path / prefix) as items:
                for item in items:
                    is_folder = item.is_dir(follow_symlinks=False)
                    path = f"{prefix}{item.name}/" if is_folder else prefix + item.name
                    if patterns and patterns.match_file(path):
                        continue
                    if is_folder:
                        pending.append(path)
                    elif item.is_file(follow_symlinks=False):
                        with suppress(FileNotFoundError):
                            status = item.stat(follow_symlinks=False)
                            found[path] = status.st_size, status.st_mtime_ns
            limits.check(len(found), limits.TREE_ENTRIES, "Entries in a workspace")
        return found

    def read(self, path: str) -> Blob:
        try:
            with self._open_parent(path, create=False) as (parent, name):
                _require_regular(os.lstat(name, dir_fd=parent), path)
        except FileNotFoundError:
            raise NotFound("PATH_NOT_FOUND", f"The workspace {self.path} holds nothing at {path}.") from None
        return blob_of_file(self.path / path, "data")

    def place(self, source: ObjectSource, content: DataRef, path: str) -> None:
        """Write an object to `path` atomically, unless the file has those bytes already. Nothing is ever replaced."""
        with self._open_parent(path, create=True) as (parent, name):
            if _has_content(parent, name, content, path):
                return
            if content.size > shutil.disk_usage(self.path).free:
                raise NoSpace("DISK_FULL", f"{path} needs {content.size:,} bytes, more than {self.path} has free.")
            temporary = f".transfer-{uuid.uuid4().hex}"
            fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            try:
                for blob in source.fetch([content]):
                    for chunk in blob.chunks():
                        write_all(fd, chunk)
                sync(fd)
                os.link(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
            except FileExistsError:
                if not _has_content(parent, name, content, path):
                    raise
            finally:
                os.close(fd)
                os.unlink(temporary, dir_fd=parent)
            sync(parent)

    @contextmanager
    def _open_parent(self, path: str, *, create: bool) -> Iterator[tuple[int, str]]:
        """Yield the descriptor of the folder that holds `path`, and the file's name in it.

        Each folder is opened from the one above it, so swapping a folder for a symlink cannot lead us outside.
        """
        *folders, name = path.split("/")
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for folder in folders:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=fd)
                if not stat.S_ISDIR(os.lstat(folder, dir_fd=fd).st_mode):
                    raise Invalid("INVALID_PATH", f"{path!r} lies under {folder!r}, which is a symlink or a file.")
                outer, fd = fd, os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(outer)
            yield fd, name
        finally:
            os.close(fd)


def _patterns(exclude: Sequence[str]) -> "GitIgnoreSpec | None":
    if not exclude:
        return None
    from pathspec import GitIgnoreSpec  # slow to import

    try:
        return GitIgnoreSpec.from_lines([exclude] if isinstance(exclude, str) else exclude)
    except ValueError as error:
        raise Invalid("INVALID_PATTERN", f"{error}.") from None


def _require_regular(status: os.stat_result, path: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise Invalid("INVALID_PATH", f"{path!r} is a symlink, a folder or a special file. Name a regular file.")


def _has_content(parent: int, name: str, content: DataRef, path: str) -> bool:
    """True if the file has that content, and False if there is no file. Raises if something else is there."""
    try:
        status = os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return False
    _require_regular(status, path)
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb") as file:
        if status.st_size == content.size and hashlib.file_digest(file, "sha256").hexdigest() == content.hex:
            return True
    raise Conflict("DESTINATION_EXISTS", f"{path} holds other content, which stays. Choose another path.", path=path)
