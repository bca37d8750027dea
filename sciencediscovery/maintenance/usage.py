"""How large and how healthy a store is."""

from collections import defaultdict
from typing import NamedTuple

from django.db.models import Count, Exists, OuterRef, Sum

from cas import damage
from cas.db import sql
from cas.errors import Damaged, Invalid, NotFound
from cas.jobs import ACTIVE
from cas.models import Holding, Job, Object, Project
from cas.objects import ProjectObjects
from cas.references import POOLS, Ref
from sciencediscovery.maintenance import scope as scopes
from sciencediscovery.maintenance.scope import Scope
from sciencediscovery.protocol.maintenance import PoolSize, ProjectSize, Storage
from versioning.models import Turn
from versioning.trees.nodes import Directory, File
from versioning.trees.reader import TreeReader

_BY_PROJECT = """\
SELECT h.project_id, o.pool, COUNT(*), CAST(SUM(o.size) AS BIGINT)
FROM cas_holding h JOIN cas_object o ON o.id = h.object_id
WHERE h.project_id IN ({}) AND (NOT h.is_record OR NOT EXISTS (
    SELECT 1 FROM cas_holding b WHERE b.object_id = h.object_id AND b.project_id = h.project_id AND NOT b.is_record))
GROUP BY h.project_id, o.pool
"""


class Health(NamedTuple):
    damaged: int
    last_verify: Job | None
    active_jobs: int


def health(scope: Scope) -> Health:
    """`last_verify` is the latest full one that covered the whole store, or a whole project of the scope."""
    full = Job.objects.filter(kind=Job.Kind.VERIFY, status=Job.Status.SUCCEEDED, options={})
    covering = (
        full.filter(project=None) if scope is None else full.filter(project=None) | full.filter(project__in=scope)
    )
    last = covering.defer("result").order_by("-finished_at").first()
    return Health(damage.unresolved(scope).count(), last, scopes.jobs(scope).filter(status__in=ACTIVE).count())


def pools(scope: Scope = None) -> list[PoolSize]:
    found = Object.objects.all()
    if scope is not None:
        found = found.filter(Exists(Holding.objects.filter(object=OuterRef("pk"), project__in=scope)))
    return _every_pool({row[0]: row[1:] for row in found.values_list("pool").annotate(Count("pk"), Sum("size"))})


def storage(scope: Scope) -> Storage:
    names = dict(scopes.projects(scope).values_list("pk", "name"))
    held = defaultdict[int, dict[str, tuple[int, int]]](dict)
    for project_id, pool, count, size in sql.query_in(_BY_PROJECT, list(names)):
        held[project_id][pool] = count, int(size)
    sizes = [ProjectSize(name, found := _every_pool(held[pk]), _total(found)) for pk, name in names.items()]
    stored, distinct = pools(scope), _total(pools(scopes.projects(scope)))
    return Storage(stored, sizes, _total(stored), max(0, sum(size.bytes for size in sizes) - distinct))


class Copies(NamedTuple):
    turns: int
    as_copies: int
    stored: int


def workspace_copies(project: Project, most_entries: int = 200_000) -> Copies:
    """What the workspaces of the latest turns would take as a copy each, and what their distinct files do take.

    It goes back for as long as `most_entries` directory entries last, so that its cost has a bound.
    """
    reader, totals, files = TreeReader(ProjectObjects(project)), dict[Ref, int](), set[Ref]()
    turns = as_copies = 0
    for workspace in (
        Turn.objects.filter(run__project=project).order_by("-pk").values_list("workspace", flat=True)[:5_000]
    ):
        pending = [workspace]
        while pending:
            if (tree := pending.pop()) in totals:
                continue
            try:
                entries = reader.entries(tree).values()
            except (Damaged, Invalid, NotFound):  # Damage has its own page.
                entries = {}.values()
            below = [entry.tree for entry in entries if isinstance(entry, Directory)]
            if unknown := [child for child in below if child not in totals]:
                pending += [tree, *unknown]
                continue
            files.update(contents := [entry.content for entry in entries if isinstance(entry, File)])
            totals[tree] = sum(content.size for content in contents) + sum(totals[child] for child in below)
            most_entries -= len(entries) + 10
        turns, as_copies = turns + 1, as_copies + totals[workspace]
        if most_entries < 0:
            break
    return Copies(turns, as_copies, sum(content.size for content in files))


def _every_pool(found: dict[str, tuple[int, int]]) -> list[PoolSize]:
    return [PoolSize(pool, *found.get(pool, (0, 0))) for pool in POOLS]


def _total(sizes: list[PoolSize]) -> int:
    return sum(size.bytes for size in sizes)
