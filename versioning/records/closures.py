"""A closure is an object with everything that it depends on, however indirectly."""

from collections.abc import Iterable, Iterator
from contextlib import closing

from cas.blobs import Blob, ObjectSource
from cas.references import Ref
from versioning import records
from versioning.records.traversal import Trail

_AT_ONCE = 2_000


def walk(source: ObjectSource, roots: Iterable[Ref]) -> Iterator[Blob]:
    """Each distinct reference once, nearest first. Records come checked. Read a blob before taking the next."""
    with closing(Trail()) as trail:
        trail.add_all(roots)
        yield from follow(source, trail)


def follow(source: ObjectSource, trail: Trail) -> Iterator[Blob]:
    """Like `walk`, from the references in `trail`. Afterwards `trail.parent` says what led to each object."""
    for refs in trail.batches(_AT_ONCE):
        for blob in source.fetch(refs):
            found = records.checked(blob) if blob.ref.is_record else blob
            if found.dependencies:
                trail.add_all(found.dependencies, found.ref)
            yield found


def validate(source: ObjectSource, root: Ref) -> list[Ref]:
    """Re-hash the whole closure, and return its references. Raises at the first fault."""
    refs = []
    for blob in walk(source, [root]):
        blob.drain()
        refs.append(blob.ref)
    return refs
