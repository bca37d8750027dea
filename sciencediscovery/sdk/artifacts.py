"""Declaring, finding, reading and materializing artifacts."""

import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypedDict, Unpack

import msgspec

from cas.blobs import Blob, blob_of, read_object
from cas.errors import Forbidden, Invalid, file_errors
from cas.references import DataRef
from sciencediscovery.protocol import artifacts as ops
from sciencediscovery.protocol import every, parse
from sciencediscovery.protocol.backend import ProjectConnection, masker_of
from sciencediscovery.protocol.recording import FileSpec
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import PathLike
from sciencediscovery.sdk.workspace_files import WorkspaceFiles
from versioning.records.descriptors import Chip, Kind, Origin
from versioning.trees.lock import workspace_lock

# Set for a command that runs under `exec`, so that what it declares is linked to that execution.
EXECUTION_VARIABLE = "SCIENCEDISCOVERY_EXECUTION"


class Materialized(msgspec.Struct):
    """A version that was copied to `path` in a workspace."""

    artifact_id: str
    version_id: str
    version: int
    name: str
    path: str
    sha256: str
    size: int


# A version: what `declare` or `materialize` returned, its id, or an artifact's name or id with an optional `@NUMBER`.
VersionLike = ops.VersionInfo | Materialized | str
VersionsLike = Sequence[VersionLike] | VersionLike


class Options(TypedDict, total=False):
    """The options of `declare`. `docs/artifacts.md` explains each."""

    name: str | None
    content: bytes | str | None
    description: str
    origin: Origin
    artifact_id: str | None
    base_version_id: str | None
    publication_id: str | None
    inputs: VersionsLike
    references: Sequence[Chip | Mapping[str, Any]]
    required_for: str | None
    session: str | None
    run: str | None
    turn: int | None
    materialized: Sequence[str]


class Artifacts:
    """A project's artifacts, as `project.artifacts`."""

    def __init__(self, project: ProjectConnection) -> None:
        self._project = project
        self._backend = project.backend

    def declare(self, path: PathLike, *, workspace: PathLike = ".", **options: Unpack[Options]) -> ops.VersionInfo:
        """Publish the file at `path` in `workspace` as the next version of an artifact.

        The artifact is named after the path, unless you give `name`. With `content`, those bytes or that text are
        published, and no file is read. `docs/artifacts.md` explains the other options.
        """
        if unknown := options.keys() - Options.__annotations__.keys():
            raise Invalid("INVALID_REQUEST", f"`declare` has no option {min(unknown)!r}.")
        content = options.pop("content", None)
        if content is not None:
            blob = blob_of(content.encode() if isinstance(content, str) else bytes(memoryview(content)), "data")
            return self._publish(os.fspath(path), blob, options)
        folder = WorkspaceFiles(self._project, workspace)
        path = folder.relative(path)
        folder.require()
        with file_errors(), workspace_lock(folder.path):
            options["materialized"] = [*options.get("materialized", ()), *folder.materialized()]
            return self._publish(path, folder.read(path), {**options, "workspace": folder.key})

    def declare_many(
        self, paths: Sequence[PathLike], *, workspace: PathLike = ".", **options: Unpack[Options]
    ) -> list[ops.Outcome]:
        """Publish each file under its path. A refused file does not raise, so check each outcome's `ok`."""
        if isinstance(paths, str) or any(map(options.get, ("name", "content", "artifact_id", "base_version_id"))):
            message = "A batch takes a list of paths, and no `name`, `content` or base. Declare such a file alone."
            raise Invalid("INVALID_REQUEST", message)
        return [
            ops.outcome(os.fspath(path), partial(self.declare, path, workspace=workspace, **options)) for path in paths
        ]

    def materialize(
        self, artifact: VersionLike, version: int | None, path: PathLike, *, workspace: PathLike = "."
    ) -> Materialized:
        """Copy a version of an artifact to `path` in `workspace`. If `version` is None, the latest is copied.

        No file is overwritten. While a file is at that path, the version counts as an input of whatever is declared in
        the workspace.
        """
        folder = WorkspaceFiles(self._project, workspace)
        path, found = folder.relative(path), self.get(artifact, version)
        with file_errors():
            folder.path.mkdir(parents=True, exist_ok=True)
            with workspace_lock(folder.path):
                folder.place(self._backend, found.content, path)
            with suppress(Forbidden):  # A reader may not note this, and need not: a reader cannot declare.
                self._backend.call(ops.NoteMaterialized(folder.key, found.version_id, path))
        content = found.content
        return Materialized(
            found.artifact_id, found.version_id, found.version, found.name, path, content.hex, content.size
        )

    def get(self, artifact: VersionLike, version: int | None = None) -> ops.VersionInfo:
        """Describe one version. If `artifact` is a name or an artifact's id and `version` is None, it is the latest."""
        target = target_of(artifact) if version is None or isinstance(artifact, str) else artifact.artifact_id
        return self._backend.call(ops.GetVersion(target, version))

    def read(self, artifact: VersionLike, version: int | None = None) -> bytes:
        """A version's bytes, checked against its size and digest.

        For a large file, use `project.stream(project.artifacts.get(...).content)`.
        """
        return read_object(self._backend, self.get(artifact, version).content)

    def log(
        self,
        artifact: str | None = None,
        *,
        session: str | None = None,
        run: str | None = None,
        turn: int | None = None,
    ) -> list[ops.VersionInfo]:
        """The versions of an artifact, a session, a run or a turn, newest first."""
        return list(every(self._backend.call, ops.ListVersions(artifact, session, run, turn, limit=2_000)))

    def lineage(self, artifact: VersionLike, *, limit: int = 500) -> ops.Lineage:
        """The graph of the turns, executions and versions that led to a version, and of the ones that used it."""
        return self._backend.call(ops.GetLineage(target_of(artifact), limit))

    def _publish(self, path: str, blob: Blob, options: Mapping[str, Any]) -> ops.VersionInfo:
        assert isinstance(blob.ref, DataRef)
        fields = {
            **options,
            "path": path,
            "content": FileSpec(ref=blob.ref),
            "version_id": str(uuid.uuid4()),
            "description": masker_of(self._project).mask(options.get("description") or ""),
            "inputs": targets_of(options.get("inputs", ())),
            "execution_id": os.environ.get(EXECUTION_VARIABLE) or None,
        }
        outbox = Outbox(self._backend)
        outbox.add(blob)
        return outbox.send(parse(ops.Declare, fields), blob.ref)

    def list(self, *, kind: Kind | None = None) -> list[ops.ArtifactInfo]:
        """The project's artifacts, newest first."""
        return list(every(self._backend.call, ops.ListArtifacts(kind, limit=2_000)))


def target_of(version: VersionLike) -> str:
    return getattr(version, "version_id", None) or str(version)


def targets_of(versions: VersionsLike) -> list[str]:
    if isinstance(versions, VersionLike):
        return [target_of(versions)]
    return [target_of(version) for version in versions]
