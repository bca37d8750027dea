"""Asking what a project holds."""

from cas import holdings
from cas.references import Ref
from sciencediscovery.protocol import objects as ops
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


@handles
def find_missing(op: ops.FindMissing, caller: Caller) -> ops.Missing:
    return ops.Missing(holdings.missing(caller.project, op.refs))


@handles
def find_object(op: ops.FindObject, caller: Caller) -> Ref:
    return holdings.find(caller.project, op.digest)


@handles
def check_object(op: ops.CheckObject, caller: Caller) -> Ref:
    for blob in caller.fetch([op.ref]):
        blob.drain()
    return op.ref
