"""A closure is an object with everything that it depends on, however indirectly."""

from collections.abc import Iterable, Iterator

from cas.blobs import Blob, ObjectSource
from cas.references import Ref
from versioning import records

_AT_ONCE = 1_000


def walk(source: ObjectSource, roots: Iterable[Ref]) -> Iterator[Blob]:
    """Each distinct reference once, nearest first. Records come decoded. Read a blob before taking the next."""
    queue = list(dict.fromkeys(roots))
    seen, done = set(queue), 0
    while batch := queue[done : done + _AT_ONCE]:
        done += len(batch)
        for blob in source.fetch(batch):
            found = records.decode(blob) if blob.ref.is_record else blob
            for dependency in found.dependencies:
                if dependency not in seen:
                    seen.add(dependency)
                    queue.append(dependency)
            yield found


def validate(source: ObjectSource, root: Ref) -> list[Ref]:
    """Re-hash the whole closure, and return its references. Raises at the first fault."""
    refs = []
    for blob in walk(source, [root]):
        blob.drain()
        refs.append(blob.ref)
    return refs
