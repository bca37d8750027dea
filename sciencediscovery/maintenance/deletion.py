"""Deleting drops roots and rows, and writes an audit entry. It frees no bytes: that is the collector's work."""

from collections.abc import Callable

import msgspec

from artifacts import audit, catalog
from artifacts.models import Version
from cas import holdings
from cas.db import sql
from cas.errors import NotFound
from cas.models import OperatorLogEntry, Pin, Project
from cas.references import StateRef
from sciencediscovery.config import DEFAULT_PROJECT
from sciencediscovery.maintenance import impact
from sciencediscovery.maintenance.adoption import heads
from sciencediscovery.protocol.maintenance import Deletable, Deleted
from versioning import refnames, refs
from versioning.admission import writing
from versioning.models import LiveRef, RefEntry, Run
from versioning.runs import queries


def delete(project: Project, kind: Deletable, name: str, *, actor: str, key: str | None = None) -> Deleted:
    """A repeat with the same `key` gives the first answer again."""
    entry = {
        "action": f"delete {kind}",
        "actor": actor,
        "project_name": project.name,
        "subject": name,
        "key": key or "",
    }
    with writing(project):
        if key and (earlier := OperatorLogEntry.objects.filter(**entry).first()):
            return msgspec.convert(earlier.details, Deleted)
        deleted = _DELETERS[kind](project, name)
        OperatorLogEntry.objects.create(**entry, details=msgspec.to_builtins(deleted))
        return deleted


def _delete_run(project: Project, name: str) -> Deleted:
    return Deleted("run", name, [name], held_by=sorted(_drop(queries.get_run(project, name))))


def _delete_session(project: Project, session: str) -> Deleted:
    """Its runs and audit records. The artifacts that it made stay."""
    names = list(queries.runs_of(project).filter(session=session).order_by("-pk").values_list("name", flat=True))
    audit_records = audit.delete_session(project, session)
    # No session at all is stored as the empty one, which is not for deleting.
    if not session or not (names or audit_records):
        raise NotFound("SESSION_NOT_FOUND", f"This project has no run or audit record of a session {session!r}.")
    holders = {holder for name in names for holder in _drop(queries.get_run(project, name))}
    return Deleted("session", session, names, audit_records=audit_records, held_by=sorted(holders.difference(names)))


def _delete_artifact(project: Project, name: str) -> Deleted:
    return Deleted("artifact", name, versions=catalog.delete_artifact(project, name))


def _delete_project(project: Project, name: str) -> Deleted:
    """With its tokens and memberships. The default project always exists, so it comes back empty."""
    if name != project.name:
        raise NotFound("PROJECT_NOT_FOUND", f"This is project {project.name}, not {name!r}.")
    names = list(queries.runs_of(project).values_list("name", flat=True))
    deleted = Deleted("project", name, names, versions=Version.objects.filter(project=project).count())
    Pin.objects.filter(holding__project=project).delete()
    # The ORM would load every holding. Foreign keys are checked at the commit, when the roots have gone too.
    sql.query("DELETE FROM cas_holding WHERE project_id = %s", project.pk)
    Project.objects.filter(pk=project.pk).delete()
    if name == DEFAULT_PROJECT:
        Project.objects.create(pk=project.pk, name=name)
    return deleted


def _drop(run: Run) -> set[str]:
    """Returns the runs and refs that still hold some of its turns."""
    steps = list(run.own_turns.values_list("step", flat=True))
    for fork in Run.objects.filter(forked_from=run):
        _hand_over(fork)
    for prefix in refnames.run_prefixes(run.name):
        for table in (LiveRef, RefEntry):
            table.objects.filter(refs.named_under(prefix), project=run.project).delete()
    holders = _heirs(run, steps) | heads.release(run)
    if run.parent and steps and run.parent.own_turns.filter(subagents__gt=0).exists():
        holders.add(run.parent.name)
    naming = "SELECT DISTINCT name FROM versioning_refentry WHERE holding_id IN ({})"
    for (name,) in sql.query_in(naming, list(holdings.held(run.project, steps).values())):
        holders.add(impact.run_of_ref(name) or name)
    run.delete()
    return holders


def _heirs(run: Run, steps: list[StateRef]) -> set[str]:
    """The forks, and the forks of those, whose turns include one of `steps`."""
    copies = """SELECT t.run_id, MIN(t.turn) FROM versioning_run r CROSS JOIN versioning_turn t
    WHERE r.project_id = %s AND r.id <> %s AND t.run_id = r.id AND t.turn < r.first_turn AND r.first_turn > 0
    AND t.step IN ({}) GROUP BY t.run_id"""
    pending, names = sql.query_in(copies, [step.to_line() for step in steps], run.project_id, run.pk), set()
    while pending:
        pk, first_shared = pending.pop()
        names.add(Run.objects.get(pk=pk).name)
        pending += [(fork.pk, first_shared) for fork in Run.objects.filter(forked_from=pk, first_turn__gt=first_shared)]
    return names


def _hand_over(fork: Run) -> None:
    """Give a fork its own rows and attempts for the turns that it inherits. Its start holds their records already."""
    inherited = list(queries.turns_of(fork).exclude(run=fork).select_related("run"))
    renamed = {
        name(turn.run.name, turn.turn): name(fork.name, turn.turn)
        for turn in inherited
        for name in (refnames.attempts, refnames.failures)
    }
    for owner in {turn.run.name for turn in inherited}:
        for prefix in (refnames.attempts(owner, ""), refnames.failures(owner, "")):
            for table, columns in _REF_COLUMNS.items():
                reading = f"SELECT name, {columns} FROM {table} WHERE project_id = %s AND name >= %s AND name < %s"
                rows = sql.query(reading + " ORDER BY id", fork.project_id, prefix, prefix + "\U0010ffff")
                copies = [(renamed[name], *rest) for name, *rest in rows if name in renamed]
                sql.insert_rows(f"INSERT INTO {table} (name, {columns}) VALUES {{}}", copies)
    for turn in inherited:
        turn.run = fork
        sql.insert(turn)
    Run.objects.filter(pk=fork.pk).update(forked_from=None)


_REF_COLUMNS = {
    "versioning_liveref": "project_id, target, holding_id",
    "versioning_refentry": "project_id, target, holding_id, created_at",
}
_DELETERS: dict[Deletable, Callable[[Project, str], Deleted]] = {
    "run": _delete_run,
    "session": _delete_session,
    "artifact": _delete_artifact,
    "project": _delete_project,
}
