"""Artifacts, their versions and lineage, and bundles of them."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from cas import limits
from cas.errors import Conflict, Invalid, NotFound, TooLarge
from cas.references import DataRef, StateRef
from sciencediscovery.protocol import Line, Listing, Name, Number, Operation, Role
from sciencediscovery.protocol.recording import FileSpec
from versioning.records.descriptors import (
    BUNDLE_VERSIONS,
    CHIPS,
    INPUTS,
    Chip,
    Descriptor,
    Id,
    Kind,
    Label,
    Origin,
    Prose,
)

_TARGET = "A version's id, or an artifact's name or id, with `@NUMBER` unless the latest is meant."
Target = Annotated[Line, msgspec.Meta(description=_TARGET)]
Targets = Annotated[list[Target], msgspec.Meta(max_length=INPUTS)]
Workspace = Annotated[Id, msgspec.Meta(description="Any id that the runner uses for one folder.")]


class ArtifactInfo(msgspec.Struct):
    artifact_id: str
    name: str
    kind: str
    origin: str
    description: str
    session: str
    current_version: int
    created_at: datetime
    updated_at: datetime


class VersionInfo(msgspec.Struct):
    artifact_id: str
    version_id: str
    version: int
    name: str
    kind: str
    origin: str
    description: str
    content: DataRef
    record: StateRef
    descriptor: Descriptor
    source_path: str
    inputs: list[str]
    references: list[Chip]
    base_version_id: str | None
    publication_id: str | None
    session: str | None
    run: str | None
    turn: int | None
    execution_id: str | None
    created_at: datetime


class Declare(Operation[VersionInfo]):
    """Publish a version. With `artifact_id` and `base_version_id` it is a revision, whose base must be the latest."""

    route = "POST artifacts"
    role = Role.WRITER
    carries_objects = True
    path: Annotated[str, msgspec.Meta(description="It gives the kind, the media type and the default name.")]
    content: Annotated[str | FileSpec, msgspec.Meta(description="Text, or an object with `base64` or `ref`.")]
    name: str | None = None
    description: Prose = ""
    origin: Origin = "declared"
    artifact_id: Line | None = None
    base_version_id: Line | None = None
    publication_id: Annotated[Label | None, msgspec.Meta(description="A replay of it returns the same version.")] = None
    version_id: Annotated[Id | None, msgspec.Meta(description="A new UUID. With it, sending twice is safe.")] = None
    inputs: Targets = []
    materialized: Annotated[list[Id], msgspec.Meta(description="More inputs, skipped if since deleted.")] = []
    references: Annotated[list[Chip], msgspec.Meta(max_length=CHIPS)] = []
    required_for: Name | None = None
    session: Label | None = None
    run: Name | None = None
    turn: Number | None = None
    workspace: Workspace | None = None
    execution_id: Annotated[
        Id | None, msgspec.Meta(description="By default, the execution that left these bytes at `path` in `workspace`.")
    ] = None


class Outcome(msgspec.Struct):
    """One path of a batch: its `version`, or the `code` and message of its refusal."""

    ok: bool
    path: str
    version: VersionInfo | None = None
    code: str | None = None
    error: str | None = None


def outcome(path: str, declare: Callable[[], VersionInfo]) -> Outcome:
    """A refusal of one path is reported. One that would meet every path is raised."""
    try:
        return Outcome(ok=True, path=path, version=declare())
    except (Invalid, TooLarge, NotFound, Conflict) as error:
        return Outcome(ok=False, path=path, code=error.code, error=error.message)


class DeclareBatch(Operation[list[Outcome]]):
    """Publish several files. Each succeeds or fails alone."""

    route = "POST artifacts/batch"
    role = Role.WRITER
    artifacts: Annotated[list[Declare], msgspec.Meta(min_length=1, max_length=limits.BATCH_ARTIFACTS)]


class ListArtifacts(Listing[ArtifactInfo]):
    """List artifacts, newest first."""

    route = "GET artifacts"
    kind: Kind | None = None
    name: Line | None = None


class GetArtifact(Operation[ArtifactInfo]):
    """Get an artifact."""

    route = "GET artifacts/{artifact}"
    artifact: Line


class ListVersions(Listing[VersionInfo]):
    """List versions, newest first."""

    route = "GET artifact-versions"
    artifact: Annotated[Line | None, msgspec.Meta(description="Its id or name.")] = None
    session: Name | None = None
    run: Name | None = None
    turn: Number | None = None


class GetVersion(Operation[VersionInfo]):
    """Get a version. Its bytes are the blob `content`."""

    route = "GET artifact-versions/find"
    target: Target
    version: Number | None = None


class LineageNode(msgspec.Struct):
    id: str
    type: Literal["version", "execution", "turn"]
    label: str
    name: str | None = None
    version: int | None = None
    run: str | None = None
    turn: int | None = None
    absent: Annotated[bool, msgspec.Meta(description="It was deleted, or never came to this project.")] = False


class LineageEdge(msgspec.Struct):
    source: str
    target: str
    relation: Literal["used", "produced", "ran"]


class Lineage(msgspec.Struct):
    version_id: str
    nodes: list[LineageNode]
    edges: list[LineageEdge]
    truncated: bool


class GetLineage(Operation[Lineage]):
    """Get the turns, executions and versions behind a version, and those that used it. Edges follow the data."""

    route = "GET artifact-versions/lineage"
    target: Target
    limit: Annotated[int, msgspec.Meta(ge=1, le=5_000, description="Versions and executions, each way.")] = 500


class MaterializedVersion(msgspec.Struct):
    version_id: str
    path: str


class NoteMaterialized(Operation[None]):
    """Say that a version was copied to a path of a workspace."""

    route = "POST workspaces/{workspace}/materializations"
    role = Role.WRITER
    workspace: Workspace
    version_id: Id
    path: str


class ListMaterialized(Listing[MaterializedVersion]):
    """List the versions that were copied into a workspace, to be named as inputs of what is made there."""

    route = "GET workspaces/{workspace}/materializations"
    role = Role.WRITER
    workspace: Workspace


class MakeManifest(Operation[dict[str, Any]]):
    """Get the manifest of a bundle of versions. Each entry's bytes are the data blob at its `raw_byte_digest`."""

    route = "POST bundles/manifest"
    versions: Annotated[list[Target], msgspec.Meta(min_length=1, max_length=BUNDLE_VERSIONS)]
    with_inputs: bool = False


class BundleImported(msgspec.Struct):
    manifest_digest: str
    versions: int
    added: int


class ImportBundle(Operation[BundleImported]):
    """Add all the versions of a manifest, or none. Their bytes come along, or are held already."""

    route = "POST bundles/import"
    role = Role.WRITER
    carries_objects = True
    manifest: dict[str, Any]
