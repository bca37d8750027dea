"""Reading many records of a project with few queries."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from cas.blobs import CHUNK, Blob
from cas.errors import Damaged
from cas.models import Project
from cas.objects import ProjectObjects, current_store
from cas.record_headers import RecordHeader
from cas.references import Ref, as_state_ref
from versioning import records


class _Envelope(RecordHeader):
    value: Any = None


_parse = msgspec.json.Decoder(_Envelope).decode


def _as_record(blob: Blob) -> records.Record:
    """Admission checked the record's form, and the read has just checked its hash."""
    try:
        found = _parse(content := blob.read())
    except msgspec.DecodeError:  # Adoption admits what it cannot read. The full check says what is wrong.
        return records.decode(Blob(blob.ref, content))
    return records.Record(
        ref=as_state_ref(blob.ref), content=content, dependencies=found.dependencies, kind=found.kind, value=found.value
    )


class CachedObjects:
    """A project's objects. A held record's dependencies are held too, so following a reference costs no query.

    It keeps every record that it has read, so use one for a bounded piece of work. The rare
    large record, which is a vast folder, comes as bytes: its readers have quicker ways than parsing all of it.
    """

    def __init__(self, project: Project) -> None:
        self._checked = ProjectObjects(project)
        self._held: set[Ref] = set()
        self._records: dict[Ref, records.Record] = {}

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        for ref in refs:
            if ref.is_record and ref.size <= CHUNK and ref not in self._records:
                self._records[ref] = _as_record(self._open(ref))
                self._held.update(self._records[ref].dependencies)
            yield self._records.get(ref) or self._open(ref)

    def _open(self, ref: Ref) -> Blob:
        if ref in self._held and (ref.is_record or ref.size <= CHUNK):
            try:
                return Blob(ref, next(current_store().fetch([ref])).read())
            except Damaged:
                pass  # The usual way meets it again, and files the report.
        return next(self._checked.fetch([ref]))
