"""Named roots that move by compare-and-swap, and keep their whole history."""

from collections.abc import Iterable

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from cas.blobs import Blob
from cas.db import sql
from cas.errors import Conflict, NotFound
from cas.models import Project
from cas.objects import Write
from cas.references import Ref, StateRef, ref_from_line
from versioning import refnames
from versioning.admission import writing
from versioning.models import LiveRef, RefEntry

# These run on every turn. `versioning.runs.commits` gives the cost of the ORM there.
_GET_LIVE = "SELECT target FROM versioning_liveref WHERE project_id = %s AND name = %s"
_SET_LIVE = """
INSERT INTO versioning_liveref (project_id, name, target, holding_id) VALUES (%s, %s, %s, %s)
ON CONFLICT (project_id, name) DO UPDATE SET target = excluded.target, holding_id = excluded.holding_id
"""
_ADD_ENTRY = (
    "INSERT INTO versioning_refentry (project_id, name, target, holding_id, created_at) VALUES (%s, %s, %s, %s, %s)"
)


def current(project: Project, name: str) -> Ref | None:
    rows = sql.query(_GET_LIVE, project.pk, name)
    return ref_from_line(rows[0][0]) if rows else None


def get(project: Project, name: str) -> Ref:
    if target := current(project, name):
        return target
    raise NotFound("REF_NOT_FOUND", f"There is no ref {name!r}.")


def move(write: Write, name: str, target: StateRef) -> None:
    """Point `name` at `target`, wherever it pointed. Moving it to where it is adds no history."""
    if current(write.project, name) != target:
        record_move(write, name, target)


def move_if_equals(write: Write, name: str, expected: Ref | None, target: StateRef) -> None:
    """The compare-and-swap. `None` expects no such ref. A repeat of a move that was made succeeds."""
    found = current(write.project, name)
    if found == target:
        return
    if found != expected:
        found_digest = found.digest if found else "nothing"
        expected_digest = expected.digest if expected else "nothing"
        message = f"{name} is at {found_digest}, not {expected_digest}."
        raise Conflict("STALE_HEAD", message, current=found.to_json() if found else None)
    record_move(write, name, target)


def record_move(write: Write, name: str, target: StateRef) -> None:
    """Move a ref and add to its history, unconditionally. The caller has checked where the ref is."""
    row = (write.project.pk, name, target.to_line(), write.holding_id(target))
    sql.query(_SET_LIVE, *row)
    sql.query(_ADD_ENTRY, *row, sql.timestamp(timezone.now()))


def commit(project: Project, blobs: Iterable[Blob], *, name: str, expected: Ref | None, target: StateRef) -> None:
    """Move a ref that belongs to no run."""
    refnames.check_user_name(name)
    with writing(project, blobs) as write:
        move_if_equals(write, name, expected, target)


def history(project: Project, name: str) -> QuerySet[RefEntry]:
    """Oldest first, and ending with the live target."""
    return RefEntry.objects.filter(project=project, name=name).order_by("id")


def named_under(prefix: str) -> Q:
    """Names that start with `prefix`. On SQLite, `startswith` would ignore case and not use the index."""
    return Q(name__gte=prefix, name__lt=prefix + "\U0010ffff")


def live(project: Project, prefix: str = "") -> QuerySet[LiveRef]:
    return LiveRef.objects.filter(named_under(prefix), project=project).order_by("name")


def roots(project: Project) -> QuerySet[RefEntry]:
    """The first entry for each distinct target that any ref has or had."""
    earlier = RefEntry.objects.filter(holding=OuterRef("holding"), id__lt=OuterRef("id"))
    return RefEntry.objects.filter(~Exists(earlier), project=project)
