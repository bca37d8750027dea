"""Writing and reading audit records."""

import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from cas.blobs import Blob, blob_of, blob_of_file
from cas.errors import file_errors
from cas.references import TEXT, Ref
from sciencediscovery.operations import audit as ops
from sciencediscovery.operations import every
from sciencediscovery.sdk.backend import Connected
from sciencediscovery.sdk.outbox import Outbox
from versioning import audits, jsontext
from versioning.payloads.masking import Masker
from versioning.payloads.values import plain


class Contents:
    """Turns what a caller gives into the fields of an audit record. Text and JSON are masked; bytes and files never."""

    def __init__(self, emit: Callable[[Blob], None], masker: Masker) -> None:
        self._emit = emit
        self._masker = masker
        self.refs: list[Ref] = []

    def fields(self, kind: str, given: Mapping[str, Any]) -> audits.Fields:
        masked = {name: self._masker.mask(value) if isinstance(value, str) else value for name, value in given.items()}
        return audits.parse_fields(kind, masked, self.store)

    def store(self, value: Any, field: str) -> Ref:
        if isinstance(value, Ref):
            return value
        if isinstance(value, Path):
            with file_errors():
                blob = blob_of_file(value)
        elif isinstance(value, bytes):
            blob = blob_of(value)
        elif isinstance(value, str):
            blob = blob_of(self._masker.mask(value).encode(errors="backslashreplace"), media_type=TEXT)
        else:
            safe = self._masker.mask(self._masker.without_transport(plain(value, field)))
            blob = blob_of(jsontext.dump(safe), media_type="application/json")
        return self.keep(blob)

    def keep(self, blob: Blob) -> Ref:
        self._emit(blob)
        self.refs.append(blob.ref)
        return blob.ref


class Audit:
    """`project.audit`."""

    def __init__(self, project: Connected) -> None:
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
        contents = Contents(outbox.add, Masker(self._project.secrets))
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
