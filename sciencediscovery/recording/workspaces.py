"""Where a run's files come from: a directory on this machine, or a tree in the store."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from cas.errors import Invalid, file_errors
from cas.references import DataRef, StateRef, digest_of, sha256
from sciencediscovery.protocol.backend import Backend, ProjectConnection
from sciencediscovery.protocol.objects import WhoAmI
from sciencediscovery.recording.outbox import Outbox
from versioning.records.kinds import Fidelity
from versioning.trees.edit import edit_tree
from versioning.trees.lock import workspace_lock
from versioning.trees.nodes import EMPTY_TREE, File
from versioning.trees.reader import TreeReader
from versioning.trees.restore import restore
from versioning.trees.scan import ScannedFolder, Scanner, check_workspace
from versioning.trees.trust import StatCache

PathLike = str | os.PathLike[str]


class Captured(NamedTuple):
    tree: StateRef
    fidelity: list[Fidelity]


class Workspace(Protocol):
    def capture(self, outbox: Outbox) -> AbstractContextManager[Captured]:
        """Put the files as they are now in the outbox, and keep writers away until the block has sent them."""


class StoredTree:
    """The workspace of a run that has no directory. It changes only by `edit`."""

    def __init__(self, tree: StateRef = EMPTY_TREE.ref) -> None:
        self.tree = tree

    def edit(self, backend: Backend, outbox: Outbox, files: Mapping[bytes, tuple[DataRef, bool] | None]) -> None:
        if files:
            self.tree = edit_tree(TreeReader(backend), self.tree, files, outbox.add)

    @contextmanager
    def capture(self, outbox: Outbox) -> Iterator[Captured]:
        outbox.add(EMPTY_TREE)
        outbox.workspace_objects = lambda: [EMPTY_TREE]
        yield Captured(self.tree, [])


class Directory:
    """The workspace of a run that works in a directory on this machine."""

    def __init__(
        self, project: ProjectConnection, path: PathLike, *, exclude: Sequence[str] = (), trust_stat: bool = False
    ) -> None:
        self._backend = project.backend
        self._root = check_workspace(path, project.data_dir)
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self._trust_stat = trust_stat
        self._scanner = Scanner(self._root, exclude=self._exclude, trust_stat=trust_stat)
        self.path = Path(os.fsdecode(self._root))
        self.key = sha256(self._root)
        if trust_stat:
            with suppress(OSError, msgspec.DecodeError):  # Without a cache, every file is hashed.
                self._scanner.stat_cache = msgspec.msgpack.decode(self._cache_file().read_bytes(), type=StatCache)

    @contextmanager
    def capture(self, outbox: Outbox) -> Iterator[Captured]:
        with file_errors(), workspace_lock(self.path, exclusive=True):
            # While workers hash, open the store with a cheap call. For a data directory, that starts Django.
            snapshot = self._scanner.scan(meanwhile=lambda: self._backend.call(WhoAmI()))
            for folder in snapshot.folders:
                if not outbox.is_rooted(folder.record.ref):
                    self._refuse_own_store(folder)
                    outbox.add_folder(folder)
            outbox.workspace_objects = lambda: (
                blob for folder in snapshot.folders for blob in (*folder.files(), folder.record)
            )
            yield Captured(snapshot.tree, snapshot.fidelity)

    def restore(self, tree: StateRef) -> None:
        with file_errors():
            restore(self._backend, tree, self._root, exclude=self._exclude)

    def save_stat_cache(self) -> None:
        """Let the next process trust what this one has hashed."""
        if self._trust_stat:
            with suppress(OSError):
                cache = self._cache_file()
                cache.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=cache.parent, delete=False) as file:
                    file.write(msgspec.msgpack.encode(self._scanner.stat_cache))
                os.replace(file.name, cache)

    def _cache_file(self) -> Path:
        import platformdirs

        return platformdirs.user_cache_path("sciencediscovery") / "stat" / self.key

    def _refuse_own_store(self, folder: ScannedFolder) -> None:
        """Look for the store's id file. Comparing paths would miss a server's store, or ours behind a bind mount."""
        marker = folder.entries.get(b"store-id")
        if not isinstance(marker, File):
            return
        store_id = self._backend.call(WhoAmI()).store_id
        if marker.content.digest == digest_of(store_id.encode()):
            raise Invalid(
                "STORE_INSIDE_WORKSPACE",
                f"The store {os.fsdecode(folder.path)} must be outside the workspace {self.path}.",
            )
