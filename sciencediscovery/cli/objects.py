"""Objects, refs, closures and snapshots."""

import shutil
import sys
from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.base import (
    json_option,
    main,
    print_json,
    print_table,
    report,
    with_project,
    with_project_creating_store,
    working,
)

if TYPE_CHECKING:
    from sciencediscovery.sdk.project import Project


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option(
    "--pool", type=click.Choice(["agent-state", "data"], case_sensitive=False), default="agent-state", show_default=True
)
@json_option
@with_project_creating_store
def put(project: "Project", file: str, pool: Any, as_json: bool) -> None:
    """Store a file, or standard input for '-'. It stays until `unpin`."""
    import tempfile

    with working(f"Storing {file}"), tempfile.NamedTemporaryFile() as spool:
        if file == "-":
            shutil.copyfileobj(sys.stdin.buffer, spool)
            spool.flush()
        ref = project.put_file(spool.name if file == "-" else file, pool=pool)
    report(ref, ref.digest, as_json=as_json)


@main.command()
@click.argument("digest")
@with_project
def cat(project: "Project", digest: str) -> None:
    """Write an object's verified bytes to standard output."""
    sys.stdout.buffer.writelines(project.stream(digest))
    sys.stdout.buffer.flush()


@main.command()
@click.argument("target")
@json_option
@with_project
def pin(project: "Project", target: str, as_json: bool) -> None:
    """Keep an object and its closure from collection."""
    ref = project.pin(target)
    report(ref, f"Pinned {ref.digest}", as_json=as_json)


@main.command()
@click.argument("target")
@json_option
@with_project
def unpin(project: "Project", target: str, as_json: bool) -> None:
    """Let an object be collected once nothing else needs it."""
    ref = project.unpin(target)
    report(ref, f"Unpinned {ref.digest}", as_json=as_json)


@main.command()
@click.argument("directory", metavar="DIR", type=click.Path(exists=True, file_okay=False))
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out what this gitignore pattern matches.")
@click.option(
    "--trust-stat", is_flag=True, help="Do not read a file again while its size, times and inode are unchanged."
)
@json_option
@with_project_creating_store
def snapshot(project: "Project", directory: str, exclude: tuple[str, ...], trust_stat: bool, as_json: bool) -> None:
    """Store a directory, and print its tree's digest."""
    with working(f"Storing {directory}"):
        tree = project.snapshot(directory, exclude=exclude, trust_stat=trust_stat)
    report({"tree": tree}, tree.digest, as_json=as_json)


@main.command()
@click.argument("target")
@click.argument("directory", metavar="DIR")
@json_option
@with_project
def restore(project: "Project", target: str, directory: str, as_json: bool) -> None:
    """Write the files of a turn or snapshot. Nothing in DIR is changed or deleted."""
    with working(f"Restoring {target}"):
        tree = project.restore(target, directory)
    report({"tree": tree}, f"Restored {tree.digest} into {directory}", as_json=as_json)


@main.command()
@click.argument("prefix", default="")
@click.option("--history", is_flag=True, help="List every target that the ref named PREFIX has had.")
@json_option
@with_project
def refs(project: "Project", prefix: str, history: bool, as_json: bool) -> None:
    """List live refs."""
    if history:
        targets = project.ref_history(prefix)
        report(targets, "\n".join(target.digest for target in targets), as_json=as_json)
    elif as_json:
        print_json(project.refs(prefix))
    else:
        print_table(("REF", "TARGET"), ((name, target.digest) for name, target in project.refs(prefix).items()))


@main.command()
@click.argument("target")
@json_option
@with_project
def closure(project: "Project", target: str, as_json: bool) -> None:
    """Re-hash a target and everything that it depends on."""
    with working(f"Checking {target}"):
        found = project.validate_closure(target)
    report(found, f"{found.count:,} objects and {found.size:,} bytes, all intact.", as_json=as_json)
