"""Audit records."""

from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from django.db.models import QuerySet

from artifacts import audit
from artifacts.models import AuditRecord, Version
from cas.blobs import Blob
from cas.errors import Invalid
from cas.references import Ref, as_ref
from sciencediscovery.protocol import Page, from_row
from sciencediscovery.protocol import audit as ops
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles
from versioning.payloads.audit_fields import AuditFields
from versioning.runs import queries

Row = TypeVar("Row", AuditRecord, Version)
Info = TypeVar("Info", bound=ops.AuditInfo)


class _JsonAuditFields(AuditFields):
    """In JSON a reference is a plain object."""

    def store(self, value: Any, field: str) -> Ref:
        if isinstance(value, dict) and value.keys() == {"pool", "digest", "size", "mediaType"}:
            with suppress(Invalid):
                return as_ref(value)
        return super().store(value, field)


@handles
def record_audit(op: ops.RecordAudit, caller: Caller) -> ops.AuditInfo:
    inline: list[Blob] = []
    contents = _JsonAuditFields(inline.append, caller.masker(op))
    fields = contents.fields(op.kind, op.fields)
    row = audit.record(
        caller.project, chain(caller.blobs, inline), fields, uid=op.id, session=op.session, run=op.run, turn=op.turn
    )
    return _info(row, ops.AuditInfo)


@handles
def list_audit(op: ops.ListAudit, caller: Caller) -> Page[ops.AuditInfo]:
    rows = made_in(audit.records_of(caller.project), caller, op.session, op.run, op.turn)
    return paging.listed(
        op, rows.filter(kind=op.kind) if op.kind else rows, "-id", lambda row: _info(row, ops.AuditInfo)
    )


@handles
def get_audit(op: ops.GetAudit, caller: Caller) -> ops.AuditDetail:
    row = audit.get_record(caller.project, op.id)
    return _info(row, ops.AuditDetail, fields=audit.read(row).fields)


def made_in(
    rows: QuerySet[Row], caller: Caller, session: str | None, run: str | None, turn: int | None
) -> QuerySet[Row]:
    wanted = {"session": session, "run": run and queries.get_run(caller.project, run), "turn": turn}
    return rows.filter(**{name: value for name, value in wanted.items() if value is not None})


def _info(row: AuditRecord, kind: type[Info], **more: Any) -> Info:
    return from_row(row, kind, id=row.uid, session=row.session or None, run=row.run.name if row.run else None, **more)
