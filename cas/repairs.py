"""Putting the right bytes back at the address of a damaged object. No project gains a holding, a pin or a lease.

The copies are checked and staged first, so a wrong one changes nothing. Then one transaction quarantines the damaged
objects, and a second publishes the copies and closes the reports. After a crash between the two, the objects are
quarantined, and the same repair finishes the work.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from cas import damage, limits
from cas.batching import batches
from cas.blobs import Blob
from cas.db.connections import current_store
from cas.errors import Conflict, Error, Invalid
from cas.models import CorruptionReport, Object
from cas.references import Ref


class Outcome(NamedTuple):
    repaired: list[Ref]
    not_damaged: list[Ref]  # The store has these intact, or does not have them at all.


class _Damaged(NamedTuple):
    ref: Ref
    report: CorruptionReport
    error: Error  # What is wrong now, which may be more than the report says.


def repairable() -> QuerySet[Any]:
    """The unresolved reports of objects that have a row, each with `is_record`. Other files can only be quarantined."""
    rows = Object.objects.filter(pool=OuterRef("pool"), digest=OuterRef("digest"))
    return damage.unresolved().filter(Exists(rows)).annotate(is_record=Exists(rows.filter(holding__is_record=True)))


def look_for_damage(digests: Sequence[str], actor: str) -> None:
    """Re-hash the objects with these digests, in both pools, and report the damaged ones."""
    for batch in batches(digests):
        for pool, digest, size in list(Object.objects.filter(digest__in=batch).values_list("pool", "digest", "size")):
            if error := damage.examine(pool, digest, size):
                damage.file(pool, digest, size, error, actor)


def repair(copies: Iterable[Blob], actor: str) -> Outcome:
    """Restore each damaged object among `copies`, and store none of the others. Safe to repeat."""
    store = current_store()
    found: dict[tuple[str, str], _Damaged] = {}  # By digest and pool.
    not_damaged = []
    with store.batch() as batch:
        for count, copy in enumerate(copies, 1):
            limits.check(count, limits.REPAIR_OBJECTS, "Objects in one repair request")
            address = copy.ref.digest, copy.ref.pool
            if address in found:
                continue
            if damaged := _examine(copy.ref, actor):
                batch.add_replacement(copy)
                found[address] = damaged
            else:
                not_damaged.append(copy.ref)
        if not found:
            return Outcome([], not_damaged)
        # Writers lock these rows in the same order, so we cannot deadlock with one.
        in_order = [found[address] for address in sorted(found)]
        with store.sweeping(), transaction.atomic():
            for _ref, report, error in in_order:
                if moved_to := damage.move_aside(report, error):
                    damage.log("quarantine", report, actor, moved_to=moved_to)
        with batch.sealed(), transaction.atomic():
            for damaged in in_order:
                _mark_restored(damaged.report, actor)
            batch.publish()
    return Outcome([damaged.ref for damaged in found.values()], not_damaged)


def _examine(ref: Ref, actor: str) -> _Damaged | None:
    row = Object.objects.filter(pool=ref.pool, digest=ref.digest).first()
    if not row:
        return None
    if row.size != ref.size:
        message = f"{ref.digest} has {row.size:,} bytes, and this copy has {ref.size:,}."
        raise Invalid("DIGEST_MISMATCH", message, expected=ref.digest)
    if error := damage.examine(row.pool, row.digest, row.size):
        return _Damaged(ref, damage.file(row.pool, row.digest, row.size, error, actor), error)
    # Someone has restored the bytes in another way, such as by mending a file's permissions.
    for report in damage.unresolved().filter(pool=row.pool, digest=row.digest, fault__in=damage.FAULTS_OF_BYTES):
        damage.close(report)
    return None


def _mark_restored(report: CorruptionReport, actor: str) -> None:
    if not Object.objects.filter(pool=report.pool, digest=report.digest).update(state=Object.State.STORED):
        raise Conflict("OBJECT_COLLECTED", f"{report.digest} was collected during the repair. Repair the rest again.")
    if report.fault not in damage.FAULTS_OF_BYTES:  # The right bytes do not mend an invalid record.
        damage.unresolved().filter(pk=report.pk).update(status=CorruptionReport.Status.OPEN)
    elif not damage.close(report):  # Another repair came first, and is in the log.
        return
    damage.log("repair", report, actor)
