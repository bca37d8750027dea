"""Storing checkpoints and writes, and moving the runs that show them. Each call may be repeated."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from django.db import transaction

from cas.blobs import Blob
from cas.db import sql
from cas.errors import Conflict, NotFound
from cas.models import Project
from cas.objects import Staged, Write
from cas.references import sha256
from sciencediscovery.checkpoints import reading
from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, LangGraphWrites
from sciencediscovery.checkpoints.models import Namespace, ThreadRun
from sciencediscovery.protocol import checkpoints as ops
from versioning import records
from versioning.admission import staging
from versioning.models import Run
from versioning.runs import commits

# These run on every step of a graph. Through the ORM, a step takes a quarter longer.
_PUT_CHECKPOINT = """
INSERT INTO checkpoints_checkpoint
(project_id, namespace_id, name, parent, invocation, record, holding_id, valued, replayed, is_deleted, turns)
VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, FALSE, 0)
ON CONFLICT (namespace_id, name) DO UPDATE SET parent = excluded.parent, invocation = excluded.invocation,
record = excluded.record, holding_id = excluded.holding_id, valued = excluded.valued, replayed = excluded.replayed,
is_deleted = FALSE
"""
_SET_POSITION = """
UPDATE checkpoints_checkpoint SET run_id = (SELECT id FROM versioning_run WHERE project_id = %s AND name = %s),
turns = %s WHERE namespace_id = %s AND name = %s
"""
_EPOCH_OF_OWN_RUN = """
SELECT r.epoch FROM versioning_run r JOIN checkpoints_threadrun t ON t.run_id = r.id
WHERE r.project_id = %s AND r.name = %s AND t.namespace_id = %s
"""
_SET_STATUS = "UPDATE versioning_run SET status = %s, error = %s WHERE project_id = %s AND name = %s AND epoch = 0"
_LAST_WRITES = """
SELECT record, error FROM checkpoints_writes WHERE namespace_id = %s AND checkpoint = %s ORDER BY id DESC LIMIT 1
"""
_LAST_ERROR = """
SELECT error FROM checkpoints_writes WHERE namespace_id = %s AND checkpoint = %s AND error <> ''
ORDER BY id DESC LIMIT 1
"""
_ADD_WRITES = """
INSERT INTO checkpoints_writes (project_id, namespace_id, checkpoint, record, holding_id, error)
VALUES (%s, %s, %s, %s, %s, %s)
"""


class _CheckedTurn(NamedTuple):
    """The start of a run and the step that a checkpoint brings, if any."""

    start: commits.CheckedStart | None
    step: commits.CheckedStep | None


def put_checkpoint(project: Project, blobs: Iterable[Blob], op: ops.PutCheckpoint) -> ops.Placed:
    """The checkpoint and its turn commit together. If the run has moved or gone, the checkpoint commits alone."""
    with staging(project, blobs) as staged:
        value = records.read_kind(staged, op.record, LangGraphCheckpoint)
        turn = _check_turn(staged, op.shown)
        with staged.transaction() as write:
            return _add_checkpoint(write, op, value, turn)


def _check_turn(staged: Staged, shown: ops.Shown | None) -> _CheckedTurn | None:
    """None if a record that the turn needs has gone with its run."""
    relied_on = dict(staged.relied_on)
    try:
        start = commits.check_start(staged, shown.start) if shown and shown.start else None
        step = commits.check_step(staged, shown.step) if shown and shown.step else None
    except (Conflict, NotFound):
        staged.relied_on = relied_on
        return None
    return _CheckedTurn(start, step)


def _add_checkpoint(
    write: Write, op: ops.PutCheckpoint, value: LangGraphCheckpoint, turn: _CheckedTurn | None
) -> ops.Placed:
    project = write.project
    namespace_id = get_or_create_namespace(project, op.thread, op.namespace)
    sql.query(
        _PUT_CHECKPOINT,
        project.pk,
        namespace_id,
        op.id,
        op.parent or "",
        op.invocation,
        op.record.to_line(),
        write.holding_id(op.record),
        json.dumps([name for name, _part in value.channels]),
        json.dumps(value.replayed),
    )
    if turn:
        with suppress(Conflict, NotFound), transaction.atomic():
            return ops.Placed(_place(write, namespace_id, op, turn), is_shown=True)
    return ops.Placed(ops.Position(), is_shown=False)


def put_writes(project: Project, blobs: Iterable[Blob], op: ops.PutWrites) -> None:
    with staging(project, blobs) as staged:
        records.read_kind(staged, op.record, LangGraphWrites)
        with staged.transaction() as write:
            _add_writes(write, op)


def _add_writes(write: Write, op: ops.PutWrites) -> None:
    project = write.project
    namespace_id = get_or_create_namespace(project, op.thread, op.namespace)
    record = op.record.to_line()
    is_repeat = sql.query(_LAST_WRITES, namespace_id, op.id) == [(record, op.error)]
    if not is_repeat:
        sql.query(_ADD_WRITES, project.pk, namespace_id, op.id, record, write.holding_id(op.record), op.error)
    if op.error:
        _set_status(project, reading.position_of(namespace_id, op.id), Run.Status.FAILED, op.error)


def get_or_create_namespace(project: Project, thread: str, name: str) -> int:
    """Returns its id. The caller holds the project's lock."""
    if namespace_id := reading.find_namespace(project, thread, name):
        return namespace_id
    return Namespace.objects.create(
        project=project, thread=thread, name=name, thread_hash=sha256(thread), name_hash=sha256(name)
    ).pk


