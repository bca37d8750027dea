"""Reading and writing objects as a project: the bytes and their rows together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from django.db import connection, transaction

from cas import holdings, sql
from cas.blobs import Blob
from cas.errors import NotFound
from cas.models import Project
from cas.references import Ref
from cas.stores import Batch, BlobStore


def current_store() -> BlobStore:
    """The store that belongs with the current database connection."""
    store: BlobStore = connection.settings_dict["STORE"]
    return store


class ProjectObjects:
    """The objects that a project holds."""

    def __init__(self, project: Project) -> None:
        self.project = project

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        """Refuses at once, before any bytes, unless the project holds all of `refs`."""
        holdings.require(self.project, refs)
        return current_store().fetch(refs)


class Write:
    """One open transaction on a project, with the objects that it brings already admitted."""

    def __init__(self, project: Project, batch: Batch, blobs: Sequence[Blob]) -> None:
        self.project = project
        self.refs = [blob.ref for blob in blobs]
        self._batch = batch
        self._in_memory = {blob.ref: blob for blob in blobs if blob.content}
        self._holdings = holdings.admit(project, blobs)

    def holding_id(self, ref: Ref) -> int:
        """For the foreign key of a root."""
        self._require([ref])
        return self._holdings[ref]

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        self._require(refs)
        return (self._in_memory.get(ref) or next(self._batch.fetch([ref])) for ref in refs)

    def _require(self, refs: Sequence[Ref]) -> None:
        if unknown := [ref for ref in refs if ref not in self._holdings]:
            self._holdings |= holdings.held(self.project, unknown)
            if absent := [ref for ref in unknown if ref not in self._holdings]:
                raise holdings.missing_dependencies(absent)


def lock_project(project: Project) -> None:
    """Queue behind the project's other writers. On SQLite, beginning the transaction has done so already."""
    suffix = " FOR UPDATE" if connection.features.has_select_for_update else ""
    if not sql.query("SELECT 1 FROM cas_project WHERE id = %s" + suffix, project.pk):
        raise no_project(project.name)


def no_project(name: str) -> NotFound:
    return NotFound("PROJECT_NOT_FOUND", f"There is no project {name!r}, or it is not yours.")


@contextmanager
def transact(project: Project, blobs: Iterable[Blob] = ()) -> Iterator[Write]:
    """Stage `blobs`, then run the block in one transaction that admits them.

    They reach their addresses after the block and before the commit, so a refusal publishes nothing
    and no row names absent bytes. Callers use `versioning.admission.writing`, which also checks records.
    """
    with current_store().batch() as batch:
        staged = []
        for blob in blobs:
            batch.add(blob)
            staged.append(blob if blob.ref.is_record else Blob(blob.ref, b""))
        with batch.sealed(), transaction.atomic():
            lock_project(project)
            yield Write(project, batch, staged)
            batch.publish()
