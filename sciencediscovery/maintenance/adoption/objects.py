"""Giving the original's files their rows, and its refs ours.

A file without a row is never collected, and one with a row needs a root. So every transaction here
roots all that it admits: these are the only copies, and the collector may be running.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from cas import holdings
from cas.blobs import Blob, FileContent
from cas.db import sql
from cas.errors import Error
from cas.local.files import legacy_files, pool_files
from cas.local.store import LocalStore
from cas.models import Object, Pin, Project
from cas.objects import Write
from cas.references import Ref
from sciencediscovery.maintenance.adoption.original import Move
from sciencediscovery.maintenance.adoption.report import Adopted, Fault
from versioning import records, refs
from versioning.admission import writing
from versioning.records.traversal import Trail, dependencies_first

_AT_ONCE = 2_000
_TIMES_MOVED = "SELECT count(*) FROM versioning_refentry WHERE holding_id = %s AND name = %s"


class Claims:
    def __init__(self, project: Project, store: LocalStore, report: Adopted) -> None:
        self._project, self._store, self._report = project, store, report
        self._seen = Trail()
        self._faulty: set[str] = set()
        self._blobs: list[Blob] = []
        self._weight = 0
        self._moves: list[Move] = []
        self._props: dict[Ref, int] = {}  # Pins of ours, until the record that needs them is admitted.

    def take(self, move: Move) -> None:
        """Check a ref's closure, and queue it with the ref."""
        if move.was_adopted and not self._is_recorded(move):
            return
        for ref, dependencies in dependencies_first([move.target], self._check, self._seen.add):
            if self._weight >= _AT_ONCE:
                self.flush()
            self._blobs.append(Blob(ref, b"", dependencies))
            self._weight += 1 + len(dependencies) // 8
        self._moves.append(move)
        if len(self._moves) >= _AT_ONCE:
            self.flush()

    def flush(self) -> None:
        with writing(self._project) as write, _despite_quarantine():
            ids = holdings.admit(self._project, self._blobs)
            self._record_moves(write)
            needed = {ref for blob in self._blobs for ref in blob.dependencies} | {move.target for move in self._moves}
            spent = [self._props.pop(ref) for ref in needed if ref in self._props]
            sql.query_in("DELETE FROM cas_pin WHERE holding_id IN ({})", spent)
            loose = {blob.ref: ids[blob.ref] for blob in self._blobs if blob.ref not in needed}
            pinned = set(Pin.objects.filter(pk__in=loose.values()).values_list("pk", flat=True))
            self._props |= {ref: holding for ref, holding in loose.items() if holding not in pinned}
            holdings.pin(loose.values())
            # A record that was damaged last time is older than what it turns out to need, which the collector forbids.
            holdings.pin(ids[ref] for blob in self._blobs for ref in blob.dependencies if ids[ref] > ids[blob.ref])
        self._blobs, self._moves, self._weight = [], [], 0

    def pin_unreached(self) -> None:
        """The original keeps other roots in files that we do not read, so anything may be needed."""
        for files in _batches(pool_files(self._store)):
            intact = [ref for ref in _without_rows(files) if self._is_intact(ref, self._store.path(ref))]
            if intact:
                with writing(self._project):
                    # Asked again under the lock: a writer may have been about to commit it, or a sweep to unlink it.
                    found = [Blob(ref, b"") for ref in _without_rows(intact) if os.path.exists(self._store.path(ref))]
                    holdings.pin(holdings.admit(self._project, found).values())
                self._report.pinned += len(found)

    def pin_legacy(self) -> None:
        """Copy each legacy object into the state pool, where references can name it."""
        for files in _batches(legacy_files(self._store)):
            held = holdings.held(self._project, files)
            paths = {ref: self._store.legacy_path(ref.hex) for ref in files if ref not in held}
            new = [Blob(ref, FileContent(path, ref.size)) for ref, path in paths.items() if self._is_intact(ref, path)]
            with writing(self._project, new) as write:
                holdings.pin(map(write.holding_id, [*held, *write.refs]))
            self._report.legacy += len(new)

    def close(self) -> None:
        self._seen.close()

    def _check(self, ref: Ref) -> Sequence[Ref]:
        """A damaged object is admitted all the same. The rest of its run stays readable, and `verify` can name it."""
        self._report.objects += 1
        try:
            blob = self._store.open(ref, self._store.path(ref))
            if ref.is_record:
                return records.decode(blob).dependencies
            blob.drain()
        except Error as error:
            self._note(ref, error)
        return ()

    def _is_intact(self, ref: Ref, path: str) -> bool:
        try:
            self._store.open(ref, path).drain()
        except Error as error:
            if os.path.exists(path):
                self._note(ref, error)
            return False
        return True

    def _note(self, ref: Ref, error: Error) -> None:
        if ref.digest not in self._faulty:
            self._faulty.add(ref.digest)
            self._report.damaged.append(Fault(ref.digest, error.code, error.message))

    def _record_moves(self, write: Write) -> None:
        for move in self._moves:
            if not self._is_recorded(move):
                refs.record_move(write, move.name, move.target)
                self._report.ref_moves += 1

    def _is_recorded(self, move: Move) -> bool:
        holding = holdings.held(self._project, [move.target]).get(move.target)
        return bool(holding) and sql.query(_TIMES_MOVED, holding, move.name)[0][0] >= move.occurrence


@contextmanager
def _despite_quarantine() -> Iterator[None]:
    """Let records cite quarantined objects, which stay quarantined."""
    lost = list(Object.objects.filter(state=Object.State.QUARANTINED).values_list("pk", flat=True))
    sql.query_in("UPDATE cas_object SET state = 'stored' WHERE id IN ({})", lost)
    yield
    sql.query_in("UPDATE cas_object SET state = 'quarantined' WHERE id IN ({})", lost)


def _without_rows(files: list[Ref]) -> list[Ref]:
    known = set(sql.query_in("SELECT pool, digest FROM cas_object WHERE digest IN ({})", [ref.digest for ref in files]))
    return [ref for ref in files if (ref.pool, ref.digest) not in known]


def _batches(files: Iterable[Ref]) -> Iterator[list[Ref]]:
    rest = iter(files)
    while batch := list(islice(rest, _AT_ONCE)):
        yield batch
