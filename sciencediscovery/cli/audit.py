"""Executions and other audit records."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.artifacts import input_option, session_option, workspace_option
from sciencediscovery.cli.base import (
    json_option,
    location,
    main,
    print_json,
    print_table,
    report,
    say,
    with_project,
    with_project_creating_store,
)

if TYPE_CHECKING:
    from sciencediscovery.sdk.project import Project


@main.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@workspace_option
@session_option
@input_option
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Ignore changes to what this pattern matches.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Then stop the command.")
@click.option("--json", "as_json", is_flag=True, help="Print the record as JSON, in place of the command's output.")
@with_project_creating_store
def execute(project: "Project", command: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run a command in a workspace, and record its code, output, environment and the files that it changes.

    The exit code is the command's.
    """
    stopped_by = signal.SIGINT

    def stop(number: int, _frame: object) -> None:
        nonlocal stopped_by
        stopped_by = signal.Signals(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, stop)
    if token := location().token:  # The command inherits a token from the environment, so pass on --token too.
        options["env"] = {"SCIENCEDISCOVERY_TOKEN": token}
    try:
        done = project.execute(command, echo=not as_json, **options)
    except KeyboardInterrupt:
        raise click.exceptions.Exit(128 + stopped_by) from None
    if as_json:
        print_json({"id": done.id, "exit_code": done.exit_code, "fields": done.fields})
    elif sys.stderr.isatty():
        say(f"Recorded execution {done.id}. Files changed: {len(done.derivations):,}.", err=True)
    for path in done.fields.unrecorded:
        say(f"Warning: {path} was unreadable or still changing, and is not recorded.", err=True)
    raise click.exceptions.Exit(done.exit_code)


@main.group()
def audit() -> None:
    """Executions, prompt manifests, MCP calls, web access, papers and environment mirrors."""


@audit.command("list")
@click.option("--kind", help="execution, prompt-manifest, mcp-call, web-search, web-fetch, paper...")
@session_option
@click.option("--run", metavar="ID", help="The run that it belongs to.")
@json_option
@with_project
def list_records(project: "Project", as_json: bool, kind: str | None, **filters: Any) -> None:
    """List audit records, newest first."""
    found = project.audit.list(kind and kind.lower(), **filters)
    if as_json:
        print_json(found)
        return
    print_table(
        ("ID", "KIND", "STATUS", "CREATED (UTC)", "SUMMARY"),
        ((one.id, one.kind, one.status, f"{one.created_at:%F %R}", one.summary) for one in found),
    )


@audit.command("show")
@click.argument("record_id", metavar="ID")
@click.option("--json", is_flag=True, expose_value=False, help="It prints JSON in any case.")
@with_project
def show_record(project: "Project", record_id: str) -> None:
    """Print an audit record. `cat DIGEST` reads what it refers to."""
    print_json(project.audit.get(record_id))


@audit.command("record")
@click.argument("kind")
@click.argument("fields", type=click.File("rb"))
@click.option("--file", "files", multiple=True, nargs=2, metavar="FIELD PATH", help="Store a file as a field.")
@session_option
@click.option("--run", metavar="ID", help="The run that it belongs to.")
@click.option("--turn", type=int, help="The turn of that run.")
@json_option
@with_project_creating_store
def add_record(project: "Project", kind: str, fields: Any, files: Any, as_json: bool, **place: Any) -> None:
    """Add an audit record. FIELDS is a file with a JSON object, or '-' for standard input."""
    from versioning.records import jsontext

    if not isinstance(given := jsontext.parse(fields.read(), "FIELDS"), dict):
        raise click.UsageError("FIELDS must hold a JSON object.")
    given |= {name: Path(path) for name, path in files}
    given |= {name: value for name, value in place.items() if value is not None}
    added = project.audit.record(kind.lower(), **given)
    report(added, added.id, as_json=as_json)
