"""Starting a write to a project. Every incoming record is checked here before it is stored."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from cas import limits, memory
from cas.blobs import Blob, verified, wrong_digest
from cas.models import Project
from cas.objects import Staged, Write, stage, transact
from versioning import records
from versioning.payloads import nodes

# The bytes of memory that a write needs for each dependency of its records.
_DEPENDENCY_MEMORY = 240


def writing(project: Project, blobs: Iterable[Blob] = ()) -> AbstractContextManager[Write]:
    """A transaction under the project's lock that also stores `blobs`, which must come dependencies first."""
    return transact(project, _decoded(blobs))


def staging(project: Project, blobs: Iterable[Blob] = ()) -> AbstractContextManager[Staged]:
    """Like `writing`, for a caller that has records to read before it begins the transaction."""
    return stage(project, _decoded(blobs))


def _decoded(blobs: Iterable[Blob]) -> Iterator[Blob]:
    record_bytes, dependencies = 0, memory.Budget("The dependencies of a batch")
    for count, blob in enumerate(blobs, 1):
        limits.check(count, limits.BATCH_OBJECTS, "Objects in a batch")
        if blob.ref.is_record and not isinstance(blob, records.Record):
            record_bytes += blob.ref.size
            limits.check(blob.ref.size, limits.RECORD_BYTES, "Bytes in a record")
            limits.check(record_bytes, limits.BATCH_RECORD_BYTES, "Bytes of records in a batch")
            memory.expect(blob.ref.size)
            record = _checked(Blob(blob.ref, b"".join(verified(blob.ref, blob.chunks(), wrong_digest))))
            dependencies.spend(len(record.dependencies) * _DEPENDENCY_MEMORY)
            yield record
        else:
            yield blob


def _checked(blob: Blob) -> Blob:
    """A large record's value is let go at once, so that other requests need not wait for the rest of this upload."""
    if blob.ref.size <= records.ALWAYS_SMALL:
        return nodes.checked(records.decode(blob))
    with memory.task():
        return Blob(blob.ref, blob.content, nodes.checked(records.decode(blob)).dependencies)
