"""Artifacts, their versions and their lineage."""

from itertools import chain
from typing import Any

import msgspec

from artifacts import catalog, lineage, publishing
from artifacts.api.audit import made_in
from artifacts.models import Artifact, AuditRecord, Version
from sciencediscovery.protocol import Page, from_row
from sciencediscovery.protocol import artifacts as ops
from sciencediscovery.protocol.recording import decode_file
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles
from versioning.records.descriptors import logical_path


@handles
def declare(op: ops.Declare, caller: Caller) -> ops.VersionInfo:
    content, inline = decode_file(op.content, "`content`")
    fields: dict[str, Any] = {**msgspec.structs.asdict(op), "content": content}
    declared = publishing.Declaration(**fields)
    return version_info(publishing.declare(caller.project, chain(caller.blobs, inline), declared))


@handles
def declare_batch(op: ops.DeclareBatch, caller: Caller) -> list[ops.Outcome]:
    return [ops.outcome(one.path, lambda: caller.call(one)) for one in op.artifacts]  # noqa: B023 - called at once


@handles
def list_artifacts(op: ops.ListArtifacts, caller: Caller) -> Page[ops.ArtifactInfo]:
    wanted = {name: value for name, value in (("kind", op.kind), ("name", op.name)) if value}
    return paging.listed(op, catalog.artifacts_of(caller.project).filter(**wanted), "-id", _artifact_info)


@handles
def get_artifact(op: ops.GetArtifact, caller: Caller) -> ops.ArtifactInfo:
    return _artifact_info(catalog.get_artifact(caller.project, op.artifact))


@handles
def list_versions(op: ops.ListVersions, caller: Caller) -> Page[ops.VersionInfo]:
    if op.artifact is None:
        rows, order = catalog.versions_of(caller.project), "-id"
    else:
        rows, order = catalog.get_artifact(caller.project, op.artifact).versions.all(), "-number"
    return paging.listed(op, made_in(rows, caller, op.session, op.run, op.turn), order, version_info)


@handles
def get_version(op: ops.GetVersion, caller: Caller) -> ops.VersionInfo:
    return version_info(catalog.get_version(caller.project, op.target, op.version))


@handles
def get_lineage(op: ops.GetLineage, caller: Caller) -> ops.Lineage:
    version = catalog.get_version(caller.project, op.target)
    graph = lineage.Graph(version, op.limit)
    nodes = [lineage_node(key, node) for key, node in graph.nodes.items()]
    edges = [ops.LineageEdge(*ends, relation) for ends, relation in graph.edges.items()]
    return ops.Lineage(version.uid, nodes, edges, graph.is_truncated)


@handles
def note_materialized(op: ops.NoteMaterialized, caller: Caller) -> None:
    logical_path(op.path)
    catalog.note_materialized(caller.project, version_id=op.version_id, workspace=op.workspace, path=op.path)


@handles
def list_materialized(op: ops.ListMaterialized, caller: Caller) -> Page[ops.MaterializedVersion]:
    rows = catalog.materialized(caller.project, op.workspace)
    return paging.listed(op, rows, "id", lambda row: ops.MaterializedVersion(row.version.uid, row.path))


def version_info(row: Version) -> ops.VersionInfo:
    made = row.entry.provenance
    return ops.VersionInfo(
        artifact_id=made.artifact_id,
        version_id=row.uid,
        version=row.number,
        name=row.artifact.name,
        kind=row.artifact.kind,
        origin=made.origin,
        description=made.description,
        content=row.content,
        record=row.record,
        descriptor=row.entry.descriptor(),
        source_path=made.source_path,
        inputs=made.inputs,
        references=made.references,
        base_version_id=made.base_version_id,
        publication_id=made.publication_id,
        session=made.session,
        run=made.producer.run if made.producer else None,
        turn=row.turn,
        execution_id=row.execution or None,
        created_at=row.created_at,
    )


def lineage_node(key: str, node: lineage.Node) -> ops.LineageNode:
    if isinstance(node, lineage.Absent):
        return ops.LineageNode(key, node.kind, f"{node.kind} {key[:8]}", absent=True)
    if isinstance(node, lineage.TurnNode):
        label = key.removeprefix("turn:")
        return ops.LineageNode(key, "turn", label, run=node.run, turn=node.turn, absent=not node.is_held)
    run = node.run.name if node.run else None
    if isinstance(node, AuditRecord):
        return ops.LineageNode(key, "execution", node.summary, run=run, turn=node.turn)
    return ops.LineageNode(key, "version", str(node), node.artifact.name, node.number, run, node.turn)


def _artifact_info(row: Artifact) -> ops.ArtifactInfo:
    return from_row(row, ops.ArtifactInfo, artifact_id=row.uid)
