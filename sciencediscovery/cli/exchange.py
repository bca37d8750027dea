"""Exporting and importing runs."""

from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.base import json_option, main, report, say, with_project, with_project_creating_store, working
from sciencediscovery.cli.runs import resolve_run

if TYPE_CHECKING:
    from sciencediscovery.sdk.project import Project

allow_finding_option = click.option(
    "--allow-finding", "allow_findings", metavar="ID", multiple=True, help="Export this likely secret. Repeatable."
)
allow_secrets_option = click.option("--allow-secrets", is_flag=True, help="Do not scan for likely secrets.")


@main.command()
@click.argument("run")
@click.argument("destination", metavar="DEST")
@click.option(
    "--format",
    type=click.Choice(["oci", "atif"], case_sensitive=False),
    help="oci has everything: a folder, or an archive if DEST ends in .tar. atif has the conversation. "
    "[default: atif if DEST ends in .json, else oci]",
)
@allow_finding_option
@allow_secrets_option
@json_option
@with_project
def export(project: "Project", run: str, destination: str, as_json: bool, **options: Any) -> None:
    """Write a whole run to DEST, with its subagents' runs."""
    name, _found = resolve_run(project, run)
    if not name.startswith(run):
        raise click.BadParameter("a run is exported whole. To share it up to a turn, export a fork.", param_hint="RUN")
    options["format"] = options["format"] or ("atif" if destination.lower().endswith(".json") else "oci")
    with working(f"Exporting {name}") as progress:
        done = project.export_run(name, destination, progress=progress, **options)
    size = f": {done.objects:,} objects, {done.bytes:,} bytes, manifest {done.digest}" if done.digest else ""
    report(done, f"Exported {name} to {destination}{size}", as_json=as_json)
    _say_notes([] if as_json else done.notes)


@main.command("import")
@click.argument("path")
@click.option("--tag", help="Which manifest to import, if an OCI layout has several.")
@click.option("--agent", help="The agent's name, for transcripts that give none.")
@json_option
@with_project_creating_store
def import_(project: "Project", path: str, as_json: bool, **options: Any) -> None:
    """Import an OCI layout (folder or tar), or ATIF, OpenAI or Anthropic transcripts. Prints each run's id."""
    with working(f"Importing {path}") as progress:
        done = project.import_path(path, progress=progress, **options)
    report(done, "\n".join(done.runs), as_json=as_json)
    outcomes = [f"Run {run} is {outcome}." for run, outcome in done.outcomes.items() if outcome != "created"]
    _say_notes([] if as_json else outcomes + done.notes)


def _say_notes(notes: list[str]) -> None:
    for note in notes:
        say(f"Note: {note}", err=True)
