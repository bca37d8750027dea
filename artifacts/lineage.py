"""Where a version came from, and what came of it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeVar

from artifacts import audit, catalog
from artifacts.models import AuditRecord, Use, Version
from cas.db import sql
from versioning.records.descriptors import Producer

T = TypeVar("T")
Relation = Literal["used", "produced", "ran"]


class TurnNode(NamedTuple):
    run: str
    turn: int | None
    is_held: bool  # False once the run is deleted, or if it never came to this project.


class Absent(NamedTuple):
    """Deleted, or left behind by an export."""

    kind: Literal["version", "execution"]


Node = Version | AuditRecord | TurnNode | Absent


class Graph:
    """Edges point the way that data flowed. The nearest `limit` versions and executions are found, each way."""

    def __init__(self, version: Version, limit: int) -> None:
        self.nodes: dict[str, Node] = {}
        self.edges: dict[tuple[str, str], Relation] = {}
        self.is_truncated = False
        self._project = version.project
        self._add([version])
        self._room = limit
        level: list[Version | AuditRecord] = [version]
        while level:
            level = self._sources(level)
        self._room, level = limit, [version]
        while level:
            level = self._users(level)

    def _sources(self, level: list[Version | AuditRecord]) -> list[Version | AuditRecord]:
        links: list[tuple[str, str, Relation]] = [
            (row.execution, row.uid, "produced") for row in level if isinstance(row, Version) and row.execution
        ]
        for column, kind in (("version_id", Version), ("execution_id", AuditRecord)):
            users = {row.pk: row.uid for row in level if isinstance(row, kind)}
            uses = sql.query_in(f"SELECT id, used, {column} FROM artifacts_use WHERE {column} IN ({{}})", list(users))
            links += [(used, users[user], "used") for _id, used, user in sorted(uses)]
        new = self._fitting(
            {source: relation for source, _target, relation in links if source not in self.nodes}.items()
        )
        # A long chain has a level for each version, so a query that can find nothing is worth leaving out.
        versions, executions = ([uid for uid, how in new if how == wanted] for wanted in ("used", "produced"))
        found = self._add(
            [
                *(catalog.versions_of(self._project).filter(uid__in=versions) if versions else []),
                *(audit.records_of(self._project).filter(uid__in=executions) if executions else []),
            ]
        )
        for uid, how in new:
            self.nodes.setdefault(uid, Absent("version" if how == "used" else "execution"))
        self._link(links)
        return found

    def _users(self, level: list[Version | AuditRecord]) -> list[Version | AuditRecord]:
        links: list[tuple[str, str, Relation]] = []
        rows: dict[str, Version | AuditRecord] = {}
        uses = Use.objects.filter(used__in=[row.uid for row in level if isinstance(row, Version)])
        # The project is compared here: in the query it could tempt the planner to start from all of its versions.
        for use in uses.select_related("version__artifact", "version__run", "execution__run").iterator(200):
            if (user := use.version or use.execution) and user.project_id == self._project.pk:
                links.append((use.used, user.uid, "used"))
                if user.uid not in self.nodes:
                    rows[user.uid] = user
                if len(rows) > self._room:
                    break
        for version in self._made_by([row.uid for row in level if isinstance(row, AuditRecord)]):
            links.append((version.execution, version.uid, "produced"))
            if version.uid not in self.nodes:
                rows[version.uid] = version
        found = self._add(self._fitting(rows.values()))
        self._link(links)
        return found

    def _made_by(self, executions: list[str]) -> Iterable[Version]:
        if not executions:
            return []
        return catalog.versions_of(self._project).filter(execution__in=executions)[: self._room + 1]

    def _fitting(self, candidates: Iterable[T]) -> list[T]:
        wanted = list(candidates)
        taken = wanted[: self._room]
        self._room -= len(taken)
        self.is_truncated |= len(taken) < len(wanted)
        return taken

    def _add(self, rows: list[Version | AuditRecord]) -> list[Version | AuditRecord]:
        for row in rows:
            self.nodes[row.uid] = row
            if producer := _producer(row):
                self.nodes[key := f"turn:{producer.target}"] = TurnNode(producer.run, producer.turn, bool(row.run))
                self.edges[key, row.uid] = "produced" if isinstance(row, Version) else "ran"
        return rows

    def _link(self, links: list[tuple[str, str, Relation]]) -> None:
        self.edges |= {(source, target): how for source, target, how in links if {source, target} <= self.nodes.keys()}


def _producer(row: Version | AuditRecord) -> Producer | None:
    if isinstance(row, Version):
        return row.entry.provenance.producer
    return Producer(run=row.run.name, start=row.run.start.digest, turn=row.turn) if row.run else None
