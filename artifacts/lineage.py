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
    """A version or execution that was deleted, or that an import did not bring."""

    kind: Literal["version", "execution"]


Row = Version | AuditRecord
Node = Row | TurnNode | Absent
Edge = tuple[str, str, Relation]  # From the id of a source to the id of what came of it.


class Graph:
    """A version's lineage: the nearest `limit` versions and executions upstream, and as many downstream.

    Edges point the way that data flowed. The graph is searched breadth first, a level of nodes at a time.
    """

    def __init__(self, version: Version, limit: int) -> None:
        self.nodes: dict[str, Node] = {}
        self.edges: dict[tuple[str, str], Relation] = {}
        self.is_truncated = False
        self._project = version.project
        self._versions = catalog.versions_of(self._project)
        self._add([version])
        self._room = limit  # How many more nodes may be added in the current direction.
        level: list[Row] = [version]
        while level:
            level = self._add_upstream(level)
        self._room, level = limit, [version]
        while level:
            level = self._add_downstream(level)

    def _add_upstream(self, level: list[Row]) -> list[Row]:
        """Add the inputs of `level`, and the executions that made it. Returns the rows that are new to the graph."""
        links: list[Edge] = [
            (row.execution, row.uid, "produced") for row in level if isinstance(row, Version) and row.execution
        ]
        # A long chain has a level for each version, so the cost of each query counts. We skip those that can find
        # nothing, and use SQL for the uses: through the ORM, a chain of 500 versions takes a fifth longer.
        for column, model in (("version_id", Version), ("execution_id", AuditRecord)):
            uids = {row.pk: row.uid for row in level if isinstance(row, model)}
            uses = sql.query_in(f"SELECT id, used, {column} FROM artifacts_use WHERE {column} IN ({{}})", list(uids))
            links += [(used, uids[user], "used") for _pk, used, user in sorted(uses)]
        unknown = {source: relation for source, _target, relation in links if source not in self.nodes}
        new = self._take_what_fits(unknown.items())
        found: list[Row] = []
        if versions := [uid for uid, relation in new if relation == "used"]:
            found += self._versions.filter(uid__in=versions)
        if executions := [uid for uid, relation in new if relation == "produced"]:
            found += audit.records_of(self._project).filter(uid__in=executions)
        self._add(found)
        for uid, relation in new:
            self.nodes.setdefault(uid, Absent("version" if relation == "used" else "execution"))
        self._link(links)
        return found

    def _add_downstream(self, level: list[Row]) -> list[Row]:
        """Add what used `level`, and the versions that it made. Returns the rows that are new to the graph."""
        links: list[Edge] = []
        rows: dict[str, Row] = {}
        uses = Use.objects.filter(used__in=[row.uid for row in level if isinstance(row, Version)])
        # The project is compared in Python. With it in the query, the planner might scan all the project's versions.
        for use in uses.select_related("version__artifact", "version__run", "execution__run").iterator(200):
            user = use.version or use.execution
            if user and user.project_id == self._project.pk:
                links.append((use.used, user.uid, "used"))
                if user.uid not in self.nodes:
                    rows[user.uid] = user
                if len(rows) > self._room:
                    break
        for version in self._made_by([row.uid for row in level if isinstance(row, AuditRecord)]):
            links.append((version.execution, version.uid, "produced"))
            if version.uid not in self.nodes:
                rows[version.uid] = version
        found = self._take_what_fits(rows.values())
        self._add(found)
        self._link(links)
        return found

    def _made_by(self, executions: list[str]) -> Iterable[Version]:
        if not executions:
            return []
        return self._versions.filter(execution__in=executions)[: self._room + 1]

    def _take_what_fits(self, candidates: Iterable[T]) -> list[T]:
        wanted = list(candidates)
        taken = wanted[: self._room]
        self._room -= len(taken)
        self.is_truncated |= len(taken) < len(wanted)
        return taken

    def _add(self, rows: list[Row]) -> None:
        """Add each row, and the turn that produced it."""
        for row in rows:
            self.nodes[row.uid] = row
            if producer := _producer(row):
                key = f"turn:{producer.target}"
                self.nodes[key] = TurnNode(producer.run, producer.turn, bool(row.run))
                self.edges[key, row.uid] = "produced" if isinstance(row, Version) else "ran"

    def _link(self, links: list[Edge]) -> None:
        for source, target, relation in links:
            if source in self.nodes and target in self.nodes:
                self.edges[source, target] = relation


def _producer(row: Row) -> Producer | None:
    if isinstance(row, Version):
        return row.entry.provenance.producer
    return Producer(run=row.run.name, start=row.run.start.digest, turn=row.turn) if row.run else None
