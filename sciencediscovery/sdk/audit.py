"""Writing and reading audit records."""

import uuid
from typing import Any

import msgspec

from sciencediscovery.protocol import audit as ops
from sciencediscovery.protocol import every
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.recording.outbox import Outbox
from versioning.payloads.audit_fields import AuditFields
from versioning.payloads.masking import Masker
from versioning.records import audits


class Audit:
    """`project.audit`."""

    def __init__(self, project: ProjectConnection) -> None:
        self._project = project

    def record(
        self,
        kind: str,
        /,
        *,
        session: str | None = None,
        run: str | None = None,
        turn: int | None = None,
        **fields: Any,
    ) -> ops.AuditInfo:
        """Add a record. Where its schema has a reference, give one, or text, JSON, bytes or a `Path` to be stored."""
        outbox = Outbox(self._project.backend)
        contents = AuditFields(outbox.add, Masker(self._project.secrets))
        checked = untagged(contents.fields(kind, fields))
        return outbox.send(ops.RecordAudit(kind, checked, str(uuid.uuid4()), session, run, turn), *contents.refs)

    def get(self, record_id: str) -> ops.AuditDetail:
        return self._project.backend.call(ops.GetAudit(record_id))

    def list(
        self, kind: str | None = None, *, session: str | None = None, run: str | None = None, turn: int | None = None
    ) -> list[ops.AuditInfo]:
        """Newest first."""
        return list(every(self._project.backend.call, ops.ListAudit(kind, session, run, turn, limit=2_000)))


def untagged(fields: audits.Fields) -> dict[str, Any]:
    return {name: value for name, value in msgspec.to_builtins(fields).items() if name != "kind"}
