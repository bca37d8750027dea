"""Copying, pruning and deleting threads."""

import json
from collections.abc import Iterable, Sequence

from django.db.models import Max, QuerySet

from cas.db import sql
from cas.models import Project
from cas.references import sha256
from sciencediscovery.checkpoints import reading
from sciencediscovery.checkpoints.models import Checkpoint, Namespace, ThreadRun, Writes
from sciencediscovery.checkpoints.writing import namespace_of
from sciencediscovery.maintenance import deletion
from versioning.admission import writing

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
_MARK_DELETED = "UPDATE checkpoints_checkpoint SET is_deleted = TRUE WHERE project_id = %s AND invocation IN ({})"


def copy(project: Project, source: str, target: str) -> None:
    """What the target has already, it keeps. Its first new turn forks the source's run."""
    with writing(project):
        for namespace in list(_namespaces(project, source)):
            twin = namespace_of(project, target, namespace.name)
            sql.query(_COPY_CHECKPOINTS, twin, namespace.pk)
            sql.query(_COPY_WRITES, twin, namespace.pk, twin)


def delete(project: Project, threads: Iterable[str], *, actor: str) -> None:
    for thread in threads:
        with writing(project):
            _delete(project, thread, actor)


def keep_latest(project: Project, threads: Iterable[str]) -> None:
    for thread in threads:
        with writing(project):
            for namespace, latest in list(_live(project, thread).values_list("namespace").annotate(Max("name"))):
                Checkpoint.objects.filter(namespace=namespace).exclude(name=latest).update(is_deleted=True)
                _purge(namespace)


def delete_invocations(project: Project, invocations: Sequence[str], *, actor: str) -> None:
    """A thread that is left with no checkpoint is deleted whole."""
    with writing(project):
        marked = sql.query_in(_MARK_DELETED + " RETURNING namespace_id", list(filter(None, invocations)), project.pk)
        threads = set()
        for namespace in {pk for (pk,) in marked}:
            _purge(namespace)
            threads.add(Namespace.objects.get(pk=namespace).thread)
        for thread in threads:
            if not _live(project, thread).exists():
                _delete(project, thread, actor)


def _namespaces(project: Project, thread: str) -> QuerySet[Namespace]:
    return Namespace.objects.filter(project=project, thread_hash=sha256(thread))


def _live(project: Project, thread: str) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(namespace__in=_namespaces(project, thread), is_deleted=False)


def _delete(project: Project, thread: str, actor: str) -> None:
    namespaces = _namespaces(project, thread)
    # Newest first, so that no fork outlives its origin and inherits its turns for nothing.
    runs = list(ThreadRun.objects.filter(namespace__in=namespaces).order_by("-run").values_list("run__name", flat=True))
    for table in (Checkpoint, Writes):
        table.objects.filter(namespace__in=namespaces).delete()
    for run in runs:
        deletion.delete(project, "run", run, actor=actor)
    namespaces.delete()


def _purge(namespace: int) -> None:
    """Drop the deleted checkpoints, except those from whose writes a live one rebuilds a DeltaChannel."""
    rows = {row.name: row for row in reading.rows({"c.namespace_id = %s": (namespace,)}, 2**62)}
    # Not every checkpoint says which of its channels are replayed, but its ancestors do.
    replayed = {channel for row in rows.values() for channel in json.loads(row.replayed)}
    needed = set()
    for channel in replayed:
        walked: set[str] = set()
        for live in (row for row in rows.values() if not row.is_deleted):
            for row in reading.back_to_values(rows.get, live.name, [channel]):
                if row.name in walked:
                    break
                walked.add(row.name)
        needed |= walked
    doomed = [row.name for row in rows.values() if row.is_deleted and row.name not in needed]
    sql.query_in("DELETE FROM checkpoints_checkpoint WHERE namespace_id = %s AND name IN ({})", doomed, namespace)
    sql.query_in("DELETE FROM checkpoints_writes WHERE namespace_id = %s AND checkpoint IN ({})", doomed, namespace)
