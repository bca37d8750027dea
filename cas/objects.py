"""Reading and writing objects as a project: the bytes and their rows together."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from django.db import connection, transaction

from cas import damage, holdings, memory, parts, record_headers
from cas.blobs import Blob
from cas.db import space, sql
from cas.db.connections import current_store
from cas.errors import Conflict, Damaged, Invalid, NotFound, TooLarge
from cas.models import Project
from cas.references import Ref
from cas.stores import Batch

__all__ = [
    "ProjectObjects",
    "Staged",
    "Write",
    "current_store",
    "lock_project",
    "no_project",
    "project_lock",
    "stage",
    "transact",
]

_KEPT_BYTES = 512 * 1024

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

    def read_part(self, ref: Ref, part: range, *, verify: bool) -> Iterator[bytes]:
        """Some of an object's bytes. With `verify`, the last of them come only once the whole object has been checked.

        Without it, the caller must hash the whole object itself.
        """
        holdings.require(self.project, [ref])
        store = current_store()
        chunks = parts.exactly(ref, part, store.read_from(ref, part.start))
        if verify:
            chunks = parts.verified_part(ref, part, chunks, store.read_from(ref, 0))
        return damage.DamageReporter().watch_stream(chunks)


class Staged:
    """New objects whose bytes are staged, before the project is locked. It reads them and the project's own objects.

    Whatever takes long, or depends on the size of what a client sent, is done with this and not with a `Write`.
    """

    def __init__(self, project: Project, batch: Batch, blobs: Sequence[Blob]) -> None:
        self.project = project
        self.blobs = blobs
        self.batch = batch
        self.in_memory = {blob.ref: blob for blob in blobs if blob.content}
        self.first_read: Sequence[Ref] = ()
        # What we have read of the project. The transaction checks that the project still holds it.
        self.relied_on: dict[Ref, None] = {}
        self.has_begun = False  # Whether the transaction has.
        self._readable = {blob.ref for blob in blobs}
        # A commit goes on to read most of these, so the first query asks about all of them.
        self._ask_with_first = [ref for blob in blobs for ref in blob.dependencies if ref.is_record]

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        self.rely_on(refs)
        return self.read(refs)

    def rely_on(self, refs: Sequence[Ref]) -> None:
        """Refuse the write unless each of `refs` is new or is held by the project, now and in the transaction."""
        self.first_read = self.first_read or refs
        self.relied_on.update(dict.fromkeys(refs))
        if not self._readable.issuperset(refs):
            unknown = [ref for ref in dict.fromkeys([*self._ask_with_first, *refs]) if ref not in self._readable]
            self._readable.update(_require(self.project, unknown))
            self._ask_with_first = []

    def read(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        """Without asking whether the project holds them."""
        return (self.in_memory.get(ref) or next(self.batch.fetch([ref])) for ref in refs)

    def check_held(self) -> None:
        """Raise unless the project holds all that the new objects depend on, and all that we have relied on."""
        new = {blob.ref for blob in self.blobs}
        needed = chain(*(blob.dependencies for blob in self.blobs), self.relied_on)
        _require(self.project, [ref for ref in dict.fromkeys(needed) if ref not in new])

    @contextmanager
    def transaction(self) -> Iterator["Write"]:
        """Lock the project, and run the block in one transaction that admits the new objects.

        They reach their addresses after the block and before the commit, so a refusal publishes nothing
        and no row names absent bytes.
        """
        self.has_begun = True
        # Waiting for memory here would hold up every other writer, perhaps the very one that we wait for.
        with self.batch.sealed(), transaction.atomic(), memory.task(wait_seconds=0):
            has_quarantined = lock_project(self.project)
            write = Write(self)
            yield write
            if has_quarantined:
                write.refuse_quarantined()
            self.batch.publish()


class Write:
    """One open transaction on a project, in which the new objects have been admitted."""

    def __init__(self, staged: Staged) -> None:
        self.project = staged.project
        self.refs = [blob.ref for blob in staged.blobs]
        self._staged = staged
        self._roots: list[Ref] = []
        self._holdings = holdings.admit(self.project, staged.blobs)
        self._require(list(staged.relied_on))

    def holding_id(self, ref: Ref) -> int:
        """The id for a root's foreign key. Asking for it tells this write that `ref` becomes a root."""
        self._require([ref])
        self._roots.append(ref)
        return self._holdings[ref]

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        self._require(refs)
        self._staged.first_read = self._staged.first_read or refs
        return self._staged.read(refs)

    def refuse_quarantined(self) -> None:
        """Refuse the write if a new root needs a quarantined object, through its own records or through a tree.

        Older records are not followed, so damage that is only in a run's history does not stop the run.
        """
        quarantined = holdings.quarantined(self.project)
        # If a snapshot is unchanged we add no root, so check the existing record, which it read first, instead.
        roots = set(self._roots or self._staged.first_read)
        new = set(self.refs)
        pending, seen, needed = list(roots), set(roots), []
        while quarantined and pending:
            ref = pending.pop()
            if (ref.pool, ref.digest) in quarantined:
                needed.append(ref)
            elif ref.is_record:
                header = record_headers.parse(next(self.fetch([ref])).read())
                if header.is_tree or ref in roots or ref in new:
                    unseen = set(header.dependencies) - seen
                    pending += unseen
                    seen |= unseen
        if needed:
            raise holdings.missing_dependencies(needed, self.project)

    def _require(self, refs: Sequence[Ref]) -> None:
        if unknown := [ref for ref in refs if ref not in self._holdings]:
            self._holdings |= _require(self.project, unknown)


def _require(project: Project, refs: Sequence[Ref]) -> dict[Ref, int]:
    """The holding id of each of `refs`. Refuses the write if the project lacks any."""
    found = holdings.held(project, refs)
    if absent := [ref for ref in refs if ref not in found]:
        raise holdings.missing_dependencies(absent, project)
    return found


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
def stage(project: Project, blobs: Iterable[Blob] = ()) -> Iterator[Staged]:
    """Stage `blobs` for one `Staged.transaction`. Callers use `versioning.admission`, which also checks records."""
    space.check_room()
    try:
        with current_store().batch() as batch:
            kept, size = [], 0
            for blob in blobs:
                batch.add(blob)
                size += blob.ref.size if blob.ref.is_record else 0
                # A commit reads its few records again. Of all else we need only the references, so the rest is let go.
                is_kept = blob.ref.is_record and size <= _KEPT_BYTES
                kept.append(blob if is_kept else Blob(blob.ref, b"", blob.dependencies))
            staged = Staged(project, batch, kept)
            try:
                yield staged
            except (Conflict, Damaged, Invalid, TooLarge):
                # Another refusal must not hide what the client has to send, nor call a collected object damaged.
                if not staged.has_begun:
                    staged.check_held()
                raise
    except Damaged as error:
        damage.DamageReporter().report(error)
        raise


@contextmanager
def transact(project: Project, blobs: Iterable[Blob] = ()) -> Iterator[Write]:
    """`stage`, and at once its transaction."""
    with stage(project, blobs) as staged, staged.transaction() as write:
        yield write
