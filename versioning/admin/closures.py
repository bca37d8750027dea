"""A closure as a list with totals. It goes on past a damaged record, which hides only what lies below it."""

from collections import Counter
from dataclasses import dataclass, field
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
class Closure:
    """Nearest first. A record has a kind once it has been read; other objects are never read."""

    refs: list[Ref]
    kinds: dict[Ref, str] = field(default_factory=dict)
    faults: dict[Ref, Error] = field(default_factory=dict)
    is_whole: bool = True

    def kind_of(self, ref: Ref) -> str:
        return self.kinds.get(ref) or (
            "unreadable record" if ref.is_record else "file" if ref.pool == "data" else "bytes"
        )

    def totals(self) -> list[tuple[str, str, int, int]]:
        """(kind, pool, count, bytes), largest first. Bytes that are cited under two media types count once."""
        counts: Counter[tuple[str, str]] = Counter()
        sizes: Counter[tuple[str, str]] = Counter()
        for ref in {(ref.pool, ref.digest, ref.is_record): ref for ref in self.refs}.values():
            counts[key := (self.kind_of(ref), ref.pool)] += 1
            sizes[key] += ref.size
        return [(*key, counts[key], size) for key, size in sizes.most_common()]


def survey(project: Project, root: Ref, limit: int | None = None) -> Closure:
    """With a `limit`, only the nearest so many objects."""
    source = CachedObjects(project) if limit else ProjectObjects(project)  # The first keeps all that it reads.
    closure, seen, done = Closure([root]), {root}, 0
    while batch := closure.refs[done : min(done + _AT_ONCE, limit or done + _AT_ONCE)]:
        done += len(batch)
        for head in _heads(source, [ref for ref in batch if ref.is_record], closure):
            closure.refs += (fresh := [ref for ref in head.dependencies if ref not in seen])
            seen.update(fresh)
    closure.is_whole = done == len(closure.refs)
    del closure.refs[done:]
    return closure


@lru_cache(2)
def whole(project: Project, root: Ref, _minute: int) -> Closure:
    """Kept for a minute, so that turning a page does not walk it again, and new damage still shows soon."""
    return survey(project, root)


def _heads(source: ObjectSource, refs: list[Ref], closure: Closure) -> list[record_headers.RecordHeader]:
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
