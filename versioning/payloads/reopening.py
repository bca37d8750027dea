"""Reopening a stored list, to append to it. Only the nodes along its two edges are read, however long it is."""

from collections import deque
from collections.abc import Callable
from typing import Any

from cas import limits
from cas.blobs import ObjectSource
from cas.references import Ref
from versioning import records
from versioning.payloads.reader import slot_ref
from versioning.payloads.sequences import Part, Sequence, Span, parts_of, span_of
from versioning.records import Record

# Lists come from clients, and a few small nodes can stand for an enormous list.
_MOST_OPENED = 200_000
# No list that we write has this many levels. If a client's does, a wrong level only means that fewer nodes are shared.
_HIGHEST = 32


def reopened(
    source: ObjectSource, emit: Callable[[Record], None], slot: Any, *, without_last: int = 0
) -> tuple[Sequence, list[Any]] | None:
    """The list less its last `without_last` items, and the slots of those items. None if it is not a split list."""
    ref = slot_ref(slot)
    if not ref or not ref.is_record:
        return None
    root = records.read(source, ref)
    if root.kind != "PayloadList":
        return None
    nodes = _Nodes(source, root)
    parts, last = deque(nodes.open(root.ref)), list[Any]()
    # The nodes that have no boundary yet all lie on the left edge: see `Sequence.root`.
    while parts and isinstance(first := parts[0][0], Span):
        parts.popleft()
        parts.extendleft(reversed(nodes.open(first.span)))
    while parts and len(last) < without_last:
        part, _level = parts.pop()
        if isinstance(part, Span):
            parts.extend(nodes.open(part.span))
        else:
            last.append(part)
    sequence = Sequence(emit, nodes.spans)
    for part, level in parts:
        sequence.graft(part, level)
    return sequence, last[::-1]


class _Nodes:
    def __init__(self, source: ObjectSource, root: Record) -> None:
        self._source = source
        self._parts: dict[Ref, list[Part]] = {}
        self._opened = 0
        self.spans: dict[tuple[Part, ...], Span] = {}  # So that a node which comes out the same is not sent again.
        self._keep(root)

    def open(self, node: Ref) -> list[tuple[Part, int]]:
        """A node's parts, with their level: 0 for items, 1 for nodes of items, and so on. The last part decides."""
        parts = below = self._read(node)
        self._opened += len(parts) + 1
        limits.check(self._opened, _MOST_OPENED, "Parts at the edges of a list")
        level = 0
        while below and isinstance(last := below[-1], Span) and level < _HIGHEST:
            below, level = self._read(last.span), level + 1
        return [(part, level) for part in parts]

    def _read(self, node: Ref) -> list[Part]:
        if node not in self._parts:
            self._keep(records.read(self._source, node))
        return self._parts[node]

    def _keep(self, node: Record) -> None:
        parts = self._parts[node.ref] = parts_of(node)
        self.spans[tuple(parts)] = span_of(node.ref, parts)
