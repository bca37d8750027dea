"""Storing checkpoints and writes, and moving the runs that show them. Each call may be repeated."""

import json
from collections.abc import Iterable

from django.db import transaction

from cas.blobs import Blob
from cas.db import sql
from cas.errors import Conflict, NotFound
from cas.models import Project
from cas.objects import Write
from cas.references import StateRef, sha256
from sciencediscovery.checkpoints import reading
from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, LangGraphWrites
from sciencediscovery.checkpoints.models import Namespace, ThreadRun
from sciencediscovery.protocol import checkpoints as ops
from versioning import records
from versioning.admission import writing
from versioning.models import Run
from versioning.records import kinds
from versioning.runs import commits

_PUT = """
INSERT INTO checkpoints_checkpoint
(project_id, namespace_id, name, parent, invocation, record, holding_id, valued, replayed, is_deleted, turns)
VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, FALSE, 0)
ON CONFLICT (namespace_id, name) DO UPDATE SET parent = excluded.parent, invocation = excluded.invocation,
record = excluded.record, holding_id = excluded.holding_id, valued = excluded.valued, replayed = excluded.replayed,
is_deleted = FALSE
"""
_PLACE = """
UPDATE checkpoints_checkpoint SET run_id = (SELECT id FROM versioning_run WHERE project_id = %s AND name = %s),
turns = %s WHERE id = %s
"""
_OWN_RUN = """
SELECT r.epoch FROM versioning_run r JOIN checkpoints_threadrun t ON t.run_id = r.id
WHERE r.project_id = %s AND r.name = %s AND t.namespace_id = %s
"""
_SET_STATUS = "UPDATE versioning_run SET status = %s, error = %s WHERE project_id = %s AND name = %s AND epoch = 0"
_LAST_WRITES = """
SELECT record, error FROM checkpoints_writes WHERE namespace_id = %s AND checkpoint = %s {} ORDER BY id DESC LIMIT 1
"""
_ADD_WRITES = """
INSERT INTO checkpoints_writes (project_id, namespace_id, checkpoint, record, holding_id, error)
VALUES (%s, %s, %s, %s, %s, %s)
"""


def put_checkpoint(project: Project, blobs: Iterable[Blob], op: ops.PutCheckpoint) -> ops.Placed:
    """The checkpoint and its turn commit together. If the run has moved or gone, the checkpoint commits alone."""
    with writing(project, blobs) as write:
        value = records.read_kind(write, op.record, LangGraphCheckpoint)
        namespace = namespace_of(project, op.thread, op.namespace)
        valued, replayed = json.dumps([name for name, _part in value.channels]), json.dumps(value.replayed)
        record = (op.record.to_line(), write.holding_id(op.record))
        sql.query(_PUT, project.pk, namespace, op.id, op.parent or "", op.invocation, *record, valued, replayed)
        try:
            with transaction.atomic():
                return ops.Placed(_place(write, namespace, op), is_shown=True)
        except (Conflict, NotFound):
            return ops.Placed(ops.Position(), is_shown=False)


def put_writes(project: Project, blobs: Iterable[Blob], op: ops.PutWrites) -> None:
    with writing(project, blobs) as write:
        records.read_kind(write, op.record, LangGraphWrites)
        namespace, line = namespace_of(project, op.thread, op.namespace), op.record.to_line()
        if sql.query(_LAST_WRITES.format(""), namespace, op.id) != [(line, op.error)]:
            sql.query(_ADD_WRITES, project.pk, namespace, op.id, line, write.holding_id(op.record), op.error)
        if op.error and (row := reading.get_row(namespace, op.id)):
            _set_status(project, row.position, Run.Status.FAILED, op.error)


def namespace_of(project: Project, thread: str, name: str) -> int:
    """Created if need be. The caller holds the project's lock."""
    return (
        reading.namespace_id(project, thread, name)
        or Namespace.objects.create(
            project=project, thread=thread, name=name, thread_hash=sha256(thread), name_hash=sha256(name)
        ).pk
    )


def _place(write: Write, namespace: int, op: ops.PutCheckpoint) -> ops.Position:
    """Give the checkpoint its position, unless it has one: where its parent stands, or after its own step."""
    project, row = write.project, reading.get_row(namespace, op.id)
    if row is None or row.run:
        return row.position if row else ops.Position()
    position = parent.position if op.parent and (parent := reading.get_row(namespace, op.parent)) else ops.Position()
    if op.shown and op.shown.start:
        position = _open_run(write, namespace, op, op.shown, op.shown.start)
    if op.shown and op.shown.step:
        position = _add_step(write, namespace, op.thread, op.shown, op.shown.step)
    sql.query(_PLACE, project.pk, position.run, position.turns, row.pk)
    if op.shown:
        # A task that fails at once may have said so before its checkpoint came.
        failed = sql.query(_LAST_WRITES.format("AND error <> ''"), namespace, op.id)
        _set_status(project, position, *((Run.Status.FAILED, failed[0][1]) if failed else (op.shown.status, "")))
    return position


def _open_run(write: Write, namespace: int, op: ops.PutCheckpoint, shown: ops.Shown, start: StateRef) -> ops.Position:
    project = write.project
    revision = records.read_kind(write, start, kinds.TrajectoryStart).revision
    name = records.read_kind(write, revision, kinds.AgentRevision).trajectory_id
    # A thread's runs are deleted with it, so it must never come to own one that was there before.
    if Run.objects.filter(project=project, name=name).exists():
        raise Conflict("RUN_EXISTS", f"This project already has a run {name!r}.")
    outer = reading.namespace_id(project, op.thread, op.namespace.rpartition("|")[0]) if op.namespace else None
    parent = ThreadRun.objects.filter(namespace=outer).values_list("run__name", flat=True).last() if outer else None
    run = commits.open_run(
        write, start=start, session=shown.session or "", parent=parent, forked_from=shown.forked_from
    )
    ThreadRun.objects.create(run=run, namespace_id=namespace)
    return ops.Position(name, run.turns, is_own=True)


def _add_step(write: Write, namespace: int, thread: str, shown: ops.Shown, ref: StateRef) -> ops.Position:
    project, step = write.project, records.read_kind(write, ref, kinds.TrajectoryStep)
    # A run with a later epoch was resumed by an ordinary runner, and is that runner's to go on with.
    if sql.query(_OWN_RUN, project.pk, step.trajectory_id, namespace) != [(0,)]:
        raise Conflict("STALE_RUNNER", f"Run {step.trajectory_id} is not this thread's to move.")
    sql.query(_SET_STATUS, Run.Status.RUNNING, "", project.pk, step.trajectory_id)
    commits.add_step(write, run=step.trajectory_id, epoch=0, step=ref)
    if shown.children:  # A subgraph may have begun before the run that it belongs to.
        own = ThreadRun.objects.filter(
            namespace__thread_hash=sha256(thread), run__project=project, run__name__in=shown.children
        ).exclude(namespace=namespace)
        Run.objects.filter(pk__in=own.values("run")).update(
            parent=Run.objects.get(project=project, name=step.trajectory_id)
        )
    return ops.Position(step.trajectory_id, step.turn + 1, is_own=True)


def _set_status(project: Project, position: ops.Position, status: str, error: str) -> None:
    """Only a checkpoint at the head of its own run speaks for it."""
    if position.is_own:
        sql.query(_SET_STATUS + " AND turns = %s", status, error, project.pk, position.run, position.turns)
