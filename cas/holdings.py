"""Which objects a project holds. Another project's object gets the same answer as one that does not exist."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from django.db import connection
from django.db.models import Exists, OuterRef, QuerySet

from cas.blobs import Blob
from cas.db import sql
from cas.errors import Conflict, Invalid, NotFound
from cas.models import Holding, Object, OperatorLogEntry, Pin, Project
from cas.references import BYTES, RECORD, Ref, check_digest, check_pool, make_ref

LEASE_SECONDS = 24 * 3600
_WAS_QUARANTINED = "was damaged and is quarantined. An operator can restore it with `sciencediscovery repair COPY`."

# SQL, because the ORM cannot fix the order of a join. This must start from the digests, and not scan the project's
# holdings. CROSS JOIN forces that on SQLite. On PostgreSQL, `(SELECT %s)` hides the project's id from the planner,
# which would scan a project that its statistics take to be empty.
_HELD = """\
SELECT o.pool, o.digest, o.size, h.is_record, h.id FROM cas_object o CROSS JOIN cas_holding h
WHERE h.object_id = o.id AND h.project_id = (SELECT %s) AND o.state = 'stored' AND o.digest IN ({})
"""
# SQL, because with `bulk_create` a turn took about 20% longer, and a first snapshot of 5,000 files about 50%.
_ADD_OBJECTS = """
INSERT INTO cas_object (digest, pool, size, state) VALUES {}
ON CONFLICT (digest, pool) DO UPDATE SET state = excluded.state RETURNING digest, pool, id
"""
_ADD_HOLDINGS = """
INSERT INTO cas_holding (project_id, object_id, is_record, leased_until) VALUES {}
ON CONFLICT (object_id, project_id, is_record) DO UPDATE SET leased_until = excluded.leased_until
RETURNING object_id, is_record, id
"""


def held(project: Project, refs: Iterable[Ref]) -> dict[Ref, int]:
    """The holding id of each of `refs` that the project holds at its stated size."""
    refs = list(refs)
    rows = sql.query_in(_HELD, list({ref.digest for ref in refs}), project.pk)
    ids = {(pool, digest, size, is_record): pk for pool, digest, size, is_record, pk in rows}
    found = {}
    for ref in refs:
        if holding_id := ids.get((ref.pool, ref.digest, ref.size, ref.is_record)):
            found[ref] = holding_id
    return found


def quarantined(project: Project) -> set[tuple[str, str]]:
    """The pool and digest of each quarantined object that the project holds."""
    # A subquery and not a join, so that the database starts from the few quarantined objects.
    is_held = Exists(Holding.objects.filter(object=OuterRef("pk"), project=project))
    return set(Object.objects.filter(is_held, state=Object.State.QUARANTINED).values_list("pool", "digest"))


def require(project: Project, refs: Sequence[Ref]) -> dict[Ref, int]:
    """As `held`, but refuses unless the project holds all of `refs`."""
    found = held(project, refs)
    for ref in refs:
        if ref not in found:
            raise _absent(project, ref.digest)
    return found


def missing(project: Project, refs: Sequence[Ref]) -> list[Ref]:
    """Those of `refs` that must be sent. The rest get a fresh lease, since the caller is about to cite them."""
    found = held(project, refs)
    until = int(time.time()) + LEASE_SECONDS
    # Only leases that are half over, or that a deletion may have ended, are renewed.
    due = max(until - LEASE_SECONDS // 2, _time_of_last_deletion() + LEASE_SECONDS)
    # Skipping locked rows avoids deadlock, and loses nothing: they are being renewed or collected already.
    # SQL, because the ORM refuses to lock rows outside a transaction, even within one statement.
    to_renew = "SELECT id FROM cas_holding WHERE leased_until <= %s AND id IN ({})"
    if connection.features.has_select_for_update:
        to_renew += " FOR UPDATE SKIP LOCKED"
    renew = f"UPDATE cas_holding SET leased_until = %s WHERE id IN ({to_renew})"
    sql.query_in(renew, list(found.values()), until, due)
    return [ref for ref in refs if ref not in found]


def logged_deletions() -> QuerySet[OperatorLogEntry]:
    return OperatorLogEntry.objects.filter(action__startswith="delete ")


def _time_of_last_deletion() -> int:
    """In any project, so that the search through the log ends soon."""
    moment = logged_deletions().values_list("created_at", flat=True).last()
    return int(moment.timestamp()) if moment else 0


def admit(project: Project, blobs: Sequence[Blob]) -> dict[Ref, int]:
    """Give the project a leased holding of each blob. Dependencies must be held, or come earlier in `blobs`.

    Returns the holding ids of the blobs and of their direct dependencies.
    """
    earlier: set[Ref] = set()
    needed: dict[Ref, None] = {}  # A set that keeps its order.
    for blob in blobs:
        for dependency in blob.dependencies:
            if dependency not in earlier:
                needed[dependency] = None
        earlier.add(blob.ref)
    found = held(project, needed)
    if len(found) < len(needed):
        raise missing_dependencies([ref for ref in needed if ref not in found], project)

    # In address order, so that two projects which add the same objects cannot deadlock.
    addresses = sorted({(blob.ref.digest, blob.ref.pool, blob.ref.size, "stored") for blob in blobs})
    object_ids = {(digest, pool): pk for digest, pool, pk in sql.insert_rows(_ADD_OBJECTS, addresses)}
    # A project has one holding of an object as a record, and another as plain bytes.
    keys = {blob.ref: (object_ids[blob.ref.digest, blob.ref.pool], blob.ref.is_record) for blob in blobs}
    until = int(time.time()) + LEASE_SECONDS
    # In the order of `blobs`, so that a dependency gets a lower id than the records that need it.
    rows = [(project.pk, object_id, is_record, until) for object_id, is_record in dict.fromkeys(keys.values())]
    holding_ids = {(object_id, is_record): pk for object_id, is_record, pk in sql.insert_rows(_ADD_HOLDINGS, rows)}
    return found | {ref: holding_ids[key] for ref, key in keys.items()}


def ref_of(holding: Holding) -> Ref:
    stored = holding.object
    return make_ref(stored.pool, stored.digest, stored.size, RECORD if holding.is_record else BYTES)


def find(project: Project, prefix: str, pool: str | None = None) -> Ref:
    """The object whose digest starts with `prefix`. If it is held both as a record and as bytes, the record."""
    prefix = "sha256:" + prefix.lower().removeprefix("sha256:")
    # A range can use the index, where LIKE cannot. "g" sorts after every hexadecimal digit.
    candidates = Object.objects.filter(digest__gte=prefix, digest__lt=prefix + "g", state=Object.State.STORED)
    if pool:
        candidates = candidates.filter(pool=pool)
    holdings = Holding.objects.filter(object__in=candidates, project=project).select_related("object")
    found = list(holdings.order_by("object__digest", "-is_record", "object__pool")[:5])
    if not found:
        raise _absent(project, prefix)
    digests = sorted({holding.object.digest for holding in found})
    if len(digests) > 1:
        raise Invalid("AMBIGUOUS_TARGET", f"{prefix} could be {' or '.join(digests[:2])}. Give more digits.")
    return ref_of(found[0])


def at_address(project: Project, pool: str, digest: str) -> Ref:
    """The object with this whole digest in this pool."""
    return find(project, check_digest(digest), check_pool(pool))


def pin(holding_ids: Iterable[int]) -> None:
    # SQL, because with `bulk_create` a `put` of a small object took about 8% longer.
    sql.insert_rows("INSERT INTO cas_pin (holding_id) VALUES {} ON CONFLICT DO NOTHING", [(pk,) for pk in holding_ids])


def unpin(project: Project, digest: str) -> None:
    Pin.objects.filter(holding__project=project, holding__object__digest=digest).delete()


def delete_roots(roots: QuerySet[Any]) -> int:
    """Delete rows that have a `holding`, so that the next collection frees what only they kept. Returns their number.

    Their closures may still be leased from when they were sent. Walking those here would hold up writers, so we only
    note the time in each root's own holding, as a negative lease. Collection ends the leases below it.
    """
    Holding.objects.filter(pk__in=roots.values("holding")).update(leased_until=-int(time.time()))
    _total, by_model = roots.delete()
    return by_model.get(roots.model._meta.label, 0)


def not_found(digest: str) -> NotFound:
    return NotFound("OBJECT_NOT_FOUND", f"This project holds no object {digest}.", digest=digest)


def _absent(project: Project, prefix: str) -> NotFound:
    for _pool, digest in quarantined(project):
        if digest.startswith(prefix):
            return NotFound("OBJECT_NOT_FOUND", f"{digest} {_WAS_QUARANTINED}", digest=digest, quarantined=True)
    return not_found(prefix)


def missing_dependencies(refs: Sequence[Ref], project: Project | None = None) -> Conflict:
    """The refusal of a write that needs `refs`. Given the project, it says so if one of them is quarantined."""
    listed = [ref.to_json() for ref in refs]
    addresses = quarantined(project) if project else set()
    if damaged := [ref.digest for ref in refs if (ref.pool, ref.digest) in addresses]:
        message = f"This commit needs {damaged[0]}, which {_WAS_QUARANTINED}"
        return Conflict("MISSING_DEPENDENCY", message, missing=listed, quarantined=True)
    others = f" and {len(refs) - 1:,} more" if len(refs) > 1 else ""
    return Conflict(
        "MISSING_DEPENDENCY",
        f"This project does not hold {refs[0].digest} ({refs[0].size:,} bytes){others}. Send dependencies first.",
        missing=listed,
    )
