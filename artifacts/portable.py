"""Taking versions and audit records to another project. They keep their ids, numbers and digests."""

from collections.abc import Iterable, Sequence
from itertools import chain

from artifacts import audit, catalog, producers
from artifacts.models import Artifact, Use, Version
from cas import limits
from cas.blobs import Blob
from cas.errors import Conflict, Invalid
from cas.models import Project
from cas.objects import Write
from cas.references import StateRef
from versioning import records
from versioning.admission import writing
from versioning.models import Run
from versioning.records import audits, descriptors
from versioning.records.descriptors import ArtifactVersion


def records_of_run(run: Run) -> list[StateRef]:
    """What is exported with a run: its versions and audit records, their inputs, and its versions' executions."""
    own, versions = run.artifact_versions.all(), catalog.versions_of(run.project)
    if not (own.exists() or run.audit_records.exists()):  # As for most subagents.
        return []
    version_inputs = versions.filter(uid__in=Use.objects.filter(version__run=run).values("used"))
    execution_inputs = versions.filter(uid__in=Use.objects.filter(execution__run=run).values("used"))
    executions = audit.records_of(run.project).filter(uid__in=own.values("execution"))
    groups = [version_inputs, execution_inputs, own, executions, run.audit_records.all()]
    refs = chain.from_iterable(rows.order_by("created_at", "uid").values_list("record", flat=True) for rows in groups)
    return list(dict.fromkeys(refs))


def chosen(project: Project, targets: Sequence[str], *, with_inputs: bool) -> list[Version]:
    """The versions that `targets` name, and with `with_inputs` all the versions that they came from."""
    found: dict[str, Version] = {}
    wanted = set(catalog.inputs(project, targets, []))
    while level := list(catalog.versions_of(project).filter(uid__in=wanted)):
        found |= {version.uid: version for version in level}
        uses = Use.objects.filter(version__in=level if with_inputs else [])
        wanted = set(uses.values_list("used", flat=True)) - found.keys()
        limits.check(len(found) + len(wanted), descriptors.BUNDLE_VERSIONS, "Versions in a bundle")
    return list(found.values())


def install(write: Write, held: Iterable[records.Record], *, rename: bool = True) -> int:
    """Root held `ArtifactVersion` and `AuditRecord` records, and return how many were new. Install their run first.

    With `rename`, an artifact whose name is taken comes in as `imported-ID/NAME`. Anything else that would replace
    what the project has is refused.
    """
    entries, added = [], 0
    for record in held:
        if record.kind == "AuditRecord":
            added += _install_audit_record(write, record)
        else:
            entry = record.as_kind(ArtifactVersion)
            entries.append(entry)
            if entry.record().ref != record.ref:
                raise Invalid("INVALID_RECORD", f"The version {record.ref.digest} is not spelled as ours are.")
    return added + _install_versions(write, entries, rename=rename)


def import_versions(project: Project, blobs: Iterable[Blob], entries: Sequence[ArtifactVersion]) -> int:
    """Add all of `entries` or none, and return how many were new."""
    with writing(project, chain(blobs, (entry.record() for entry in entries))) as write:
        return _install_versions(write, entries, rename=False)


def _install_audit_record(write: Write, record: records.Record) -> bool:
    value = record.as_kind(audits.AuditRecord)
    if not (present := audit.records_of(write.project).filter(uid=value.id).first()):
        audit.add_record(write, value, record.ref)
        return True
    if present.record != record.ref:
        raise audit.id_taken(value.id)
    present.run = producers.run_of(write.project, value.producer)
    present.save(update_fields=["run"])
    return False


def _install_versions(write: Write, entries: Sequence[ArtifactVersion], *, rename: bool) -> int:  # noqa: C901
    project, added, clashes = write.project, [], []
    # An entry is skipped if the project has a version with the same name and bytes. This maps its id to that one's.
    duplicates: dict[str, str] = {}
    for entry in sorted(entries, key=lambda entry: (entry.provenance.version, entry.provenance.created_at)):
        provenance, record, name = entry.provenance, entry.record(), descriptors.logical_path(entry.logical_path)
        if present := catalog.versions_of(project).filter(uid=provenance.version_id).first():
            if present.record != record.ref:
                clashes.append((name, f"The id of {name}@{provenance.version} is that of another version, {present}."))
            Version.objects.filter(pk=present.pk).update(
                run=producers.run_of(project, present.entry.provenance.producer)
            )
            continue
        artifact = catalog.artifacts_of(project).filter(uid=provenance.artifact_id).first()
        if not artifact and (same_name := catalog.artifacts_of(project).filter(name=name).first()):
            if rename:
                name = descriptors.logical_path(f"imported-{provenance.artifact_id[:8]}/{name}")
            elif duplicate := same_name.versions.filter(content=entry.content).last():
                duplicates[provenance.version_id] = duplicate.uid
                continue
            if not rename or catalog.artifacts_of(project).filter(name=name).exists():
                clashes.append((name, f"This project has another artifact named {name}, with other bytes."))
                continue
        if artifact and (
            artifact.kind != entry.artifact_kind or artifact.versions.filter(number=provenance.version).exists()
        ):
            clashes.append(
                (name, f"This project has another {artifact.name}@{provenance.version}, or another kind of it.")
            )
            continue
        artifact = artifact or Artifact(project=project, uid=provenance.artifact_id, name=name)
        added.append(catalog.add_version(write, artifact, entry, record, provenance.inputs))
    if clashes:
        raise _overwrite_refusal(clashes)
    for theirs, ours in duplicates.items():
        Use.objects.filter(used=theirs, version__project=project).update(used=ours)
    return len(added)


def _overwrite_refusal(clashes: list[tuple[str, str]]) -> Conflict:
    others = f" There are {len(clashes) - 1:,} more such." if len(clashes) > 1 else ""
    return Conflict(
        "DESTRUCTIVE_OVERWRITE",
        f"{clashes[0][1]}{others} Nothing was imported. Import into another project, or delete the artifact first.",
        errors=[{"category": "destructive-overwrite", "path": path, "message": message} for path, message in clashes],
    )