def _place(write: Write, namespace_id: int, op: ops.PutCheckpoint, turn: _CheckedTurn) -> ops.Position:
    """Give the checkpoint a position, unless it has one. That is its parent's, or the one after the step it brings."""
    project, shown = write.project, op.shown
    position = reading.position_of(namespace_id, op.id)
    if position.run:
        return position
    if op.parent:
        position = reading.position_of(namespace_id, op.parent)
    if shown and turn.start:
        position = _open_run(write, namespace_id, op, shown, turn.start)
    if shown and turn.step:
        position = _add_step(write, namespace_id, op.thread, shown, turn.step)
    sql.query(_SET_POSITION, project.pk, position.run, position.turns, namespace_id, op.id)
    if shown:
        # A task that fails at once may have stored its error before its checkpoint arrived.
        if errors := sql.query(_LAST_ERROR, namespace_id, op.id):
            _set_status(project, position, Run.Status.FAILED, errors[0][0])
        else:
            _set_status(project, position, shown.status, "")
    return position


def _open_run(
    write: Write, namespace_id: int, op: ops.PutCheckpoint, shown: ops.Shown, start: commits.CheckedStart
) -> ops.Position:
    project, name = write.project, start.state.trajectory_id
    # A thread's runs are deleted with it, so it must never take over a run that already exists.
    if Run.objects.filter(project=project, name=name).exists():
        raise Conflict("RUN_EXISTS", f"This project already has a run {name!r}.")
    parent = _run_of_outer_graph(project, op.thread, op.namespace) if op.namespace else None
    run = commits.open_run(write, start, session=shown.session or "", parent=parent, forked_from=shown.forked_from)
    ThreadRun.objects.create(run=run, namespace_id=namespace_id)
    return ops.Position(name, run.turns, is_own=True)


def _run_of_outer_graph(project: Project, thread: str, namespace: str) -> str | None:
    """The latest run of the graph that contains a subgraph. LangGraph names a nested namespace `OUTER|INNER`."""
    outer = namespace.rpartition("|")[0]
    runs = ThreadRun.objects.filter(
        namespace__project=project, namespace__thread_hash=sha256(thread), namespace__name_hash=sha256(outer)
    )
    return runs.values_list("run__name", flat=True).last()


def _add_step(
    write: Write, namespace_id: int, thread: str, shown: ops.Shown, step: commits.CheckedStep
) -> ops.Position:
    project, run = write.project, step.before.trajectory_id
    # An epoch above 0 means that an ordinary runner has resumed the run, and only that runner may add to it.
    if sql.query(_EPOCH_OF_OWN_RUN, project.pk, run, namespace_id) != [(0,)]:
        raise Conflict("STALE_RUNNER", f"Run {run} is not this thread's to move.")
    sql.query(_SET_STATUS, Run.Status.RUNNING, "", project.pk, run)
    commits.add_step(write, step, run=run, epoch=0)
    if shown.children:  # A subgraph's run may have been opened before this one, and so without a parent.
        children = ThreadRun.objects.filter(
            namespace__thread_hash=sha256(thread), run__project=project, run__name__in=shown.children
        ).exclude(namespace=namespace_id)
        Run.objects.filter(pk__in=children.values("run")).update(parent=Run.objects.get(project=project, name=run))
    return ops.Position(run, step.row.turn + 1, is_own=True)


def _set_status(project: Project, position: ops.Position, status: str, error: str) -> None:
    """Set the status of the run at `position`, if that is the run's head and the run belongs to this namespace."""
    if position.is_own:
        sql.query(_SET_STATUS + " AND turns = %s", status, error, project.pk, position.run, position.turns)
