"""Reading and writing objects as a project: the bytes and their rows together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from django.db import connection, transaction

from cas import damage, holdings, record_headers
from cas.blobs import Blob
from cas.db import sql
from cas.db.connections import current_store
from cas.errors import Damaged, NotFound
from cas.models import Project
from cas.references import Ref
from cas.stores import Batch

__all__ = ["ProjectObjects", "Write", "current_store", "lock_project", "no_project", "transact"]

# One statement, so that asking about quarantined objects costs a commit nothing.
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
        """Refuses at once, before any bytes, unless the project holds all of `refs`. Damage files a report."""
        holdings.require(self.project, refs)
        return damage.DamageReporter().watch(current_store().fetch(refs))


class Write:
    """One open transaction on a project, with the objects that it brings already admitted."""

    def __init__(self, project: Project, batch: Batch, blobs: Sequence[Blob]) -> None:
        self.project = project
        self.refs = [blob.ref for blob in blobs]
        self._batch = batch
        self._roots: list[Ref] = []
        self._first_read: Sequence[Ref] = ()
        self._in_memory = {blob.ref: blob for blob in blobs if blob.content}
        self._holdings = holdings.admit(project, blobs)

    def holding_id(self, ref: Ref) -> int:
        """For the foreign key of a root."""
        self._require([ref])
        self._roots.append(ref)
        return self._holdings[ref]

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        self._require(refs)
        self._first_read = self._first_read or refs
        return (self._in_memory.get(ref) or next(self._batch.fetch([ref])) for ref in refs)

    def refuse_lost(self) -> None:
        """Refuse new roots that rest on a quarantined object. Damage further back in their history is let be."""
        # An unchanged snapshot adds no root, yet vouches for the record that it began by reading.
        addresses, roots = holdings.lost(self.project), set(self._roots or self._first_read)
        pending, seen, needed = list(roots), set(roots), []
        while addresses and pending:
            ref = pending.pop()
            if (ref.pool, ref.digest) in addresses:
                needed.append(ref)
            elif ref.is_record:
                found = record_headers.parse(next(self.fetch([ref])).read())
                if found.is_tree or ref in roots or ref in self._in_memory:
                    pending += (unseen := set(found.dependencies) - seen)
                    seen |= unseen
        if needed:
            raise holdings.missing_dependencies(needed, self.project)

    def _require(self, refs: Sequence[Ref]) -> None:
        if unknown := [ref for ref in refs if ref not in self._holdings]:
            self._holdings |= holdings.held(self.project, unknown)
            if absent := [ref for ref in unknown if ref not in self._holdings]:
                raise holdings.missing_dependencies(absent, self.project)


def lock_project(project: Project) -> bool:
    """Queue behind the project's other writers, and say whether it holds a quarantined object.

    On SQLite, beginning the transaction has queued already.
    """
    suffix = " FOR UPDATE" if connection.features.has_select_for_update else ""
    if not (rows := sql.query(_LOCK + suffix, project.pk)):
        raise no_project(project.name)
    return bool(rows[0][0])


def no_project(name: str) -> NotFound:
    return NotFound("PROJECT_NOT_FOUND", f"There is no project {name!r}, or it is not yours.")


@contextmanager
def transact(project: Project, blobs: Iterable[Blob] = ()) -> Iterator[Write]:
    """Stage `blobs`, then run the block in one transaction that admits them.

    They reach their addresses after the block and before the commit, so a refusal publishes nothing
    and no row names absent bytes. Callers use `versioning.admission.writing`, which also checks records.
    """
    try:
        with current_store().batch() as batch:
            staged = []
            for blob in blobs:
                batch.add(blob)
                staged.append(blob if blob.ref.is_record else Blob(blob.ref, b""))
            with batch.sealed(), transaction.atomic():
                has_lost = lock_project(project)
                yield (write := Write(project, batch, staged))
                if has_lost:
                    write.refuse_lost()
                batch.publish()
    except Damaged as error:
        damage.DamageReporter().saw(error)
        raise
