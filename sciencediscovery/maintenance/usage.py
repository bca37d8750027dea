"""How large and how healthy a store is."""

from collections import defaultdict
from typing import NamedTuple

from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Sum

from cas import damage
from cas.errors import Damaged, Invalid, NotFound
from cas.jobs import ACTIVE
from cas.models import Holding, Object, Project
from cas.objects import ProjectObjects
from cas.references import POOLS, Ref
from sciencediscovery.maintenance import last_verify
from sciencediscovery.maintenance import scope as scopes
from sciencediscovery.maintenance.last_verify import LastVerify
from sciencediscovery.maintenance.scope import Scope
from sciencediscovery.maintenance.verify.database_checks import is_known_damaged
from sciencediscovery.protocol.maintenance import PoolSize, ProjectSize, Storage
from versioning.models import Turn
from versioning.trees.nodes import Directory, File
from versioning.trees.reader import TreeReader


class Health(NamedTuple):
    damaged: int
    is_database_damaged: bool
    last_verify: LastVerify | None
    active_jobs: int


def health(scope: Scope) -> Health:
    active_jobs = scopes.jobs(scope).filter(status__in=ACTIVE).count()
    return Health(damage.unresolved(scope).count(), is_known_damaged(), last_verify.of(scope), active_jobs)


def pools(scope: Scope = None) -> list[PoolSize]:
    found = Object.objects.all()
    if scope is not None:
        found = found.filter(Exists(Holding.objects.filter(object=OuterRef("pk"), project__in=scope)))
    rows = found.values_list("pool").annotate(Count("pk"), Sum("size"))
    return _every_pool({pool: (count, size) for pool, count, size in rows})


def storage(scope: Scope) -> Storage:
    projects = scopes.projects(scope)
    held = _held_by_project(projects)
    sizes = []
    for pk, name in projects.values_list("pk", "name"):
        by_pool = _every_pool(held[pk])
        sizes.append(ProjectSize(name, by_pool, _total(by_pool)))
    stored = pools(scope)
    saved_by_sharing = sum(size.bytes for size in sizes) - _total(pools(projects))
    return Storage(stored, sizes, _total(stored), max(0, saved_by_sharing))


def _held_by_project(projects: QuerySet[Project]) -> dict[int, dict[str, tuple[int, int]]]:
    """For each project's id and each pool, the number of objects that the project holds and their bytes."""
    # A project may hold one object both as bytes and as a record. It counts once.
    held_as_bytes = Holding.objects.filter(object=OuterRef("object"), project=OuterRef("project"), is_record=False)
    counted = Holding.objects.filter(Q(is_record=False) | ~Exists(held_as_bytes), project__in=projects)
    rows = counted.values_list("project", "object__pool").annotate(count=Count("*"), size=Sum("object__size"))
    held = defaultdict[int, dict[str, tuple[int, int]]](dict)
    for project_id, pool, count, size in rows:
        held[project_id][pool] = count, size
    return held


class Copies(NamedTuple):
    turns: int
    as_copies: int
    stored: int


def workspace_copies(project: Project, most_entries: int = 200_000) -> Copies:
    """The bytes that the latest turns' workspaces would take as full copies, and that their distinct files do take.

    To bound its cost, it stops going back once it has read `most_entries` directory entries.
    """
    reader = TreeReader(ProjectObjects(project))
    tree_bytes: dict[Ref, int] = {}
    distinct_files: set[Ref] = set()
    turns = as_copies = 0
    newest_first = Turn.objects.filter(run__project=project).order_by("-pk")
    for workspace in newest_first.values_list("workspace", flat=True)[:5_000]:
        pending = [workspace]
        while pending:
            tree = pending.pop()
            if tree in tree_bytes:
                continue
            try:
                entries = list(reader.entries(tree).values())
            except (Damaged, Invalid, NotFound):  # Damage is reported on a page of its own.
                entries = []
            subtrees = [entry.tree for entry in entries if isinstance(entry, Directory)]
            if unmeasured := [subtree for subtree in subtrees if subtree not in tree_bytes]:
                pending += [tree, *unmeasured]  # Come back to this tree after its subtrees.
                continue
            files = [entry.content for entry in entries if isinstance(entry, File)]
            distinct_files.update(files)
            tree_bytes[tree] = sum(file.size for file in files) + sum(tree_bytes[subtree] for subtree in subtrees)
            most_entries -= len(entries) + 10  # Reading a tree has a cost even if it is empty.
        turns += 1
        as_copies += tree_bytes[workspace]
        if most_entries < 0:
            break
    return Copies(turns, as_copies, sum(file.size for file in distinct_files))


def _every_pool(found: dict[str, tuple[int, int]]) -> list[PoolSize]:
    return [PoolSize(pool, *found.get(pool, (0, 0))) for pool in POOLS]


def _total(sizes: list[PoolSize]) -> int:
    return sum(size.bytes for size in sizes)
