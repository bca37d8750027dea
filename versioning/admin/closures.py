"""A closure as a list with totals. A damaged record hides only the objects that it leads to."""

import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache

from cas import record_headers
from cas.blobs import ObjectSource
from cas.errors import Error, Unavailable
from cas.models import Project
from cas.objects import ProjectObjects
from cas.references import Ref
from versioning.cached_objects import CachedObjects

_AT_ONCE = 500


@dataclass
class ClosureListing:
    """`refs` is ordered by distance from the root. `kinds` has the records that were read; other objects never are."""

    refs: list[Ref]
    kinds: dict[Ref, str] = field(default_factory=dict)
    faults: dict[Ref, Error] = field(default_factory=dict)
    is_whole: bool = True

    def kind_of(self, ref: Ref) -> str:
        if ref.is_record:
            return self.kinds.get(ref) or "unreadable record"
        return "file" if ref.pool == "data" else "bytes"

    def totals(self) -> list[tuple[str, str, int, int]]:
        """(kind, pool, count, bytes), largest first. Bytes that are cited under two media types count once."""
        counts: Counter[tuple[str, str]] = Counter()
        sizes: Counter[tuple[str, str]] = Counter()
        for ref in {(ref.pool, ref.digest, ref.is_record): ref for ref in self.refs}.values():
            key = (self.kind_of(ref), ref.pool)
            counts[key] += 1
            sizes[key] += ref.size
        return [(*key, counts[key], size) for key, size in sizes.most_common()]


def survey(project: Project, root: Ref, limit: int | None = None) -> ClosureListing:
    """Walk the closure breadth first, to its end or to `limit` objects."""
    # `CachedObjects` is quicker, but keeps every record in memory, so it suits only a limited walk.
    source = CachedObjects(project) if limit else ProjectObjects(project)
    closure, seen, done = ClosureListing([root]), {root}, 0
    while batch := closure.refs[done : min(done + _AT_ONCE, limit or done + _AT_ONCE)]:
        done += len(batch)
        for head in _heads(source, [ref for ref in batch if ref.is_record], closure):
            fresh = [ref for ref in head.dependencies if ref not in seen]
            closure.refs += fresh
            seen.update(fresh)
    closure.is_whole = done == len(closure.refs)
    del closure.refs[done:]
    return closure


def whole(project: Project, root: Ref) -> ClosureListing:
    """The whole closure, cached for up to a minute: paging need not walk it again, and new damage shows soon."""
    return _cached(project, root, project.created_at, int(time.time() // 60))


@lru_cache(2)
def _cached(project: Project, root: Ref, _created_at: datetime, _minute: int) -> ClosureListing:
    """The last two arguments only extend the key. Projects of different stores may have the same id."""
    return survey(project, root)


def _heads(source: ObjectSource, refs: list[Ref], closure: ClosureListing) -> list[record_headers.RecordHeader]:
    """Read the records' headers. If one is damaged, halve the batch until it is found, and note its fault."""
    try:
        heads = [record_headers.parse(blob.read()) for blob in source.fetch(refs)]
    except Unavailable:
        raise
    except Error as error:
        if len(refs) > 1:
            half = len(refs) // 2
            return _heads(source, refs[:half], closure) + _heads(source, refs[half:], closure)
        closure.faults[refs[0]] = error
        return []
    closure.kinds.update(zip(refs, (head.kind for head in heads), strict=True))
    return heads
