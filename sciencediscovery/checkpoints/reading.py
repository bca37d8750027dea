"""Finding checkpoints, with their writes and their positions in runs."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from cas.db import sql
from cas.errors import Invalid
from cas.models import Project
from cas.references import StateRef, as_state_ref, ref_from_line, sha256
from sciencediscovery.protocol import Page
from sciencediscovery.protocol import checkpoints as ops

# Through the ORM, reading the state of a thread of 200 turns takes from one and a half times to twice as long.
_NAMESPACE = "SELECT id FROM checkpoints_namespace WHERE project_id = %s AND thread_hash = %s AND name_hash = %s"
_CHECKPOINTS = """
SELECT c.id, n.id, n.thread, n.name, c.name, c.parent, c.record, c.valued, c.replayed, c.is_deleted,
    r.name, c.turns, t.namespace_id
FROM checkpoints_checkpoint c JOIN checkpoints_namespace n ON n.id = c.namespace_id
LEFT JOIN versioning_run r ON r.id = c.run_id LEFT JOIN checkpoints_threadrun t ON t.run_id = c.run_id
WHERE {} ORDER BY c.name DESC, c.id DESC LIMIT %s
"""
_WRITES = "SELECT checkpoint, record FROM checkpoints_writes WHERE namespace_id = %s AND checkpoint IN ({}) ORDER BY id"

# Conditions for the WHERE of `_CHECKPOINTS`, each with its parameters.
_Conditions = dict[str, tuple[Any, ...]]


class CheckpointRow(NamedTuple):
    """A `Checkpoint` with the names of its thread, namespace and run."""

    pk: int
    namespace_id: int
    thread: str
    namespace: str
    name: str
    parent: str
    record: str
    valued: str
    replayed: str
    is_deleted: bool
    run: str | None
    turns: int
    run_namespace_id: int | None  # What the run shows. For a copied checkpoint, the namespace that it was copied from.

    @property
    def position(self) -> ops.Position:
        if self.run is None:
            return ops.Position()
        return ops.Position(self.run, self.turns, is_own=self.run_namespace_id == self.namespace_id)


def find_namespace(project: Project, thread: str, name: str) -> int | None:
    """Returns its id."""
    found = sql.query(_NAMESPACE, project.pk, sha256(thread), sha256(name))
    return found[0][0] if found else None


def rows_of(namespace_id: int) -> list[CheckpointRow]:
    """All of a namespace's checkpoints, including those that are marked as deleted."""
    return _newest_first({"c.namespace_id = %s": (namespace_id,)}, limit=2**62)


def position_of(namespace_id: int, name: str) -> ops.Position:
    """An empty position if there is no such checkpoint, or no run shows it."""
    found = _newest_first({"c.namespace_id = %s AND c.name = %s": (namespace_id, name)}, limit=1)
    return found[0].position if found else ops.Position()


def find(project: Project, op: ops.FindCheckpoints) -> Page[ops.StoredCheckpoint]:
    conditions: _Conditions = {"NOT c.is_deleted": ()}
    if op.thread is None:
        conditions["c.project_id = %s"] = (project.pk,)
    elif op.namespace is None:
        conditions["n.project_id = %s AND n.thread_hash = %s"] = (project.pk, sha256(op.thread))
    else:
        conditions["c.namespace_id = %s"] = (find_namespace(project, op.thread, op.namespace),)
    if op.namespace is not None:
        conditions["n.name = %s"] = (op.namespace,)
    if op.id is not None:
        conditions["c.name = %s"] = (op.id,)
    if op.before is not None:
        conditions["c.name < %s"] = (op.before,)
    if op.cursor is not None:
        name, pk = _parse_cursor(op.cursor)
        conditions["c.name <= %s AND (c.name < %s OR c.id < %s)"] = (name, name, pk)
    found = _newest_first(conditions, limit=op.limit + 1)
    page = found[: op.limit]
    cursor = f"{page[-1].name} {page[-1].pk}" if len(found) > op.limit else None
    return Page(_with_writes(page), cursor)


def ancestry(project: Project, op: ops.GetAncestry) -> list[ops.StoredCheckpoint]:
    namespace_id = find_namespace(project, op.thread, op.namespace)
    known: dict[str, CheckpointRow] = {}

    def look_up(name: str) -> CheckpointRow | None:
        if name not in known:
            # Its ancestors are mostly the checkpoints just before it, so fetch those too, twice as many each time.
            older = _newest_first({"c.namespace_id = %s AND c.name <= %s": (namespace_id, name)}, limit=16 + len(known))
            known.update((row.name, row) for row in older)
        return known.get(name)

    return _with_writes(list(walk_back(look_up, op.id, op.channels)))


def walk_back(
    look_up: Callable[[str], CheckpointRow | None], name: str, channels: Iterable[str]
) -> Iterator[CheckpointRow]:
    """The checkpoint `name` and then its ancestors, until each of `channels` has had a stored value in one of them."""
    wanted, seen = set(channels), set()
    while wanted and name and name not in seen and (row := look_up(name)):
        yield row
        seen.add(name)
        wanted.difference_update(json.loads(row.valued))
        name = row.parent


def _newest_first(conditions: _Conditions, *, limit: int) -> list[CheckpointRow]:
    """LangGraph's checkpoint ids, which we call names, sort by age."""
    values = [value for parameters in conditions.values() for value in parameters]
    return list(map(CheckpointRow._make, sql.query(_CHECKPOINTS.format(" AND ".join(conditions)), *values, limit)))


def _parse_cursor(cursor: str) -> tuple[str, int]:
    """A cursor is the name and id of the last row of a page. The id is needed because copies share a name."""
    if not (last := re.fullmatch(r"(\S+) ([0-9]{1,18})", cursor)):
        raise Invalid("INVALID_REQUEST", "The cursor is not one that this list gave out.")
    return last[1], int(last[2])


def _with_writes(rows: list[CheckpointRow]) -> list[ops.StoredCheckpoint]:
    names_by_namespace = defaultdict(list)
    for row in rows:
        names_by_namespace[row.namespace_id].append(row.name)
    writes = defaultdict(list)
    for namespace_id, names in names_by_namespace.items():
        for name, record in sql.query_in(_WRITES, names, namespace_id):
            writes[namespace_id, name].append(_ref(record))
    return [
        ops.StoredCheckpoint(
            row.thread,
            row.namespace,
            row.name,
            row.parent or None,
            _ref(row.record),
            writes[row.namespace_id, row.name],
            row.position,
        )
        for row in rows
    ]


def _ref(line: str) -> StateRef:
    return as_state_ref(ref_from_line(line))
