"""Copying, pruning and deleting threads."""

import json
from collections.abc import Iterable, Sequence

from django.db.models import Max, QuerySet

from cas import holdings
from cas.batching import batches
from cas.db import sql
from cas.models import Project
from cas.objects import project_lock
from cas.references import sha256
from sciencediscovery.checkpoints import reading
from sciencediscovery.checkpoints.models import Checkpoint, Namespace, ThreadRun, Writes
from sciencediscovery.checkpoints.writing import get_or_create_namespace
from sciencediscovery.maintenance import deletion
from versioning.admission import writing

# The ORM has no INSERT ... SELECT. Copying 2,000 checkpoints with `bulk_create` holds the lock twelve times as long.
_COLUMNS = "project_id, name, parent, invocation, record, holding_id, valued, replayed, is_deleted, run_id, turns"
_COPY_CHECKPOINTS = f"""
INSERT INTO checkpoints_checkpoint (namespace_id, {_COLUMNS})
SELECT %s, {_COLUMNS} FROM checkpoints_checkpoint WHERE namespace_id = %s ON CONFLICT DO NOTHING
"""
_COPY_WRITES = """
INSERT INTO checkpoints_writes (namespace_id, project_id, checkpoint, record, holding_id, error)
SELECT %s, project_id, checkpoint, record, holding_id, error FROM checkpoints_writes w WHERE namespace_id = %s
AND NOT EXISTS (
    SELECT 1 FROM checkpoints_writes o WHERE o.namespace_id = %s AND o.checkpoint = w.checkpoint AND o.record = w.record
) ORDER BY id
"""


def copy(project: Project, source: str, target: str) -> None:
    """The target keeps any checkpoints and writes that it has already. Its first new turn forks the source's run."""
    with writing(project):
        for namespace in list(_namespaces(project, source)):
            target_id = get_or_create_namespace(project, target, namespace.name)
            sql.query(_COPY_CHECKPOINTS, target_id, namespace.pk)
            sql.query(_COPY_WRITES, target_id, namespace.pk, target_id)


def delete(project: Project, threads: Iterable[str], *, actor: str) -> None:
    for thread in threads:
        with project_lock(project):
            _delete_thread(project, thread, actor)


def keep_latest(project: Project, threads: Iterable[str]) -> None:
    """Delete all but the latest checkpoint of each namespace."""
    for thread in threads:
        with project_lock(project):
            latest_names = _live_checkpoints(project, thread).values_list("namespace").annotate(Max("name"))
            for namespace_id, latest in list(latest_names):
                Checkpoint.objects.filter(namespace=namespace_id).exclude(name=latest).update(is_deleted=True)
                _purge(namespace_id)


def delete_invocations(project: Project, invocations: Sequence[str], *, actor: str) -> None:
    """Delete the checkpoints of these invocations. A thread that is left with no checkpoint is deleted whole."""
    with project_lock(project):
        namespace_ids: set[int] = set()
        # Skip "", which would match every checkpoint that LangGraph gave no `run_id`.
        for batch in batches(invocation for invocation in invocations if invocation):
            checkpoints = Checkpoint.objects.filter(project=project, invocation__in=batch)
            checkpoints.update(is_deleted=True)
            namespace_ids.update(checkpoints.values_list("namespace", flat=True))
        threads = set()
        for namespace_id in namespace_ids:
            _purge(namespace_id)
            threads.add(Namespace.objects.get(pk=namespace_id).thread)
        for thread in threads:
            if not _live_checkpoints(project, thread).exists():
                _delete_thread(project, thread, actor)


def _namespaces(project: Project, thread: str) -> QuerySet[Namespace]:
    return Namespace.objects.filter(project=project, thread_hash=sha256(thread))


def _live_checkpoints(project: Project, thread: str) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(namespace__in=_namespaces(project, thread), is_deleted=False)


def _delete_thread(project: Project, thread: str, actor: str) -> None:
    namespaces = _namespaces(project, thread)
    # Newest first. Deleting a run before its fork would copy its turns to the fork, only for them to be deleted too.
    runs = list(ThreadRun.objects.filter(namespace__in=namespaces).order_by("-run").values_list("run__name", flat=True))
    holdings.delete_roots(Checkpoint.objects.filter(namespace__in=namespaces))
    holdings.delete_roots(Writes.objects.filter(namespace__in=namespaces))
    for run in runs:
        deletion.delete(project, "run", run, actor=actor)
    namespaces.delete()


def _purge(namespace_id: int) -> None:
    """Remove the checkpoints that are marked as deleted, and their writes, unless a live checkpoint needs them."""
    rows = {row.name: row for row in reading.rows_of(namespace_id)}
    needed = _needed_for_replay(rows)
    for names in batches(row.name for row in rows.values() if row.is_deleted and row.name not in needed):
        holdings.delete_roots(Checkpoint.objects.filter(namespace=namespace_id, name__in=names))
        holdings.delete_roots(Writes.objects.filter(namespace=namespace_id, checkpoint__in=names))


def _needed_for_replay(rows: dict[str, reading.CheckpointRow]) -> set[str]:
    """The names of the checkpoints from whose writes a live checkpoint rebuilds a DeltaChannel."""
    # Not every checkpoint lists the channels that it replays, but its ancestors do. So gather them from all the rows.
    channels = {channel for row in rows.values() for channel in json.loads(row.replayed)}
    live = [row.name for row in rows.values() if not row.is_deleted]
    needed = set()
    for channel in channels:
        walked: set[str] = set()
        for name in live:
            for row in reading.walk_back(rows.get, name, [channel]):
                if row.name in walked:
                    break
                walked.add(row.name)
        needed |= walked
    return needed
