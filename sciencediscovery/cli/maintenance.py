"""Verifying, damage, repair, deleting, collecting and jobs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.base import (
    connect,
    json_option,
    location,
    location_options,
    main,
    print_json,
    print_table,
    report,
    say,
    with_project,
    working,
)

if TYPE_CHECKING:
    from sciencediscovery.protocol.maintenance import Damage, JobInfo
    from sciencediscovery.sdk.project import Project

_no_wait = click.option("--no-wait", is_flag=True, help="Only queue the job, for a server's worker, and print it.")


@main.command()
@click.option("--quick", is_flag=True, help="Check structure, presence and size, without re-hashing files.")
@click.option("--run", metavar="RUN", help="Only this run.")
@click.option("--artifact", metavar="ARTIFACT", help="Only this artifact's versions.")
@_no_wait
@json_option
@with_project
def verify(
    project: "Project", quick: bool, run: str | None, artifact: str | None, no_wait: bool, as_json: bool
) -> None:
    """Re-hash the store, and say what any damage affects. With a project, given or the token's, only that project."""
    from sciencediscovery import config

    everything = run is None and artifact is None and not (location().project or config.setting("PROJECT"))
    what: dict[str, Any] = {"run": run, "artifact": artifact, "everything": everything, "quick": quick}
    if no_wait:
        _print_job(project.start_verify(**what), as_json=as_json)
        return
    with _progress("Verifying") as update, _sparing_copies(project) as opened:
        found = opened.verify(**what, on_progress=update)
    ending = f"{found.faults:,} damaged" if found.faults else "no damage"
    if found.faults > len(found.damaged) and opened is project:
        ending += ". `sciencediscovery damage` lists them all"
    if found.faults and opened is not project:
        ending += (
            ". No report was filed in this copy. To mend a backup, delete those objects' files from its "
            "versioning/POOL/blobs/sha256/, and back up again"
        )
    report(found, _explain(found.damaged) + f"Checked {found.checked:,} objects: {ending}.", as_json=as_json)
    sys.exit(1 if found.faults else 0)


@main.command()
@click.option("--closed", is_flag=True, help="Also list the reports that have been closed.")
@json_option
@with_project
def damage(project: "Project", closed: bool, as_json: bool) -> None:
    """List corruption reports, from verifies and from reads that failed."""
    found = project.corruption_reports(closed=closed)
    report(found, _explain(found).rstrip() or "No damage is known.", as_json=as_json)
    sys.exit(1 if any(item.status != "closed" for item in found) else 0)


@main.command()
@click.argument("digest")
@json_option
@with_project
def quarantine(project: "Project", digest: str, as_json: bool) -> None:
    """Move a damaged object aside, so that it counts as missing. `repair` does this by itself."""
    with working(f"Quarantining {digest}"):
        found = project.quarantine(digest)
    report(found, _explain(found).rstrip(), as_json=as_json)


@main.command()
@click.argument("sources", metavar="FILE_OR_FOLDER...", nargs=-1, required=True)
@click.option(
    "--verify/--no-verify",
    default=None,
    help="Verify the store to find more to repair. By default, a repair from a folder or an export does so, "
    "unless a full verify has seen the known damage.",
)
@json_option
@with_project
def repair(project: "Project", sources: tuple[str, ...], verify: bool | None, as_json: bool) -> None:
    """Restore damaged objects from copies, a backup, a workspace or an export. No project gains an object."""
    with working("Repairing") as update:
        done = project.repair(*sources, verify=verify, progress=update)
    lines = [f"Repaired {item.digest}  {item.pool}  from {item.source}" for item in done.repaired]
    lines += (f"Skipped {item.path}: {item.reason}" for item in done.skipped)
    if done.damaged:
        lines += ["", "Still damaged:", _explain(done.damaged).rstrip(), ""]
        ending = f"{len(done.damaged):,} still damaged"
    else:
        ending = "the store is verified, and no damage is left" if done.verified else "no damage is known"
    count = len(done.repaired)
    lines.append(f"Repaired {count:,} object{'' if count == 1 else 's'}: {ending}.")
    report(done, "\n".join(lines).lstrip(), as_json=as_json)
    sys.exit(1 if done.damaged else 0)


@main.command()
@click.argument("kind", type=click.Choice(["run", "session", "artifact", "project"], case_sensitive=False))
@click.argument("name", metavar="ID")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
@location_options
def delete(kind: Any, name: str, yes: bool, as_json: bool) -> None:
    """Delete a run, session, artifact or project for good. Give its whole id. `gc` then frees the space."""
    if not yes and not sys.stdin.isatty():
        raise click.UsageError(f"Deleting a {kind} cannot be undone. Confirm it with --yes.")
    if not yes:
        click.confirm(f"Delete {kind} {name!r}? This cannot be undone", abort=True, err=True)
    if kind == "project":
        location().project = name
    deleted = connect().delete(kind, name)
    counts = {"runs": len(deleted.runs), "artifact versions": deleted.versions, "audit records": deleted.audit_records}
    parts = ", ".join(f"{label}: {count:,}" for label, count in counts.items() if count and kind != "run")
    held = f" Some of its turns are still held by {', '.join(deleted.held_by)}." if deleted.held_by else ""
    details = f" ({parts})" if parts else ""
    text = f"Deleted {kind} {name}{details}.{held} `sciencediscovery gc` frees the space."
    report(deleted, text, as_json=as_json)


