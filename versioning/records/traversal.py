"""Walking closures of any size in flat memory: what has been seen is kept on disk."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence

from cas.references import Ref, ref_from_line

_ADD = "INSERT OR IGNORE INTO trail VALUES (?, ?)"


class Trail:
    """A set of references in the order of their arrival. Each may have a parent: the record that led to it."""

    def __init__(self) -> None:
        # An empty name gives a private database that spills into a temporary file.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE trail (ref TEXT UNIQUE, parent TEXT)")

    def add(self, ref: Ref) -> bool:
        """Add a reference, and return whether it is new."""
        return self._database.execute(_ADD, (ref.to_line(), None)).rowcount == 1

    def add_all(self, refs: Iterable[Ref], parent: Ref | None = None) -> None:
        line = parent.to_line() if parent else None
        self._database.executemany(_ADD, ((ref.to_line(), line) for ref in refs))

    def parent(self, ref: Ref) -> Ref | None:
        [(line,)] = self._database.execute("SELECT parent FROM trail WHERE ref = ?", (ref.to_line(),))
        return ref_from_line(line) if line else None

    def batches(self, size: int) -> Iterator[list[Ref]]:
        """Oldest first, including references that are added between batches."""
        done = 0
        query = "SELECT ref FROM trail WHERE rowid > ? ORDER BY rowid LIMIT ?"
        while rows := self._database.execute(query, (done, size)).fetchall():
            done += len(rows)
            yield [ref_from_line(line) for (line,) in rows]

    def close(self) -> None:
        self._database.close()


def dependencies_first(
    roots: Iterable[Ref], visit: Callable[[Ref], Sequence[Ref]], mark_seen: Callable[[Ref], bool]
) -> Iterator[tuple[Ref, Sequence[Ref]]]:
    """Walk depth first, and yield each reference with its dependencies, after those have been yielded themselves.

    `visit` returns a reference's dependencies. `mark_seen` notes a reference and says whether it is new,
    as `Trail.add` does. One that is not new is skipped.
    """
    stack: list[tuple[Ref | None, Sequence[Ref], Iterator[Ref]]] = [(None, (), iter(roots))]
    while stack:
        current, its_dependencies, remaining = stack[-1]
        for ref in remaining:
            if mark_seen(ref):
                dependencies = visit(ref)
                stack.append((ref, dependencies, iter(dependencies)))
                break
        else:
            stack.pop()
            if current is not None:
                yield current, its_dependencies
