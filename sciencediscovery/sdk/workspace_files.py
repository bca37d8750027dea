"""Single files of a workspace. No path leads out of it, and no symlink is followed."""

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
from cas.system.durability import write_all
from sciencediscovery.protocol import every
from sciencediscovery.protocol.artifacts import ListMaterialized
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.recording.workspaces import PathLike
from versioning.records.descriptors import logical_path
from versioning.trees.scan import check_workspace

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


class Folder:
    def __init__(self, project: ProjectConnection, workspace: PathLike) -> None:
        self._backend = project.backend
        self._as_given = os.path.abspath(workspace)
        self.path = Path(os.fsdecode(check_workspace(workspace, project.data_dir)))

    @property
    def key(self) -> str:
        """With the inode, since `/work` in two containers is two workspaces."""
        return sha256(b"%d %s" % (self.path.stat().st_ino, os.fsencode(self.path)))

    def require(self) -> None:
        if not self.path.is_dir():
            raise Invalid("INVALID_WORKSPACE", f"{self.path} does not exist.")

    def relative(self, path: PathLike) -> str:
        """Text must be a logical path. A `Path` may also be an absolute one inside the workspace."""
        for root in () if isinstance(path, str) else (self.path, self._as_given):
            with suppress(ValueError):
                path = Path(path).relative_to(root)
        logical_path(text := os.fspath(path))
        return text

    def materialized(self) -> list[str]:
        """The ids of the versions that were copied here, and whose path still holds a file, edited or not."""
        placed = every(self._backend.call, ListMaterialized(self.key, limit=5_000))
        return [copy.version_id for copy in placed if os.path.isfile(self.path / copy.path)]

    def stamps(self, exclude: Sequence[str]) -> dict[str, tuple[int, int]]:
        """The size and mtime of each regular file. What vanishes or cannot be listed meanwhile is passed over."""
        patterns, found, pending = _patterns(exclude), {}, [""]
        while pending:
            prefix = pending.pop()
            with suppress(OSError), os.scandir(self.path / prefix) as items:
                for item in items:
                    path = prefix + item.name + "/" * item.is_dir(follow_symlinks=False)
                    if patterns and patterns.match_file(path):
                        continue
                    if path.endswith("/"):
                        pending.append(path)
                    elif item.is_file(follow_symlinks=False):
                        with suppress(FileNotFoundError):
                            status = item.stat(follow_symlinks=False)
                            found[path] = status.st_size, status.st_mtime_ns
            limits.check(len(found), limits.TREE_ENTRIES, "Entries in a workspace")
        return found

    def read(self, path: str) -> Blob:
        try:
            with self._parent(path, create=False) as (parent, name):
                _require_regular(os.lstat(name, dir_fd=parent), path)
        except FileNotFoundError:
            raise NotFound("PATH_NOT_FOUND", f"The workspace {self.path} holds nothing at {path}.") from None
        return blob_of_file(self.path / path, "data")

    def place(self, source: ObjectSource, content: DataRef, path: str) -> None:
        """Put verified bytes at `path` all at once, unless they are there. Nothing is ever replaced."""
        with self._parent(path, create=True) as (parent, name):
            if _holds(parent, name, content, path):
                return
            if content.size > shutil.disk_usage(self.path).free:
                raise NoSpace("DISK_FULL", f"{path} needs {content.size:,} bytes, more than {self.path} has free.")
            temporary = f".transfer-{uuid.uuid4().hex}"
            fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            try:
                for blob in source.fetch([content]):
                    for chunk in blob.chunks():
                        write_all(fd, chunk)
                os.fsync(fd)
                os.link(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
            except FileExistsError:
                if not _holds(parent, name, content, path):
                    raise
            finally:
                os.close(fd)
                os.unlink(temporary, dir_fd=parent)
            os.fsync(parent)

    @contextmanager
    def _parent(self, path: str, *, create: bool) -> Iterator[tuple[int, str]]:
        """The open folder that holds `path`, and the name in it. Going by descriptor, a link swapped in is no use."""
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


def _holds(parent: int, name: str, content: DataRef, path: str) -> bool:
    """Whether `content` is there already. Anything else that is there is refused."""
    try:
        _require_regular(status := os.lstat(name, dir_fd=parent), path)
    except FileNotFoundError:
        return False
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb") as file:
        if status.st_size == content.size and hashlib.file_digest(file, "sha256").hexdigest() == content.hex:
            return True
    raise Conflict("DESTINATION_EXISTS", f"{path} holds other content, which stays. Choose another path.", path=path)
