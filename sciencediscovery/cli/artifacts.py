"""Artifacts and bundles."""

from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.base import (
    json_option,
    location_options,
    main,
    print_json,
    print_table,
    report,
    say,
    with_project,
    with_project_creating_store,
    working,
)
from sciencediscovery.cli.exchange import allow_finding_option, allow_secrets_option

if TYPE_CHECKING:
    from sciencediscovery.protocol.artifacts import Lineage, VersionInfo
    from sciencediscovery.sdk.project import Project

workspace_option = click.option(
    "--workspace", default=".", metavar="DIR", help="The folder that paths are relative to. [default: this one]"
)
session_option = click.option("--session", metavar="ID", help="The session that it belongs to.")
input_option = click.option("--input", "inputs", multiple=True, metavar="VERSION", help="A version that it uses.")


@main.group()
def artifact() -> None:
    """Publish files as numbered versions, and trace where they came from.

    A VERSION is NAME (its latest), NAME@NUMBER, or an artifact's or a version's id.
    """


def _chip(text: str) -> dict[str, str]:
    label, equals, target = text.partition("=")
    kind, colon, identifier = target.partition(":")
    if not equals or not colon:
        raise click.BadParameter(f"{text!r} is not LABEL=KIND:ID, as in fig1=artifact:figure.png.")
    return {"label": label, "kind": kind.lower(), "id": identifier}


