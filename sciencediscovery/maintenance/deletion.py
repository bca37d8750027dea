"""Deleting drops roots and rows, and adds to the operators' log. It frees no bytes: collection does that."""

from collections.abc import Callable

import msgspec
from django.db.models import F, Min

from artifacts import audit, catalog
from artifacts.models import Version
from cas import holdings
from cas.batching import batches
from cas.db import sql
from cas.errors import NotFound
from cas.models import OperatorLogEntry, Pin, Project
from cas.objects import project_lock
from cas.references import StateRef
from sciencediscovery.config import DEFAULT_PROJECT
from sciencediscovery.maintenance import impact
from sciencediscovery.maintenance.adoption import heads
from sciencediscovery.protocol.maintenance import Deletable, Deleted
from versioning import refnames, refs
from versioning.models import LiveRef, RefEntry, Run, Turn
from versioning.runs import queries

_TURN_COLUMNS = ", ".join(f'"{field.column}"' for field in Turn._meta.fields if field.name not in ("id", "run"))
_COPY_TURNS = f"""
INSERT INTO versioning_turn (run_id, {_TURN_COLUMNS})
SELECT %s, {_TURN_COLUMNS} FROM versioning_turn WHERE id IN ({{}}) ORDER BY turn
"""
# The tables of refs, each with the columns that a copy under another name keeps.
_REF_TABLES = {
    "versioning_liveref": "project_id, target, holding_id",
    "versioning_refentry": "project_id, target, holding_id, created_at",
}


def delete(project: Project, kind: Deletable, name: str, *, actor: str, key: str | None = None) -> Deleted:
    """A repeat with the same `key` gives the first answer again."""
    entry = {
        "action": f"delete {kind}",
        "actor": actor,
        "project_name": project.name,
        "subject": name,
        "key": key or "",
    }
    with project_lock(project):
        if key and (earlier := OperatorLogEntry.objects.filter(**entry).first()):
            return msgspec.convert(earlier.details, Deleted)
        deleted = _DELETERS[kind](project, name)
        OperatorLogEntry.objects.create(**entry, details=msgspec.to_builtins(deleted))
        return deleted


def _delete_run(project: Project, name: str) -> Deleted:
    return Deleted("run", name, [name], held_by=sorted(_drop(queries.get_run(project, name))))


def _delete_session(project: Project, session: str) -> Deleted:
    """Delete a session's runs and audit records. The artifacts that it made stay."""
    names = list(queries.runs_of(project).filter(session=session).order_by("-pk").values_list("name", flat=True))
    audit_records = audit.delete_session(project, session)
    # Runs without a session have an empty one. It must not be possible to delete them all by that name.
    if not session or not (names or audit_records):
        raise NotFound("SESSION_NOT_FOUND", f"This project has no run or audit record of a session {session!r}.")
    holders = set()
    for name in names:
        holders |= _drop(queries.get_run(project, name))
    return Deleted("session", session, names, audit_records=audit_records, held_by=sorted(holders.difference(names)))


def _delete_artifact(project: Project, name: str) -> Deleted:
    return Deleted("artifact", name, versions=catalog.delete_artifact(project, name))


def _delete_project(project: Project, name: str) -> Deleted:
    """Its tokens and memberships go too. The default project must always exist, so it is created again, empty."""
    if name != project.name:
        raise NotFound("PROJECT_NOT_FOUND", f"This is project {project.name}, not {name!r}.")
    names = list(queries.runs_of(project).values_list("name", flat=True))
    deleted = Deleted("project", name, names, versions=Version.objects.filter(project=project).count())
    Pin.objects.filter(holding__project=project).delete()
    # SQL, because the ORM would load every holding into memory to look for its roots.
    # The database checks foreign keys at the commit, and by then the roots have been deleted with the project.
    sql.query("DELETE FROM cas_holding WHERE project_id = %s", project.pk)
    Project.objects.filter(pk=project.pk).delete()
    if name == DEFAULT_PROJECT:
        Project.objects.create(pk=project.pk, name=name)
    return deleted


