"""Reading many records of a project with few queries."""

from collections.abc import Iterator, Sequence

from cas import limits
from cas.blobs import CHUNK, Blob
from cas.errors import Damaged
from cas.models import Project
from cas.objects import ProjectObjects, current_store
from cas.references import Ref
from versioning import records
from versioning.records import footprint


class CachedObjects:
    """A project's objects. A held record's dependencies are held too, so following a reference costs no query.

    It remembers every reference that it has met, so use one for a bounded piece of work. A large record, such as the
    tree of a huge folder, is returned unparsed, because its readers can find an entry without parsing all of it.
    """

    def __init__(self, project: Project) -> None:
        self._project_objects = ProjectObjects(project)
        self._known_held: set[Ref] = set()
        self._records: dict[Ref, records.Record] = {}
        self._size = 0  # The memory that `_records` takes.

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        for ref in refs:
            if ref.is_record and ref.size <= CHUNK and ref not in self._records:
                self._keep(records.decode_stored(self._open(ref)))
            yield self._records.get(ref) or self._open(ref)

    def _keep(self, record: records.Record) -> None:
        if self._size > limits.SMALL_MEMORY:
            self._records, self._size = {}, 0
        self._records[record.ref] = record
        self._size += footprint.of_nested_json(record.read())
        self._known_held.update(record.dependencies)

    def _open(self, ref: Ref) -> Blob:
        if ref in self._known_held and (ref.is_record or ref.size <= CHUNK):
            try:
                return Blob(ref, next(current_store().fetch([ref])).read())
            except Damaged:
                pass  # Read it again below, which raises the same error and files a corruption report.
        return next(self._project_objects.fetch([ref]))
