"""Rooting, finding and dropping audit records."""

import uuid
from collections.abc import Iterable
from datetime import datetime
from itertools import chain

from django.db.models import QuerySet

from artifacts import catalog, producers
from artifacts.models import AuditRecord, Derivation, Use
from cas import holdings
from cas.blobs import Blob
from cas.errors import Conflict, NotFound
from cas.models import Project
from cas.objects import ProjectObjects, Write, project_lock
from cas.references import DataRef, StateRef, sha256
from versioning import records
from versioning.admission import writing
from versioning.records import audits
from versioning.records.descriptors import moment
from versioning.records.jsontext import printable


def records_of(project: Project) -> QuerySet[AuditRecord]:
    return AuditRecord.objects.filter(project=project).select_related("run")


def get_record(project: Project, uid: str) -> AuditRecord:
    if found := records_of(project).filter(uid=uid).first():
        return found
    raise NotFound("AUDIT_RECORD_NOT_FOUND", f"This project has no audit record {uid!r}.")


def read(row: AuditRecord) -> audits.AuditRecord:
    return records.read_kind(ProjectObjects(row.project), row.record, audits.AuditRecord)


def record(
    project: Project,
    blobs: Iterable[Blob],
    fields: audits.Fields,
    *,
    uid: str | None = None,
    session: str | None = None,
    run: str | None = None,
    turn: int | None = None,
) -> AuditRecord:
    """Root a new audit record. A repeat with the same `uid` and fields adds nothing."""
    producer, session = producers.describe(project, run, turn, session)
    value = audits.AuditRecord(
        id=uid or str(uuid.uuid4()), created_at=moment(), fields=fields, session=session or None, producer=producer
    )
    encoded = value.record()
    with writing(project, chain(blobs, [encoded])) as write:
        if not (earlier := records_of(project).filter(uid=value.id).first()):
            return add_record(write, value, encoded.ref)
        if records.read_kind(write, earlier.record, audits.AuditRecord).fields != fields:
            raise id_taken(value.id)
        return earlier


def add_record(write: Write, value: audits.AuditRecord, ref: StateRef) -> AuditRecord:
    fields = value.fields
    row = AuditRecord.objects.create(
        project=write.project,
        uid=value.id,
        kind=value.kind,
        summary=" ".join(printable(fields.summary()).split())[:200],
        status=fields.status,
        record=ref,
        holding_id=write.holding_id(ref),
        session=value.session or "",
        run=producers.run_of(write.project, value.producer),
        turn=value.producer.turn if value.producer else None,
        created_at=datetime.fromisoformat(value.created_at),
    )
    if isinstance(fields, audits.Execution):
        Use.objects.bulk_create(Use(used=uid, execution=row) for uid in fields.inputs)
        Derivation.objects.bulk_create(
            Derivation(
                execution=row, key=_derivation_key(write.project, fields.workspace or "", file.path, file.content)
            )
            for file in fields.derivations
        )
    return row


def writer_of(project: Project, workspace: str, path: str, content: DataRef) -> AuditRecord | None:
    """The last execution that left exactly these bytes at this path of this workspace."""
    found = (
        Derivation.objects.filter(key=_derivation_key(project, workspace, path, content))
        .select_related("execution")
        .last()
    )
    return found.execution if found else None


def delete_session(project: Project, session: str) -> int:
    """Drop a session's executions and other audit records, and return how many. Its artifacts stay."""
    if not session:
        return 0
    with project_lock(project):
        return holdings.delete_roots(AuditRecord.objects.filter(project=project, session=session))


def id_taken(uid: str) -> Conflict:
    return Conflict("AUDIT_RECORD_CONFLICT", f"This project has another audit record {uid}. Choose a new id.")


def _derivation_key(project: Project, workspace: str, path: str, content: DataRef) -> str:
    return sha256("\0".join([catalog.workspace_key(project, workspace), path, content.digest]))
