"""Which objects a project holds. An object of another project is exactly as absent as one that does not exist."""

import time
from collections.abc import Iterable, Sequence

from cas.blobs import Blob
from cas.db import sql
from cas.db.connections import unlocked
from cas.errors import Conflict, Invalid, NotFound
from cas.models import Holding, Object, Pin, Project
from cas.references import BYTES, RECORD, Ref, check_digest, check_pool, make_ref

LEASE_SECONDS = 24 * 3600
_WAS_QUARANTINED = "was damaged and is quarantined. Upload or snapshot the right bytes to restore it."

# CROSS JOIN makes SQLite start from the digests. Left to choose, it may scan the project's holdings.
# So would PostgreSQL, for a project that its statistics take to be empty. The subquery hides which project it is.
_HELD = """\
SELECT o.pool, o.digest, o.size, h.is_record, h.id FROM cas_object o CROSS JOIN cas_holding h
WHERE h.object_id = o.id AND h.project_id = (SELECT %s) AND o.state = 'stored' AND o.digest IN ({})
"""
_LOST = """\
SELECT o.pool, o.digest FROM cas_object o CROSS JOIN cas_holding h
WHERE o.state = 'quarantined' AND h.object_id = o.id AND h.project_id = %s
"""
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
    ids = {row[:4]: row[4] for row in rows}
    return {ref: found for ref in refs if (found := ids.get((ref.pool, ref.digest, ref.size, ref.is_record)))}


def lost(project: Project) -> set[tuple[str, str]]:
    """The pool and digest of each quarantined object that the project holds."""
    return set(sql.query(_LOST, project.pk))


def require(project: Project, refs: Sequence[Ref]) -> dict[Ref, int]:
    found = held(project, refs)
    for ref in refs:
        if ref not in found:
            raise _absent(project, ref.digest)
    return found


def missing(project: Project, refs: Sequence[Ref]) -> list[Ref]:
    """Those of `refs` that must be sent. The rest get a fresh lease, since the caller is about to cite them."""
    found = held(project, refs)
    until = int(time.time()) + LEASE_SECONDS
    # A row that is locked is being renewed or collected already.
    aging = unlocked("SELECT id FROM cas_holding WHERE leased_until < %s AND id IN ({})")
    renew = f"UPDATE cas_holding SET leased_until = %s WHERE id IN ({aging})"
    sql.query_in(renew, list(found.values()), until, until - LEASE_SECONDS // 2)
    return [ref for ref in refs if ref not in found]


def admit(project: Project, blobs: Sequence[Blob]) -> dict[Ref, int]:
    """Give the project a leased holding of each blob. Dependencies must be held, or come earlier in `blobs`."""
    earlier: set[Ref] = set()
    needed: dict[Ref, None] = {}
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
    keys = {blob.ref: (object_ids[blob.ref.digest, blob.ref.pool], blob.ref.is_record) for blob in blobs}
    until = int(time.time()) + LEASE_SECONDS
    rows = [(project.pk, *key, until) for key in dict.fromkeys(keys.values())]
    ids = {row[:2]: row[2] for row in sql.insert_rows(_ADD_HOLDINGS, rows)}
    return found | {ref: ids[key] for ref, key in keys.items()}


def ref_of(holding: Holding) -> Ref:
    stored = holding.object
    return make_ref(stored.pool, stored.digest, stored.size, RECORD if holding.is_record else BYTES)


def find(project: Project, prefix: str, pool: str | None = None) -> Ref:
    """The object whose digest starts with `prefix`. Where it is held both ways, the record."""
    prefix = "sha256:" + prefix.lower().removeprefix("sha256:")
    candidates = Object.objects.filter(digest__gte=prefix, digest__lt=prefix + "g", state=Object.State.STORED)
    if pool:
        candidates = candidates.filter(pool=pool)
    holdings = Holding.objects.filter(object__in=candidates, project=project).select_related("object")
    found = list(holdings.order_by("object__digest", "-is_record", "object__pool")[:5])
    if not found:
        raise _absent(project, prefix)
    if len(digests := sorted({holding.object.digest for holding in found})) > 1:
        raise Invalid("AMBIGUOUS_TARGET", f"{prefix} could be {' or '.join(digests[:2])}. Give more digits.")
    return ref_of(found[0])


def at_address(project: Project, pool: str, digest: str) -> Ref:
    """The object with this whole digest in this pool."""
    return find(project, check_digest(digest), check_pool(pool))


def pin(holding_ids: Iterable[int]) -> None:
    sql.insert_rows("INSERT INTO cas_pin (holding_id) VALUES {} ON CONFLICT DO NOTHING", [(pk,) for pk in holding_ids])


def unpin(project: Project, digest: str) -> None:
    Pin.objects.filter(holding__project=project, holding__object__digest=digest).delete()


def not_found(digest: str) -> NotFound:
    return NotFound("OBJECT_NOT_FOUND", f"This project holds no object {digest}.", digest=digest)


def _absent(project: Project, prefix: str) -> NotFound:
    for _pool, digest in lost(project):
        if digest.startswith(prefix):
            return NotFound("OBJECT_NOT_FOUND", f"{digest} {_WAS_QUARANTINED}", digest=digest, quarantined=True)
    return not_found(prefix)


def missing_dependencies(refs: Sequence[Ref], project: Project | None = None) -> Conflict:
    """Given the project, it tells an object that was lost from one that was never sent."""
    listed, addresses = [ref.to_json() for ref in refs], lost(project) if project else set()
    if gone := [ref.digest for ref in refs if (ref.pool, ref.digest) in addresses]:
        message = f"This commit needs {gone[0]}, which {_WAS_QUARANTINED}"
        return Conflict("MISSING_DEPENDENCY", message, missing=listed, quarantined=True)
    others = f" and {len(refs) - 1:,} more" if len(refs) > 1 else ""
    return Conflict(
        "MISSING_DEPENDENCY",
        f"This project does not hold {refs[0].digest} ({refs[0].size:,} bytes){others}. Send dependencies first.",
        missing=listed,
    )
