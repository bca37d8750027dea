"""Declaring a file: its bytes, its record and its row are committed together, under the project's lock."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from artifacts import audit, catalog, producers
from artifacts.models import Artifact, Version
from cas import limits
from cas.blobs import Blob
from cas.errors import Conflict, Invalid, NotFound
from cas.models import Project
from cas.references import DataRef
from versioning.admission import writing
from versioning.records import descriptors
from versioning.records.descriptors import ArtifactVersion, Chip, Origin, Producer, Provenance


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """`sciencediscovery.protocol.artifacts.Declare` explains the fields."""

    path: str
    content: DataRef
    name: str | None = None
    description: str = ""
    origin: Origin = "declared"
    artifact_id: str | None = None
    base_version_id: str | None = None
    publication_id: str | None = None
    version_id: str | None = None
    inputs: Sequence[str] = ()
    materialized: Sequence[str] = ()
    references: Sequence[Chip] = ()
    required_for: str | None = None
    session: str | None = None
    run: str | None = None
    turn: int | None = None
    workspace: str | None = None
    execution_id: str | None = None


def declare(project: Project, blobs: Iterable[Blob], declared: Declaration) -> Version:
    """Append a version, or return the one that an earlier try of this declaration made."""
    is_revision = declared.artifact_id is not None
    has_base = declared.base_version_id is not None
    if is_revision != has_base or (declared.artifact_id and declared.name is not None):
        raise Invalid("INVALID_REVISION", "A revision takes both `artifact_id` and `base_version_id`, and no `name`.")
    publication = _Publication(project, declared)
    while True:
        with writing(project, publication.objects(blobs)) as write:
            write.holding_id(declared.content)  # Refuses content that the project does not hold.
            plan = publication.plan()
            if isinstance(plan, Version):
                return plan
            artifact, entry = plan
            record = entry.record()
            if record.ref in write.refs:
                return catalog.add_version(write, artifact, entry, record, entry.provenance.inputs)
        # Another writer took our version number, so the staged record is out of date. The content is held by now.
        blobs = ()


class _Publication:
    """Works out the version that a declaration makes.

    The version's record contains its number, but must be staged before we have the project's lock. So `plan` runs
    twice: once to stage the record, and once under the lock, to see whether that record is still right.
    """

    def __init__(self, project: Project, declared: Declaration) -> None:
        self.project, self.declared = project, declared
        self.new_artifact_id = str(uuid.uuid4())
        self.version_id = declared.version_id or str(uuid.uuid4())
        self.created_at = ""

    def objects(self, blobs: Iterable[Blob]) -> Iterator[Blob]:
        yield from blobs
        self.created_at = descriptors.moment()
        plan = self.plan()
        if not isinstance(plan, Version):
            _artifact, entry = plan
            yield entry.record()

    def plan(self) -> Version | tuple[Artifact, ArtifactVersion]:
        """The version that this declaration has made already, or else the one that it would make now."""
        path = descriptors.logical_path(self.declared.path)
        artifact, base = self._artifact_and_base(path)
        if earlier := self._earlier_try(artifact, base):
            return earlier
        if base and base.number < artifact.current_version:
            raise _stale(base, catalog.get_version(self.project, artifact.uid))
        if artifact.pk and (kind := descriptors.kind_of(path)) != artifact.kind:
            message = f"{artifact.name} is of kind {artifact.kind}, and {path} of kind {kind}. Keep the extension."
            raise Conflict("ARTIFACT_KIND_CHANGED", message, kind=artifact.kind)
        return artifact, self._entry(artifact, base, path)

    @cached_property
    def _producer_and_session(self) -> tuple[Producer | None, str]:
        return producers.describe(self.project, self.declared.run, self.declared.turn, self.declared.session)

    @property
    def _session(self) -> str:
        return self._producer_and_session[1]

    def _artifact_and_base(self, path: str) -> tuple[Artifact, Version | None]:
        declared = self.declared
        if declared.artifact_id is None:
            name = path if declared.name is None else descriptors.logical_path(declared.name)
            found = catalog.artifacts_of(self.project).filter(name=name).first()
            return found or Artifact(project=self.project, uid=self.new_artifact_id, name=name, current_version=0), None
        artifact = catalog.get_artifact(self.project, declared.artifact_id)
        base = Version.objects.filter(project=self.project, uid=str(declared.base_version_id)).first()
        if not base or base.artifact_id != artifact.pk:
            message = f"{declared.base_version_id} is no version of {artifact.name}."
            raise NotFound("ARTIFACT_VERSION_NOT_FOUND", message)
        return artifact, base

    def _earlier_try(self, artifact: Artifact, base: Version | None) -> Version | None:
        publication = self.declared.publication_id
        earlier = catalog.versions_of(self.project).filter(uid=self.version_id).first()
        if not earlier and publication and artifact.pk:
            same_id = artifact.versions.filter(publication_id=publication)
            earlier = next((version for version in same_id if version.session == self._session), None)
        if earlier and (
            earlier.content != self.declared.content
            or earlier.entry.provenance.base_version_id != (base.uid if base else None)
            or (artifact.pk and earlier.artifact_id != artifact.pk)
        ):
            raise Conflict(
                "ARTIFACT_PUBLICATION_CONFLICT",
                f"The publication {publication or self.version_id} made {earlier}, from other bytes or another base."
                " Give a new edit a new id.",
                version_id=earlier.uid,
                version=earlier.number,
            )
        return earlier

    def _entry(self, artifact: Artifact, base: Version | None, path: str) -> ArtifactVersion:
        declared, number = self.declared, artifact.current_version + 1
        producer, session = self._producer_and_session
        execution = None
        if declared.workspace and not declared.execution_id:
            execution = audit.writer_of(self.project, declared.workspace, path, declared.content)
        named = [base.uid, *declared.inputs] if base else declared.inputs
        noticed = list(declared.materialized)
        if execution:
            noticed += execution.uses.order_by("pk").values_list("used", flat=True)
        inputs = catalog.inputs(self.project, named, noticed)
        inherited = base.entry.provenance.references if base else []
        chips = {chip.label: chip for chip in [*inherited, *declared.references]}
        limits.check(len(chips), descriptors.CHIPS, "References of a version")
        return ArtifactVersion(
            artifact_ref=f"{artifact.uid}@{number}",
            logical_path=artifact.name,
            artifact_kind=descriptors.kind_of(path),
            media_type=descriptors.media_type_of(path),
            size_bytes=declared.content.size,
            raw_byte_digest=declared.content.digest,
            schema_id=descriptors.SCHEMA[0],
            schema_version=descriptors.SCHEMA[1],
            source_record_digest=base.record.digest if base else None,
            produced_by_workflow_node=producer.target if producer else None,
            provenance_event_id=execution.uid if execution else declared.execution_id,
            provenance_event_digest=execution.record.digest if execution else None,
            required_for=(declared.required_for or "").strip() or None,
            provenance=Provenance(
                artifact_id=artifact.uid,
                version_id=self.version_id,
                version=number,
                origin=declared.origin,
                created_at=self.created_at,
                source_path=path,
                description=declared.description.strip(),
                session=session or None,
                producer=producer,
                inputs=inputs,
                references=list(chips.values()),
                base_version_id=base.uid if base else None,
                publication_id=declared.publication_id,
            ),
        )


def _stale(base: Version, latest: Version) -> Conflict:
    return Conflict(
        "ARTIFACT_VERSION_CONFLICT",
        f"The latest version of {latest.artifact.name} is v{latest.number} ({latest.uid}), not v{base.number}. Your"
        " edit is untouched: materialize the latest to another path, merge, and declare on that base.",
        latest_version=latest.number,
        latest_version_id=latest.uid,
    )