@main.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be freed.")
@click.option("--ignore-leases", is_flag=True, help="Also take uploads that await a commit. Clients send them again.")
@_no_wait
@json_option
@with_project
def gc(project: "Project", dry_run: bool, ignore_leases: bool, no_wait: bool, as_json: bool) -> None:
    """Free the objects that no root reaches, in every project. Runners may keep writing."""
    if no_wait:
        _print_job(project.start_gc(dry_run=dry_run, ignore_leases=ignore_leases), as_json=as_json)
        return
    with _progress("Collecting") as update:
        freed = project.gc(dry_run=dry_run, ignore_leases=ignore_leases, on_progress=update)
    text = f"{'Would free' if dry_run else 'Freed'} {freed.objects:,} objects, {freed.bytes:,} bytes"
    if freed.temporary_files:
        text += f", and {freed.temporary_files:,} temporary files, {freed.temporary_bytes:,} bytes"
    lines = [text + ".", *freed.kept]
    if freed.leased_until:
        lines.append(
            f"{freed.leased:,} more have no root, but were sent in the last day and may be waiting for a commit. "
            f"A collection after {freed.leased_until:%F %T} UTC frees them, and --ignore-leases does so now."
        )
    report(freed, "\n".join(lines), as_json=as_json)


@main.command()
@click.argument("job", type=click.IntRange(0), required=False)
@click.option("--wait", is_flag=True, help="Wait until JOB has ended.")
@click.option("--cancel", is_flag=True, help="Cancel JOB.")
@json_option
@with_project
def jobs(project: "Project", job: int | None, wait: bool, cancel: bool, as_json: bool) -> None:
    """List verify and gc jobs, or show, wait for or cancel one."""
    if job is not None:
        found = project.cancel_job(job) if cancel else project.get_job(job)
        if wait:
            with _progress(f"Job {job}") as update:
                found = project.wait_for_job(job, on_progress=update)
        _print_job(found, as_json=as_json)
    elif wait or cancel:
        raise click.UsageError("Name a JOB.")
    elif as_json:
        print_json(project.jobs())
    else:
        _print_jobs(project.jobs())


@main.command()
@json_option
@with_project
def storage(project: "Project", as_json: bool) -> None:
    """Show the size of the store, by project and pool."""
    found = project.storage()
    if as_json:
        print_json(found)
        return
    rows = [*((size.project, size.pools) for size in found.projects), ("(stored)", found.pools)]
    print_table(
        ("PROJECT", "POOL", "OBJECTS", "BYTES"),
        ((name, pool.pool, f"{pool.objects:,}", f"{pool.bytes:,}") for name, pools in rows for pool in pools),
    )


@contextmanager
def _sparing_copies(project: "Project") -> Iterator["Project"]:
    """The project itself, or its stand-in if it is in a backup or on a read-only disk."""
    from sciencediscovery import config
    from sciencediscovery.sdk.project import connect as connect_to

    if project.data_dir and not config.is_shared():
        from sciencediscovery.maintenance.backup.stand_in import must_stay_unchanged, stand_in

        if must_stay_unchanged(project.data_dir):
            with stand_in(project.data_dir) as folder:
                yield connect_to(folder, project=location().project, create=False)
            return
    yield project


@contextmanager
def _progress(title: str) -> Iterator[Callable[[int, int], None]]:
    with working(title) as update:
        yield lambda done, total: update(f"{title}: {done:,}" + (f" of {total:,}" if total else "") + " objects")


def _print_job(job: "JobInfo", *, as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        _print_jobs([job])
        if job.error:
            say(f"{job.error_code}: {job.error}")


def _print_jobs(found: "Sequence[JobInfo]") -> None:
    print_table(
        ("JOB", "KIND", "PROJECT", "STATUS", "OBJECTS", "BY", "QUEUED"),
        (
            (
                job.id,
                job.kind,
                job.project or "(all)",
                job.status,
                f"{job.done:,}",
                job.requested_by,
                f"{job.created_at:%F %T}",
            )
            for job in found
        ),
    )


def _explain(found: "Sequence[Damage]") -> str:
    lines = []
    for item in found:
        lines.append(f"{item.digest}  {item.pool}  {item.fault}  {item.status}")
        for impact in item.projects:
            affected = [
                *(
                    f"run {run}" + (f", turns {_spans(impact.turns[run])}" if run in impact.turns else "")
                    for run in impact.runs
                ),
                *(f"file {path}" for path in impact.paths),
                *(f"artifact {version.name}@{version.version} ({version.artifact})" for version in impact.versions),
                *(f"ref {name}" for name in impact.refs),
                *impact.others,
            ]
            if impact.hidden_by:
                others = ", ".join(digest[:19] for digest in impact.hidden_by)
                affected.append(f"other damage may hide {'what else' if affected else 'what'} this affects: {others}")
            lines += (f"  {impact.project}: {line}" for line in affected or ["nothing that has a root"])
        lines += [f"  Next: {item.next_step}", ""]
    return "".join(line + "\n" for line in lines)


def _spans(turns: list[int]) -> str:
    """Sorted turns as ranges, such as `0-3, 7`."""
    present = set(turns)
    firsts = [turn for turn in turns if turn - 1 not in present]
    lasts = [turn for turn in turns if turn + 1 not in present]
    return ", ".join(
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )
