"""Finding, adding and deleting the rows of the catalog."""

import re
from collections.abc import Sequence
from datetime import datetime

from django.db.models import QuerySet

from artifacts import producers
from artifacts.models import Artifact, Materialization, Use, Version
from cas import holdings, limits
from cas.errors import NotFound
from cas.models import Project
from cas.objects import Write, project_lock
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
    """The version ids of a version's or an execution's inputs.

    The user gave those in `named`, so they must exist. We detected those in `noticed`, and skip any that are deleted.
    """
    limits.check(len({*named, *noticed}), INPUTS, "Inputs")
    found = set(versions_of(project).filter(uid__in={*named, *noticed}).values_list("uid", flat=True))
    ids = [target if target in found else get_version(project, target).uid for target in named]
    return list(dict.fromkeys([*ids, *(uid for uid in noticed if uid in found)]))


def add_version(write: Write, artifact: Artifact, entry: ArtifactVersion, record: Record, used: list[str]) -> Version:
    """Add the row that roots `record`, the stored form of `entry`. It also saves `artifact`, which may be new."""
    provenance, created_at = entry.provenance, datetime.fromisoformat(entry.provenance.created_at)
    if artifact.pk is None:
        artifact.kind, artifact.origin = entry.artifact_kind, provenance.origin
        artifact.session = provenance.session or ""
        artifact.created_at, artifact.current_version = created_at, 0
    if provenance.version > artifact.current_version:
        artifact.current_version, artifact.updated_at = provenance.version, created_at
        artifact.description = provenance.description or artifact.description
        artifact.save()
    version = Version.objects.create(
        project=write.project,
        artifact=artifact,
        uid=provenance.version_id,
        number=provenance.version,
        content=entry.content,
        record=record.ref,
        holding_id=write.holding_id(record.ref),
        value=record.value,
        session=provenance.session or "",
        run=producers.run_of(write.project, provenance.producer),
        turn=provenance.producer.turn if provenance.producer else None,
        execution=entry.provenance_event_id or "",
        publication_id=provenance.publication_id or "",
        created_at=created_at,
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
    """It includes the project, because two projects may use the same folder."""
    return f"{project.pk}/{workspace}"


def delete_artifact(project: Project, artifact: str) -> int:
    """Drop an artifact, free its name, and return how many versions it had. Lineage still names them as inputs."""
    with project_lock(project):
        found = get_artifact(project, artifact)
        versions = holdings.delete_roots(found.versions.all())
        found.delete()
        return versions


def _artifact(project: Project, text: str) -> Artifact | None:
    return artifacts_of(project).filter(uid=text).first() or artifacts_of(project).filter(name=text.strip()).first()
