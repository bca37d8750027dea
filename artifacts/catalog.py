"""Finding, adding and deleting the rows of the catalog."""

import re
from collections.abc import Sequence
from datetime import datetime

from django.db.models import QuerySet

from artifacts import producers
from artifacts.models import Artifact, Materialization, Use, Version
from cas import limits
from cas.errors import NotFound
from cas.models import Project
from cas.objects import Write
from versioning.admission import writing
from versioning.records import Record
from versioning.records.descriptors import INPUTS, ArtifactVersion


def artifacts_of(project: Project) -> QuerySet[Artifact]:
    return Artifact.objects.filter(project=project)


def versions_of(project: Project) -> QuerySet[Version]:
    return Version.objects.filter(project=project).select_related("artifact", "run")


def get_artifact(project: Project, artifact: str) -> Artifact:
    """By id or by name."""
    if found := _artifact(project, artifact):
        return found
    raise NotFound("ARTIFACT_NOT_FOUND", f"This project has no artifact {artifact!r}. Declare the file first.")


def get_version(project: Project, target: str, number: int | None = None) -> Version:
    """By a version's id, or by an artifact's id or name with `@NUMBER` or `number`. Without either, the latest."""
    if number is None and (found := versions_of(project).filter(uid=target).first()):
        return found
    artifact = _artifact(project, target)
    if not artifact and number is None and (numbered := re.fullmatch(r"(.+)@v?([0-9]{1,9})", target)):
        target, number = numbered[1], int(numbered[2])
    artifact = artifact or get_artifact(project, target)
    wanted = artifact.current_version if number is None else number
    if found := artifact.versions.select_related("run").filter(number=wanted).first():
        return found
    message = f"{artifact.name} has no version {wanted}. Its latest is {artifact.current_version}."
    raise NotFound("ARTIFACT_VERSION_NOT_FOUND", message)


def inputs(project: Project, named: Sequence[str], noticed: Sequence[str]) -> list[str]:
    """The version ids of `named`, which must exist, and then those of `noticed` that have not been deleted."""
    limits.check(len({*named, *noticed}), INPUTS, "Inputs")
    found = set(versions_of(project).filter(uid__in={*named, *noticed}).values_list("uid", flat=True))
    ids = [target if target in found else get_version(project, target).uid for target in named]
    return list(dict.fromkeys([*ids, *(uid for uid in noticed if uid in found)]))


def add_version(write: Write, artifact: Artifact, entry: ArtifactVersion, record: Record, used: list[str]) -> Version:
    """Root `record`, which is of `entry` and held. `artifact` is saved, and may be new."""
    made, when = entry.provenance, datetime.fromisoformat(entry.provenance.created_at)
    if artifact.pk is None:
        artifact.kind, artifact.origin, artifact.session = entry.artifact_kind, made.origin, made.session or ""
        artifact.created_at, artifact.current_version = when, 0
    if made.version > artifact.current_version:
        artifact.current_version, artifact.updated_at = made.version, when
        artifact.description = made.description or artifact.description
        artifact.save()
    version = Version.objects.create(
        project=write.project,
        artifact=artifact,
        uid=made.version_id,
        number=made.version,
        content=entry.content,
        record=record.ref,
        holding_id=write.holding_id(record.ref),
        value=record.value,
        session=made.session or "",
        run=producers.run_of(write.project, made.producer),
        turn=made.producer.turn if made.producer else None,
        execution=entry.provenance_event_id or "",
        publication_id=made.publication_id or "",
        created_at=when,
    )
    Use.objects.bulk_create(Use(used=uid, version=version) for uid in used)
    return version


def note_materialized(project: Project, *, version_id: str, workspace: str, path: str) -> None:
    with writing(project):
        version = get_version(project, version_id)
        materialized(project, workspace).filter(path=path).delete()
        Materialization.objects.create(version=version, workspace=workspace_key(project, workspace), path=path)


def materialized(project: Project, workspace: str) -> QuerySet[Materialization]:
    return Materialization.objects.filter(workspace=workspace_key(project, workspace)).select_related("version")


def workspace_key(project: Project, workspace: str) -> str:
    """Two projects may use one folder."""
    return f"{project.pk}/{workspace}"


def delete_artifact(project: Project, artifact: str) -> int:
    """Drop an artifact, free its name, and return how many versions it had. What used them still names their ids."""
    with writing(project):
        _total, by_model = get_artifact(project, artifact).delete()
        return by_model.get(Version._meta.label, 0)


def _artifact(project: Project, text: str) -> Artifact | None:
    return artifacts_of(project).filter(uid=text).first() or artifacts_of(project).filter(name=text.strip()).first()
