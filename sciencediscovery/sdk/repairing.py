"""The client's half of a repair: ask what is damaged, search the sources for it, and send only the good copies."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cas import limits
from cas.blobs import Blob, shown
from cas.errors import Error, Invalid, file_errors
from cas.references import Ref, sha256_file
from sciencediscovery.exchange.copies import Copy, CopyFinder
from sciencediscovery.exchange.oci.layout import is_layout
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.protocol.backend import Backend

_BATCH_BYTES = 16 * limits.MIB
_MOST_SKIPPED = 100


class Repairer:
    """Repairs from `sources`. `repaired` and `skipped` gather the results of every call of `repair_known_damage`."""

    def __init__(self, backend: Backend, sources: Sequence[str], progress: Callable[[str], None]) -> None:
        self._backend, self._progress = backend, progress
        self.repaired: list[ops.RepairedObject] = []
        self.skipped: dict[str, ops.SkippedPath] = {}
        self._searched_for: set[Ref] = set()
        with file_errors():
            self._folders = [path for path in sources if _is_folder(path)]
            self._files = [path for path in sources if path not in self._folders]
            self._archives = [path for path in self._files if is_layout(Path(path))]
        self._digests: dict[str, str] = {}  # Of the files, by path.
        self._waiting: list[tuple[Blob, str]] = []  # Small copies and their paths, to be sent together.
        self._waiting_bytes = 0

    @property
    def has_many_copies(self) -> bool:
        """Whether the sources may hold copies of objects that `examine_files` cannot ask about."""
        return bool(self._folders or self._archives)

    def examine_files(self) -> bool:
        """Have the store re-hash its own copy of each file. Returns whether a full verify has seen the known damage."""
        first_page = self._backend.call(
            ops.FindDamagedObjects()
        )  # Refuses a caller who may not repair, before we read.
        with file_errors():
            for path in self._files:
                self._progress(f"Reading {shown(path)}")
                self._digests[path] = "sha256:" + sha256_file(path).hash
        if self._digests:
            first_page = self._backend.call(ops.FindDamagedObjects(examine=list(self._digests.values())))
        return first_page.seen_by_full_verify

    def repair_known_damage(self) -> None:
        wanted = [ref for ref in self._damaged() if ref not in self._searched_for]
        self._searched_for.update(wanted)
        finder = CopyFinder(wanted, self._skip, self._progress)
        for copy in self._copies(finder):
            for ref in copy.refs:
                if isinstance(copy.content, bytes):
                    self._add_waiting(Blob(ref, copy.content), copy.path)
                elif not self._send_stream(Blob(ref, copy.content), copy.path):
                    finder.want([ref])
        self._send_waiting()

    def skip_unused_files(self) -> None:
        damaged = {ref.digest for ref in self._searched_for}
        for path, digest in self._digests.items():
            if digest not in damaged and path not in self._archives:
                self._skip(path, f"It is not a copy of a damaged object. Its digest is {digest}.")

    def _damaged(self) -> Iterator[Ref]:
        cursor = None
        while True:
            page = self._backend.call(ops.FindDamagedObjects(cursor=cursor))
            yield from page.objects
            if (cursor := page.next) is None:
                return

    def _copies(self, finder: CopyFinder) -> Iterator[Copy]:
        for path, digest in self._digests.items():
            yield from finder.in_hashed_file(path, digest)
        for path in self._folders:
            yield from finder.in_folder(path)
        for path in self._archives:
            yield from finder.in_archive(path)
        for path in self._folders:
            yield from finder.in_records_of(path)

    def _add_waiting(self, blob: Blob, path: str) -> None:
        self._waiting.append((blob, path))
        self._waiting_bytes += blob.ref.size
        if len(self._waiting) == limits.REPAIR_OBJECTS or self._waiting_bytes >= _BATCH_BYTES:
            self._send_waiting()

    def _send_waiting(self) -> None:
        if self._waiting:
            self._send(self._waiting)
            self._waiting, self._waiting_bytes = [], 0

    def _send_stream(self, blob: Blob, path: str) -> bool:
        """It goes alone, because its file may have changed since we hashed it. Returns false if so."""
        self._progress(f"Sending {shown(path)}")
        try:
            with file_errors():
                self._send([(blob, path)])
        except Error as error:
            if error.code not in ("FILE_CHANGED", "DIGEST_MISMATCH"):
                raise
            self._skip(path, "It changed while it was being read.")
            return False
        return True

    def _send(self, copies: list[tuple[Blob, str]]) -> None:
        paths = {blob.ref: path for blob, path in copies}
        for ref in self._backend.call(ops.Repair(), [blob for blob, _path in copies]).repaired:
            self.repaired.append(ops.RepairedObject(ref.digest, ref.pool, ref.size, shown(paths[ref])))
        self._progress(f"Repairing: {len(self.repaired):,} objects")

    def _skip(self, path: str, reason: str) -> None:
        if len(self.skipped) < _MOST_SKIPPED:
            self.skipped[path] = ops.SkippedPath(shown(path), reason)


def _is_folder(path: str) -> bool:
    mode = os.stat(path).st_mode
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise Invalid("SPECIAL_FILE", f"{shown(path)} is neither a regular file nor a folder.", path=shown(path))
    return stat.S_ISDIR(mode)
