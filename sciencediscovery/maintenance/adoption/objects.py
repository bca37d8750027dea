"""Adding rows for the original system's files, and copying its refs into our tables.

A file without a row is never collected, but one with a row is collected unless it has a root. These files are the only
copies, and a collection may be running, so every transaction here gives a root to all that it admits.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cas import holdings
from cas.batching import batches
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
# This runs for every move of every ref. Through the ORM, an adoption takes a third longer, and a repeat twice as long.
_TIMES_MOVED = "SELECT count(*) FROM versioning_refentry WHERE holding_id = %s AND name = %s"


class ObjectAdopter:
    """Queues objects and moves of refs, and commits them in batches."""

    def __init__(self, project: Project, store: LocalStore, report: Adopted) -> None:
        self._project, self._store, self._report = project, store, report
        self._seen = Trail()
        self._reported_digests: set[str] = set()
        self._blobs: list[Blob] = []
        self._queued_work = 0  # One for each queued object, and one for every eight of its dependencies.
        self._moves: list[Move] = []
        # The holding id of each object that is pinned only until the record that depends on it is admitted.
        self._temporary_pins: dict[Ref, int] = {}

    def add(self, move: Move) -> None:
        """Check the closure of the move's target, and queue its objects and then the move."""
        if move.was_adopted and not self._is_recorded(move):  # Its ref has been deleted since.
            return
        for ref, dependencies in dependencies_first([move.target], self._check, self._seen.add):
            if self._queued_work >= _AT_ONCE:
                self.flush()
            self._blobs.append(Blob(ref, b"", dependencies))
            self._queued_work += 1 + len(dependencies) // 8
        self._moves.append(move)
        if len(self._moves) >= _AT_ONCE:
            self.flush()

    def flush(self) -> None:
        with writing(self._project) as write, _despite_quarantine():
            ids = holdings.admit(self._project, self._blobs)
            self._record_moves(write)
            self._update_pins(ids)
        self._blobs, self._moves, self._queued_work = [], [], 0

    def pin_unreached(self) -> None:
        """Pin every file that no ref reaches. The original system keeps other roots, in files that we do not read."""
        for files in batches(pool_files(self._store), _AT_ONCE):
            intact = [ref for ref in _without_rows(files) if self._is_intact(ref, self._store.path(ref))]
            if intact:
                with writing(self._project):
                    # Check again under the lock. A writer may have added a file's row, or a collection removed it.
                    found = [Blob(ref, b"") for ref in _without_rows(intact) if os.path.exists(self._store.path(ref))]
                    holdings.pin(holdings.admit(self._project, found).values())
                self._report.pinned += len(found)

    def pin_legacy(self) -> None:
        """Copy each legacy object into the state pool, where references can name it."""
        for files in batches(legacy_files(self._store), _AT_ONCE):
            held = holdings.held(self._project, files)
            paths = {ref: self._store.legacy_path(ref.hex) for ref in files if ref not in held}
            new = [Blob(ref, FileContent(path, ref.size)) for ref, path in paths.items() if self._is_intact(ref, path)]
            with writing(self._project, new) as write:
                holdings.pin(map(write.holding_id, [*held, *write.refs]))
            self._report.legacy += len(new)

    def close(self) -> None:
        self._seen.close()

    def _update_pins(self, holding_ids: dict[Ref, int]) -> None:
        """Pin the queued objects that nothing reaches yet, and unpin the earlier ones that this batch reaches."""
        reached = {ref for blob in self._blobs for ref in blob.dependencies} | {move.target for move in self._moves}
        needless = [self._temporary_pins.pop(ref) for ref in reached if ref in self._temporary_pins]
        for batch in batches(needless):
            Pin.objects.filter(pk__in=batch).delete()

        unreached = {blob.ref: holding_ids[blob.ref] for blob in self._blobs if blob.ref not in reached}
        already_pinned = set(Pin.objects.filter(pk__in=unreached.values()).values_list("pk", flat=True))
        self._temporary_pins |= {ref: pk for ref, pk in unreached.items() if pk not in already_pinned}
        holdings.pin(unreached.values())

        # Collection assumes that a record's dependencies have lower holding ids than the record. That is untrue of
        # a record which an earlier adoption admitted while it was damaged, so its dependencies stay pinned.
        holdings.pin(
            holding_ids[dependency]
            for blob in self._blobs
            for dependency in blob.dependencies
            if holding_ids[dependency] > holding_ids[blob.ref]
        )

    def _check(self, ref: Ref) -> Sequence[Ref]:
        """Re-hash an object, and return its dependencies.

        A damaged object is still admitted, so that the rest of its run stays readable and `verify` can name it.
        """
        self._report.objects += 1
        try:
            blob = self._store.open(ref, self._store.path(ref))
            if ref.is_record:
                return records.checked(blob).dependencies
            blob.drain()
        except Error as error:
            self._report_damage(ref, error)
        return ()

    def _is_intact(self, ref: Ref, path: str) -> bool:
        try:
            self._store.open(ref, path).drain()
        except Error as error:
            if os.path.exists(path):
                self._report_damage(ref, error)
            return False
        return True

    def _report_damage(self, ref: Ref, error: Error) -> None:
        if ref.digest not in self._reported_digests:
            self._reported_digests.add(ref.digest)
            self._report.damaged.append(Fault(ref.digest, error.code, error.message))

    def _record_moves(self, write: Write) -> None:
        for move in self._moves:
            if not self._is_recorded(move):
                refs.record_move(write, move.name, move.target)
                self._report.ref_moves += 1

    def _is_recorded(self, move: Move) -> bool:
        holding = holdings.held(self._project, [move.target]).get(move.target)
        if holding is None:
            return False
        times_moved: int = sql.query(_TIMES_MOVED, holding, move.name)[0][0]
        return times_moved >= move.occurrence


@contextmanager
def _despite_quarantine() -> Iterator[None]:
    """Let records cite quarantined objects, by marking those as stored until just before the transaction commits."""
    quarantined = list(Object.objects.filter(state=Object.State.QUARANTINED).values_list("pk", flat=True))
    for batch in batches(quarantined):
        Object.objects.filter(pk__in=batch).update(state=Object.State.STORED)
    yield
    for batch in batches(quarantined):
        Object.objects.filter(pk__in=batch).update(state=Object.State.QUARANTINED)


def _without_rows(files: list[Ref]) -> list[Ref]:
    known = set(Object.objects.filter(digest__in=[ref.digest for ref in files]).values_list("pool", "digest"))
    return [ref for ref in files if (ref.pool, ref.digest) not in known]