def _drop(run: Run) -> set[str]:
    """Delete a run and its refs. Returns the names of the runs and refs that still keep some of its turns alive."""
    steps = list(run.own_turns.values_list("step", flat=True))
    for fork in Run.objects.filter(forked_from=run):
        _detach_fork(fork)
    for prefix in refnames.run_prefixes(run.name):
        for table in (LiveRef, RefEntry):
            holdings.delete_roots(table.objects.filter(refs.named_under(prefix), project=run.project))
    holders = _runs_inheriting(run, steps) | heads.remove_run(run)
    if run.parent and steps and run.parent.own_turns.filter(subagents__gt=0).exists():
        holders.add(run.parent.name)
    for holding_ids in batches(holdings.held(run.project, steps).values()):
        for name in RefEntry.objects.filter(holding__in=holding_ids).values_list("name", flat=True).distinct():
            holders.add(impact.run_of_ref(name) or name)
    holdings.delete_roots(run.evaluations.all())
    run.delete()
    return holders


def _runs_inheriting(run: Run, steps: list[StateRef]) -> set[str]:
    """The names of the forks, and the forks of those, whose turns include one of `steps`."""
    # The run's direct forks have been detached, so each has its own rows for the turns that it inherits.
    forks = Run.objects.filter(project=run.project_id, first_turn__gt=0).exclude(pk=run.pk)
    inherited = Turn.objects.filter(run__in=forks, turn__lt=F("run__first_turn"))
    pending: list[tuple[int, int]] = []  # A run's id, and the first turn that it shares with `run`.
    for batch in batches(steps):
        pending += inherited.filter(step__in=batch).values_list("run").annotate(Min("turn"))
    names = set()
    while pending:
        pk, first_shared = pending.pop()
        names.add(Run.objects.get(pk=pk).name)
        pending += [(fork.pk, first_shared) for fork in Run.objects.filter(forked_from=pk, first_turn__gt=first_shared)]
    return names


def _detach_fork(fork: Run) -> None:
    """Give a fork its own copies of the rows and refs of the turns that it inherits, so that it needs no origin.

    The turns' records need no new root: they are in the closure of the fork's start. The copying uses SQL: with
    `bulk_create`, deleting a run of 2,000 turns that has a fork keeps writers waiting nearly twice as long.
    """
    inherited = list(queries.turns_of(fork).exclude(run=fork).values_list("pk", "run__name", "turn"))
    new_names: dict[str, str] = {}
    for _pk, owner, turn in inherited:
        new_names.update(zip(refnames.of_turn(owner, turn), refnames.of_turn(fork.name, turn), strict=True))
    for owner in {owner for _pk, owner, _turn in inherited}:
        for prefix in refnames.of_turn(owner, ""):
            _copy_refs(fork.project_id, prefix, new_names)
    sql.query_in(_COPY_TURNS, [pk for pk, _owner, _turn in inherited], fork.pk)
    Run.objects.filter(pk=fork.pk).update(forked_from=None)


def _copy_refs(project_id: int, prefix: str, new_names: dict[str, str]) -> None:
    """Copy each ref under `prefix` that has a new name, with its history."""
    for table, columns in _REF_TABLES.items():
        select = f"SELECT name, {columns} FROM {table} WHERE project_id = %s AND name >= %s AND name < %s ORDER BY id"
        rows = sql.query(select, project_id, prefix, prefix + "\U0010ffff")
        copies = [(new_names[name], *rest) for name, *rest in rows if name in new_names]
        sql.insert_rows(f"INSERT INTO {table} (name, {columns}) VALUES {{}}", copies)


_DELETERS: dict[Deletable, Callable[[Project, str], Deleted]] = {
    "run": _delete_run,
    "session": _delete_session,
    "artifact": _delete_artifact,
    "project": _delete_project,
}
