"""Writing and reading audit records."""

import uuid
from typing import Any

import msgspec

from sciencediscovery.protocol import audit as ops
from sciencediscovery.protocol import every
from sciencediscovery.protocol.backend import ProjectConnection, masker_of
from sciencediscovery.recording.outbox import Outbox
from versioning.payloads.audit_fields import AuditFields
from versioning.records import audits


class Audit:
    """A project's audit records, as `project.audit`. They record provenance, such as commands and web fetches."""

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
        """Add an audit record. `docs/artifacts.md` lists the kinds and their fields.

        For a field that holds a reference, you may also give text, JSON, bytes or a `Path`, which is then stored.
        """
        outbox = Outbox(self._project.backend)
        contents = AuditFields(outbox.add, masker_of(self._project))
        checked = without_kind(contents.fields(kind, fields))
        return outbox.send(ops.RecordAudit(kind, checked, str(uuid.uuid4()), session, run, turn), *contents.refs)

    def get(self, record_id: str) -> ops.AuditDetail:
        """One audit record, with its fields."""
        return self._project.backend.call(ops.GetAudit(record_id))

    def list(
        self, kind: str | None = None, *, session: str | None = None, run: str | None = None, turn: int | None = None
    ) -> list[ops.AuditInfo]:
        """The audit records that match all the given filters, newest first."""
        return list(every(self._project.backend.call, ops.ListAudit(kind, session, run, turn, limit=2_000)))


def without_kind(fields: audits.Fields) -> dict[str, Any]:
    return {name: value for name, value in msgspec.to_builtins(fields).items() if name != "kind"}
