"""Reading and writing objects as a project: the bytes and their rows together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from django.db import connection, transaction

from cas import damage, holdings, record_headers
from cas.blobs import Blob
from cas.db import space, sql
from cas.db.connections import current_store
from cas.errors import Damaged, NotFound
from cas.models import Project
from cas.references import Ref
from cas.stores import Batch

__all__ = ["ProjectObjects", "Write", "current_store", "lock_project", "no_project", "project_lock", "transact"]

# One statement locks the project and asks about quarantined objects, so that a commit needs no second query.
# SQL, because every write runs it: built by the ORM, it made a turn about 35% slower.
_LOCK = """\
SELECT EXISTS (SELECT 1 FROM cas_object o CROSS JOIN cas_holding h
    WHERE o.state = 'quarantined' AND h.object_id = o.id AND h.project_id = p.id)
FROM cas_project p WHERE p.id = %s
"""


class ProjectObjects:
    """The objects that a project holds."""

    def __init__(self, project: Project) -> None:
        self.project = project

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        """Refuses before reading anything unless the project holds all of `refs`. Any damage found is reported."""
        holdings.require(self.project, refs)
        return damage.DamageReporter().watch(current_store().fetch(refs))


class Write:
    """One open transaction on a project, in which the new objects have been admitted."""

    def __init__(self, project: Project, batch: Batch, blobs: Sequence[Blob]) -> None:
        self.project = project
        self.refs = [blob.ref for blob in blobs]
        self._batch = batch
        self._roots: list[Ref] = []
        self._first_read: Sequence[Ref] = ()
        self._in_memory = {blob.ref: blob for blob in blobs if blob.content}
        self._holdings = holdings.admit(project, blobs)

    def holding_id(self, ref: Ref) -> int:
        """The id for a root's foreign key. Asking for it tells this write that `ref` becomes a root."""
        self._require([ref])
        self._roots.append(ref)
        return self._holdings[ref]

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        self._require(refs)
        if not self._first_read:
            self._first_read = refs
        return (self._in_memory.get(ref) or next(self._batch.fetch([ref])) for ref in refs)

    def refuse_quarantined(self) -> None:
        """Refuse the write if a new root needs a quarantined object, through its own records or through a tree.

        Older records are not followed, so damage that is only in a run's history does not stop the run.
        """
        quarantined = holdings.quarantined(self.project)
        # If a snapshot is unchanged we add no root, so check the existing record, which it read first, instead.
        roots = set(self._roots or self._first_read)
        pending, seen, needed = list(roots), set(roots), []
        while quarantined and pending:
            ref = pending.pop()
            if (ref.pool, ref.digest) in quarantined:
                needed.append(ref)
            elif ref.is_record:
                header = record_headers.parse(next(self.fetch([ref])).read())
                if header.is_tree or ref in roots or ref in self._in_memory:
                    unseen = set(header.dependencies) - seen
                    pending += unseen
                    seen |= unseen
        if needed:
            raise holdings.missing_dependencies(needed, self.project)

    def _require(self, refs: Sequence[Ref]) -> None:
        if unknown := [ref for ref in refs if ref not in self._holdings]:
            self._holdings |= holdings.held(self.project, unknown)
            if absent := [ref for ref in unknown if ref not in self._holdings]:
                raise holdings.missing_dependencies(absent, self.project)


def lock_project(project: Project) -> bool:
    """Wait for the project's other writers, in order to add to it. Returns whether it holds a quarantined object."""
    space.keep_reserve()
    return _lock(project)


@contextmanager
def project_lock(project: Project) -> Iterator[None]:
    """A transaction under the project's lock, for reading or deleting. Unlike `transact`, it works on a full disk."""
    with transaction.atomic():
        _lock(project)
        yield


def _lock(project: Project) -> bool:
    """SQLite has no row locks, and needs none: beginning the transaction took the store's write lock."""
    suffix = " FOR UPDATE" if connection.features.has_select_for_update else ""
    rows = sql.query(_LOCK + suffix, project.pk)
    if not rows:
        raise no_project(project.name)
    [(has_quarantined,)] = rows
    return bool(has_quarantined)


def no_project(name: str) -> NotFound:
    return NotFound("PROJECT_NOT_FOUND", f"There is no project {name!r}, or it is not yours.")


@contextmanager
def transact(project: Project, blobs: Iterable[Blob] = ()) -> Iterator[Write]:
    """Stage `blobs`, then run the block in one transaction that admits them.

    They reach their addresses after the block and before the commit, so a refusal publishes nothing
    and no row names absent bytes. Callers use `versioning.admission.writing`, which also checks records.
    """
    space.check_room()
    try:
        with current_store().batch() as batch:
            staged = []
            for blob in blobs:
                batch.add(blob)
                # Admission reads records. Of other objects it needs only the reference, so their bytes are let go.
                staged.append(blob if blob.ref.is_record else Blob(blob.ref, b""))
            with batch.sealed(), transaction.atomic():
                has_quarantined = lock_project(project)
                write = Write(project, batch, staged)
                yield write
                if has_quarantined:
                    write.refuse_quarantined()
                batch.publish()
    except Damaged as error:
        damage.DamageReporter().report(error)
        raise
