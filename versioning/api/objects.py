"""Uploads, pins, records, closures and refs."""

from cas import holdings
from cas.memory import Budget
from cas.references import Ref, StateRef
from sciencediscovery.protocol import Page, from_row
from sciencediscovery.protocol import objects as ops
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles
from versioning import records, refs, storing
from versioning.records import closures
from versioning.runs import targets


@handles
def upload(op: ops.Upload, caller: Caller) -> ops.Stored:
    return ops.Stored(storing.store(caller.project, caller.blobs, pin=op.pin))


@handles
def pin_object(op: ops.PinObject, caller: Caller) -> Ref:
    return storing.pin(caller.project, op.digest)


@handles
def unpin_object(op: ops.UnpinObject, caller: Caller) -> Ref:
    return storing.unpin(caller.project, op.digest)


@handles
def put_record(op: ops.PutRecord, caller: Caller) -> StateRef:
    record = records.encode(op.kind, op.value, op.dependencies)
    storing.store(caller.project, [record], pin=True)
    return record.ref


@handles
def get_record(op: ops.GetRecord, caller: Caller) -> ops.StoredRecord:
    [blob] = caller.fetch([holdings.find(caller.project, op.digest)])
    record = records.decode_within(Budget("A record's value"), blob)  # The answer copies it, as it would any value.
    return ops.StoredRecord(record.ref, record.kind, record.value, list(record.dependencies))


@handles
def validate_closure(op: ops.ValidateClosure, caller: Caller) -> ops.Closure:
    found = closures.validate(caller, op.root)
    return ops.Closure(op.root, len(found), sum(ref.size for ref in found))


@handles
def list_refs(op: ops.ListRefs, caller: Caller) -> Page[ops.NamedRef]:
    return paging.listed(op, refs.live(caller.project, op.prefix), "name", lambda row: from_row(row, ops.NamedRef))


@handles
def ref_history(op: ops.RefHistory, caller: Caller) -> Page[ops.RefMove]:
    refs.get(caller.project, op.name)
    return paging.listed(op, refs.history(caller.project, op.name), "id", lambda row: from_row(row, ops.RefMove))


@handles
def list_roots(op: ops.ListRoots, caller: Caller) -> Page[StateRef]:
    return paging.listed(op, refs.roots(caller.project), "id", lambda row: row.target)


@handles
def move_ref(op: ops.MoveRef, caller: Caller) -> ops.NamedRef:
    refs.commit(caller.project, caller.blobs, name=op.name, expected=op.expected, target=op.target)
    return ops.NamedRef(op.name, op.target)


@handles
def commit_snapshot(op: ops.CommitSnapshot, caller: Caller) -> ops.NamedRef:
    name = storing.commit_snapshot(caller.project, caller.blobs, workspace=op.workspace, mutation=op.mutation)
    return ops.NamedRef(name, op.mutation)


@handles
def resolve_target(op: ops.ResolveTarget, caller: Caller) -> ops.Resolved:
    target = targets.resolve(caller.project, op.target)
    return ops.Resolved(target.ref, target.run.name if target.run else None, target.turn)
