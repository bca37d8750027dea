"""LangGraph's checkpoints."""

from sciencediscovery.checkpoints import reading, threads, writing
from sciencediscovery.protocol import Page
from sciencediscovery.protocol import checkpoints as ops
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


@handles
def put_checkpoint(op: ops.PutCheckpoint, caller: Caller) -> ops.Placed:
    return writing.put_checkpoint(caller.project, caller.blobs, op)


@handles
def put_writes(op: ops.PutWrites, caller: Caller) -> None:
    writing.put_writes(caller.project, caller.blobs, op)


@handles
def find_checkpoints(op: ops.FindCheckpoints, caller: Caller) -> Page[ops.StoredCheckpoint]:
    return reading.find(caller.project, op)


@handles
def get_ancestry(op: ops.GetAncestry, caller: Caller) -> list[ops.StoredCheckpoint]:
    return reading.ancestry(caller.project, op)


@handles
def copy_thread(op: ops.CopyThread, caller: Caller) -> None:
    threads.copy(caller.project, op.source, op.target)


@handles
def prune_threads(op: ops.PruneThreads, caller: Caller) -> None:
    if op.keep_latest:
        threads.keep_latest(caller.project, op.threads)
    else:
        threads.delete(caller.project, op.threads, actor=caller.name)


@handles
def delete_invocations(op: ops.DeleteInvocations, caller: Caller) -> None:
    threads.delete_invocations(caller.project, op.invocations, actor=caller.name)
