"""Audit records: executions, prompt manifests, MCP calls, web access, papers and environment mirrors."""

from datetime import datetime
from typing import Annotated, Any

import msgspec

from cas.references import StateRef
from sciencediscovery.protocol import Listing, Name, Number, Operation, Role
from versioning.records import audits
from versioning.records.descriptors import Id, Label

Kind = Annotated[Name, msgspec.Meta(extra_json_schema={"enum": list(audits.KINDS)})]


class AuditInfo(msgspec.Struct):
    id: str
    kind: str
    summary: str
    status: str
    record: StateRef
    session: str | None
    run: str | None
    turn: int | None
    created_at: datetime


class AuditDetail(AuditInfo):
    fields: audits.Fields


class RecordAudit(Operation[AuditInfo]):
    """Add an audit record. Where its schema has a reference, give one, or else text or JSON to be stored."""

    route = "POST audit-records"
    role = Role.WRITER
    carries_objects = True
    kind: Kind
    fields: dict[str, Any]
    id: Annotated[Id | None, msgspec.Meta(description="A new UUID. With it, sending twice is safe.")] = None
    session: Label | None = None
    run: Name | None = None
    turn: Number | None = None


class ListAudit(Listing[AuditInfo]):
    """List audit records, newest first."""

    route = "GET audit-records"
    kind: Kind | None = None
    session: Name | None = None
    run: Name | None = None
    turn: Number | None = None


class GetAudit(Operation[AuditDetail]):
    """Get an audit record with its fields."""

    route = "GET audit-records/{id}"
    id: Id