@artifact.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@workspace_option
@click.option("--name", help="The artifact's name. [default: the path]")
@click.option("--description", default="", help="A line about it.")
@click.option(
    "--origin", type=click.Choice(["declared", "uploaded", "downloaded"], case_sensitive=False), default="declared"
)
@click.option("--artifact-id", metavar="ID", help="Revise this artifact. It needs --base-version-id.")
@click.option("--base-version-id", metavar="ID", help="The version that was edited, which must still be the latest.")
@click.option("--publication-id", metavar="ID", help="Declaring again with this id returns the same version.")
@input_option
@click.option("--reference", "references", multiple=True, type=_chip, metavar="LABEL=KIND:ID", help="A reference chip.")
@session_option
@json_option
@with_project_creating_store
def declare(project: "Project", paths: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Publish files of a workspace. Of several, each succeeds or fails alone."""
    paths = tuple(path.removeprefix("./") for path in paths)  # As a shell completes them, and `find` prints them.
    if len(paths) == 1:
        with working(f"Declaring {paths[0]}"):
            version = project.artifacts.declare(paths[0], **options)
        report(version, _declared(version), as_json=as_json)
        return
    with working(f"Declaring {len(paths):,} files"):
        outcomes = project.artifacts.declare_many(paths, **options)
    report(
        {"artifacts": outcomes}, "\n".join(_declared(one.version) for one in outcomes if one.version), as_json=as_json
    )
    for one in outcomes:
        if not one.ok:
            say(f"Error {one.code}: {one.error}", err=True)
    raise click.exceptions.Exit(0 if all(one.ok for one in outcomes) else 1)


def _declared(version: "VersionInfo") -> str:
    return f"Declared {version.name}@{version.version} (artifact {version.artifact_id}, version {version.version_id})"


@artifact.command()
@click.argument("version")
@click.argument("rest", metavar="[NUMBER] PATH", nargs=-1, required=True)
@workspace_option
@json_option
@with_project
def materialize(project: "Project", version: str, rest: tuple[str, ...], workspace: str, as_json: bool) -> None:
    """Copy a version into a workspace. Nothing there is replaced."""
    *number, path = rest
    if len(number) > 1:
        raise click.UsageError("Give VERSION PATH, or ARTIFACT NUMBER PATH.")
    with working(f"Copying {version}"):
        copy = project.artifacts.materialize(
            version, click.INT(number[0]) if number else None, path.removeprefix("./"), workspace=workspace
        )
    ids = f"--artifact-id {copy.artifact_id} --base-version-id {copy.version_id}"
    report(copy, f"Wrote {copy.name}@{copy.version} to {path}. To revise it, declare it with\n  {ids}", as_json=as_json)


@artifact.command("list")
@click.option("--kind", help="Only figures, datasets, and so on: figure, dataset, markdown, report...")
@json_option
@with_project
def list_artifacts(project: "Project", kind: Any, as_json: bool) -> None:
    """List artifacts, newest first."""
    found = project.artifacts.list(kind=kind and kind.lower())
    if as_json:
        print_json(found)
        return
    print_table(
        ("NAME", "KIND", "LATEST", "UPDATED (UTC)", "ID"),
        ((one.name, one.kind, one.current_version, f"{one.updated_at:%F %R}", one.artifact_id) for one in found),
    )


@artifact.command()
@click.argument("name", metavar="ARTIFACT")
@json_option
@with_project
def log(project: "Project", name: str, as_json: bool) -> None:
    """List an artifact's versions, newest first."""
    found = project.artifacts.log(name)
    if as_json:
        print_json(found)
        return
    print_table(
        ("VERSION", "CREATED (UTC)", "BYTES", "MADE IN", "INPUTS", "ID"),
        (
            (
                one.version,
                f"{one.created_at:%F %R}",
                f"{one.content.size:,}",
                one.descriptor.produced_by_workflow_node or "-",
                len(one.inputs),
                one.version_id,
            )
            for one in found
        ),
    )


@artifact.command()
@click.argument("version")
@click.option("--limit", default=500, show_default=True, help="How many versions and executions, each way.")
@json_option
@with_project
def lineage(project: "Project", version: str, limit: int, as_json: bool) -> None:
    """Show the turns, commands and inputs behind a version, and what used it."""
    graph = project.artifacts.lineage(version, limit=limit)
    if as_json:
        print_json(graph)
        return
    say(next(node.label for node in graph.nodes if node.id == graph.version_id))
    _print_tree(graph, [(edge.target, edge.source, _BACK[edge.relation]) for edge in graph.edges])
    _print_tree(graph, [(edge.source, edge.target, _FORWARD[edge.relation]) for edge in graph.edges])
    if graph.truncated:
        say("There is more. Raise --limit.")


_BACK = {"used": "from", "produced": "made by", "ran": "run by"}
_FORWARD = {"used": "used by", "produced": "made", "ran": "ran"}


def _print_tree(graph: "Lineage", edges: list[tuple[str, str, str]]) -> None:
    nodes, seen = {node.id: node for node in graph.nodes}, {graph.version_id}
    below: dict[str, list[tuple[str, str]]] = {}
    for near, far, words in reversed(edges):
        below.setdefault(near, []).append((far, words))
    pending = [(1, *step) for step in below.get(graph.version_id, [])]
    while pending:
        depth, key, words = pending.pop()
        node = nodes[key]
        label = {"turn": f"turn {node.label}", "execution": f"`{node.label}` (execution {key})"}.get(node.type)
        note = " (not in this project)" if node.absent else ""
        say(f"{'  ' * min(depth, 20)}{words} {label or node.label}{note}")
        if key not in seen:
            seen.add(key)
            pending += [(depth + 1, *step) for step in below.get(key, [])]


@main.group()
def bundle() -> None:
    """Share versions as one file that can be checked offline."""


@bundle.command("export")
@click.argument("versions", metavar="VERSION...", nargs=-1, required=True)
@click.argument("destination", metavar="DEST", type=click.Path(dir_okay=False))
@click.option("--with-inputs", is_flag=True, help="Add every version that these came from.")
@allow_finding_option
@allow_secrets_option
@json_option
@with_project
def export_bundle(
    project: "Project", versions: tuple[str, ...], destination: str, as_json: bool, **options: Any
) -> None:
    """Write versions and their manifest to a ZIP file."""
    with working(f"Writing {destination}"):
        digest = project.export_bundle(versions, destination, **options)
    report({"path": destination, "manifest_digest": digest}, f"Wrote {destination}, {digest}", as_json=as_json)


@bundle.command("verify")
@click.argument("path", type=click.Path(exists=True, dir_okay=False))
@json_option
@location_options
def verify_bundle(path: str, as_json: bool) -> None:
    """Check a bundle and list every finding. It needs no store."""
    from sciencediscovery.exchange.bundles.archives import verify

    with working(f"Checking {path}"):
        found = verify(path)
    lines = [f"error {one.category}: {one.message}" for one in found.errors]
    lines += [f"warning {one.category}: {one.message}" for one in found.warnings]
    verdict = f"Valid, {found.manifest_digest}" if found.is_valid else "Not valid"
    report(found, "\n".join([*lines, f"{verdict}. Versions verified: {found.verified_artifacts:,}."]), as_json=as_json)
    raise click.exceptions.Exit(0 if found.is_valid else 1)


@bundle.command("import")
@click.argument("path", type=click.Path(exists=True, dir_okay=False))
@json_option
@with_project_creating_store
def import_bundle(project: "Project", path: str, as_json: bool) -> None:
    """Add all of a bundle's versions, or none."""
    with working(f"Importing {path}"):
        done = project.import_bundle(path)
    report(done, f"Versions added: {done.added:,}. Already here: {done.versions - done.added:,}.", as_json=as_json)
