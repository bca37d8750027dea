"""Reading for a page: with few queries, and with damage kept to the part that it touches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from cas.blobs import CHUNK, Blob
from cas.errors import Damaged, Error
from cas.models import Project
from cas.objects import ProjectObjects, current_store
from cas.references import Ref, as_state_ref
from versioning import records

T = TypeVar("T")


@dataclass(frozen=True)
class Part(Generic[T]):
    """What one part of a page shows, or the error to show in its place with `admin/parts/fault.html`."""

    value: T | None = None
    error: Error | None = None


def part(read: Callable[[], T]) -> Part[T]:
    try:
        return Part(read())
    except Error as error:
        return Part(error=error)


class _Envelope(msgspec.Struct):
    kind: str
    dependencies: list[Ref]
    value: Any = None


_parse = msgspec.json.Decoder(_Envelope).decode


def _as_record(blob: Blob) -> records.Record:
    """Admission checked the record's form, and the read has just checked its hash."""
    found = _parse(content := blob.read())
    return records.Record(
        ref=as_state_ref(blob.ref), content=content, dependencies=found.dependencies, kind=found.kind, value=found.value
    )


class Reachable:
    """A project's objects. A held record's dependencies are held too, so following a reference costs no query."""

    def __init__(self, project: Project) -> None:
        self._checked = ProjectObjects(project)
        self._held: set[Ref] = set()
        self._records: dict[Ref, records.Record] = {}

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        for ref in refs:
            if ref.is_record and ref not in self._records:
                self._records[ref] = _as_record(self.open(ref))
                self._held.update(self._records[ref].dependencies)
            yield self._records.get(ref) or self.open(ref)

    def reach(self, refs: Iterable[Ref]) -> None:
        """Note references that were found in a record that came from `open`."""
        self._held.update(refs)

    def open(self, ref: Ref) -> Blob:
        """The bytes alone, also of a record."""
        if ref in self._held and (ref.is_record or ref.size <= CHUNK):
            try:
                return Blob(ref, next(current_store().fetch([ref])).read())
            except Damaged:
                pass  # The usual way meets it again, and files the report.
        return next(self._checked.fetch([ref]))
