"""Starting a write to a project. Every incoming record is checked here before it is stored."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from cas import limits
from cas.blobs import Blob, verified, wrong_digest
from cas.models import Project
from cas.objects import Write, transact
from versioning import records
from versioning.payloads import nodes


def writing(project: Project, blobs: Iterable[Blob] = ()) -> AbstractContextManager[Write]:
    """A transaction under the project's lock that also stores `blobs`, which must come dependencies first."""
    return transact(project, _decoded(blobs))


def _decoded(blobs: Iterable[Blob]) -> Iterator[Blob]:
    record_bytes = 0
    for count, blob in enumerate(blobs, 1):
        limits.check(count, limits.BATCH_OBJECTS, "Objects in a batch")
        if blob.ref.is_record and not isinstance(blob, records.Record):
            record_bytes += blob.ref.size
            limits.check(blob.ref.size, limits.RECORD_BYTES, "Bytes in a record")
            limits.check(record_bytes, limits.BATCH_RECORD_BYTES, "Bytes of records in a batch")
            content = b"".join(verified(blob.ref, blob.chunks(), wrong_digest))
            yield nodes.checked(records.decode(Blob(blob.ref, content)))
        else:
            yield blob
