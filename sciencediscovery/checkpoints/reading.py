"""Finding checkpoints."""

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

_ROWS = """
SELECT c.id, n.id, n.thread, n.name, c.name, c.parent, c.record, c.valued, c.replayed, c.is_deleted,
    r.name, c.turns, t.namespace_id
FROM checkpoints_checkpoint c JOIN checkpoints_namespace n ON n.id = c.namespace_id
LEFT JOIN versioning_run r ON r.id = c.run_id LEFT JOIN checkpoints_threadrun t ON t.run_id = c.run_id
WHERE {} ORDER BY c.name DESC, c.id DESC LIMIT %s
"""
_WRITES = "SELECT checkpoint, record FROM checkpoints_writes WHERE namespace_id = %s AND checkpoint IN ({}) ORDER BY id"
_NAMESPACE = "SELECT id FROM checkpoints_namespace WHERE project_id = %s AND thread_hash = %s AND name_hash = %s"


class Row(NamedTuple):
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
    run_namespace_id: int | None

    @property
    def position(self) -> ops.Position:
        if self.run is None:
            return ops.Position()
        return ops.Position(self.run, self.turns, self.run_namespace_id == self.namespace_id)


def namespace_id(project: Project, thread: str, name: str) -> int | None:
    found = sql.query(_NAMESPACE, project.pk, sha256(thread), sha256(name))
    return found[0][0] if found else None


def rows(conditions: dict[str, tuple[Any, ...]], limit: int) -> list[Row]:
    """Newest first. `conditions` has the parameters of each piece of SQL."""
    values = [value for parameters in conditions.values() for value in parameters]
    return list(map(Row._make, sql.query(_ROWS.format(" AND ".join(conditions)), *values, limit)))


def get_row(namespace: int, name: str) -> Row | None:
    return next(iter(rows({"c.namespace_id = %s AND c.name = %s": (namespace, name)}, 1)), None)


def find(project: Project, op: ops.FindCheckpoints) -> Page[ops.StoredCheckpoint]:
    conditions: dict[str, tuple[Any, ...]] = {"NOT c.is_deleted": ()}
    if op.thread is None:
        conditions["c.project_id = %s"] = (project.pk,)
    elif op.namespace is None:
        conditions["n.project_id = %s AND n.thread_hash = %s"] = (project.pk, sha256(op.thread))
    else:
        conditions["c.namespace_id = %s"] = (namespace_id(project, op.thread, op.namespace),)
    for condition, value in (("n.name = %s", op.namespace), ("c.name = %s", op.id), ("c.name < %s", op.before)):
        if value is not None:
            conditions[condition] = (value,)
    if op.cursor is not None:
        if not (last := re.fullmatch(r"(\S+) ([0-9]{1,18})", op.cursor)):
            raise Invalid("INVALID_REQUEST", "The cursor is not one that this list gave out.")
        conditions["c.name <= %s AND (c.name < %s OR c.id < %s)"] = (last[1], last[1], int(last[2]))
    found = rows(conditions, op.limit + 1)
    return Page(_with_writes(found[: op.limit]), f"{found[-2].name} {found[-2].pk}" if found[op.limit :] else None)


def ancestry(project: Project, op: ops.GetAncestry) -> list[ops.StoredCheckpoint]:
    namespace = namespace_id(project, op.thread, op.namespace)
    known: dict[str, Row] = {}

    def look_up(name: str) -> Row | None:
        if name not in known:  # Ancestors are mostly the checkpoints just before, so fetch ever more of those.
            older = rows({"c.namespace_id = %s AND c.name <= %s": (namespace, name)}, 16 + len(known))
            known.update((row.name, row) for row in older)
        return known.get(name)

    return _with_writes(list(back_to_values(look_up, op.id, op.channels)))


def back_to_values(look_up: Callable[[str], Row | None], name: str, channels: Iterable[str]) -> Iterator[Row]:
    """The checkpoint `name` and its ancestors, until each of `channels` has had a value."""
    wanted, seen = set(channels), {""}
    while wanted and name not in seen and (row := look_up(name)):
        yield row
        seen.add(name)
        wanted.difference_update(json.loads(row.valued))
        name = row.parent


def _with_writes(found: list[Row]) -> list[ops.StoredCheckpoint]:
    names = defaultdict(list)
    for row in found:
        names[row.namespace_id].append(row.name)
    writes = defaultdict(list)
    for namespace, checkpoints in names.items():
        for name, line in sql.query_in(_WRITES, checkpoints, namespace):
            writes[namespace, name].append(_ref(line))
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
        for row in found
    ]


def _ref(line: str) -> StateRef:
    return as_state_ref(ref_from_line(line))
