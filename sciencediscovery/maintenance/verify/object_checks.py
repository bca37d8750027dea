"""Checking a batch of stored objects. This may run in a worker process, so it uses neither Django nor the database."""

from collections.abc import Iterable
from typing import NamedTuple

from cas.blobs import Blob
from cas.errors import Damaged, Error, Unavailable
from cas.references import RECORD, make_ref
from cas.stores import BlobStore, Stored
from versioning import records

# An object that a record depends on: its pool, digest and size, and whether it is a record.
Need = tuple[str, str, int, bool]


class Task(NamedTuple):
    store: BlobStore
    blobs: list[Stored]
    records: list[Stored]
    quick: bool
    # The verifier needs these two when the findings come back.
    holders: list[Iterable[int]]  # For each record, the ids of the projects that hold it.
    cursor: int = 0  # The scan's position once the task is done.


class Findings(NamedTuple):
    faults: list[tuple[Stored, str, str]]  # Each damaged object, its fault's name and a sentence about it.
    needs: list[list[Need]]  # The dependencies of each of the task's records.


def check(task: Task) -> Findings:
    """Even a quick check reads records whole, to learn their dependencies."""
    found = Findings(faults=[], needs=[])
    for position, fault in task.store.inspect(task.blobs, quick=task.quick):
        found.faults.append((task.blobs[position], fault.facts["fault"], fault.message))
    for stored, content in zip(task.records, task.store.read_ahead(task.records), strict=True):
        needs: list[Need] = []
        try:
            record = records.checked(Blob(make_ref(*stored[:3], RECORD), content or task.store.read(stored)))
            needs = [(ref.pool, ref.digest, ref.size, ref.is_record) for ref in record.dependencies]
        except Damaged as error:
            found.faults.append((stored, error.facts["fault"], error.message))
        except Unavailable:
            raise
        except Error as error:
            if error.code == "UNKNOWN_SCHEMA_VERSION":
                found.faults.append((stored, "unknown-schema", error.message))
            else:  # The error's own message may quote the record, so it is left out.
                found.faults.append((stored, "invalid-record", f"Object {stored[1]} is not a valid record."))
        found.needs.append(needs)
    return found
