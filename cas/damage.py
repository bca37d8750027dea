"""Corruption reports: filing, quarantine and closing. Damaged bytes are moved aside, and never overwritten."""

import logging
from collections.abc import Iterable, Iterator

from django.db import DatabaseError, connection, transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from cas.blobs import Blob
from cas.db.connections import DatabaseThreads, current_store
from cas.errors import Conflict, Damaged, Error, Invalid, NotFound, Unavailable
from cas.models import CorruptionReport, Holding, Object, OperatorLogEntry, Project
from cas.references import as_ref
from cas.stores import Stored

logger = logging.getLogger("sciencediscovery")

Status = CorruptionReport.Status

# The faults that a good copy mends. With any other, the bytes are intact.
FAULTS_OF_BYTES = ("wrong-hash", "wrong-size", "missing", "unreadable")


def reports(projects: QuerySet[Project] | None = None) -> QuerySet[CorruptionReport]:
    """All reports, or those on objects that one of `projects` holds."""
    if projects is None:
        return CorruptionReport.objects.all()
    address = {"object__digest": OuterRef("digest"), "object__pool": OuterRef("pool")}
    return CorruptionReport.objects.filter(Exists(Holding.objects.filter(project__in=projects, **address)))


def unresolved(projects: QuerySet[Project] | None = None) -> QuerySet[CorruptionReport]:
    return reports(projects).exclude(status=Status.CLOSED)


def examine(pool: str, digest: str, size: int) -> Error | None:
    """Re-hash the bytes at an address, and return their fault if any. An object that was collected has no fault."""
    rows = Object.objects.filter(pool=pool, digest=digest)
    before = rows.first()
    if before and before.state == Object.State.QUARANTINED:
        return Damaged("OBJECT_MISSING", f"The bytes of {digest} are quarantined.", fault="missing")
    for _position, error in current_store().inspect([_stored(before, pool, digest, size)], quick=False):
        if error.facts["fault"] != "missing":
            return error
        # Missing bytes are damage only if the object was not collected meanwhile. Ids are never reused, so a row
        # that is there before and after the read was there all along.
        if before and rows.filter(pk=before.pk).exists():
            return error
    return None


def file(pool: str, digest: str, size: int, error: Error, found_by: str) -> CorruptionReport:
    """File a report, unless the address has an unresolved one already. Returns the report either way."""
    facts = {"size": size, "fault": error.facts["fault"], "detail": error.message, "found_by": found_by}
    report, is_new = unresolved().get_or_create(pool=pool, digest=digest, defaults=facts)
    if is_new:
        logger.error("Corruption report %s: %s", report.pk, error.message)
    return report


def close(report: CorruptionReport) -> bool:
    """Returns false if it was closed already."""
    return bool(unresolved().filter(pk=report.pk).update(status=Status.CLOSED, closed_at=timezone.now()))


def close_restored() -> None:
    """Close the reports of quarantined objects that were sent again or collected. Reopen any that is damaged again."""
    same_address = Object.objects.filter(pool=OuterRef("pool"), digest=OuterRef("digest"))
    still_quarantined = Exists(same_address.filter(state=Object.State.QUARANTINED))
    for report in unresolved().filter(~still_quarantined, status=Status.QUARANTINED):
        if examine(report.pool, report.digest, report.size):
            unresolved().filter(~still_quarantined, pk=report.pk).update(status=Status.OPEN)
        else:
            close(report)


def close_collected() -> None:
    """Close the reports of objects that have no row any more, unless a damaged file is still there."""
    has_row = Exists(Object.objects.filter(pool=OuterRef("pool"), digest=OuterRef("digest")))
    for report in unresolved().filter(~has_row):
        if not examine(report.pool, report.digest, report.size):
            close(report)


def quarantine(prefix: str, actor: str) -> list[CorruptionReport]:
    """Move aside the damaged copies of the object whose digest starts with `prefix`. Safe to repeat."""
    found = []
    for pool, digest, size in _addresses(prefix):
        error = examine(pool, digest, size)
        if not error:
            continue
        report = file(pool, digest, size, error, actor)
        with current_store().sweeping(), transaction.atomic():
            row = _rows(report).select_for_update().first()
            was_quarantined = row and row.state == Object.State.QUARANTINED
            moved_to = move_aside(report, error)
            if moved_to is None:
                continue
            if moved_to or not was_quarantined:
                log("quarantine", report, actor, moved_to=moved_to)
        found.append(report)
    if not found:
        raise Conflict("OBJECT_INTACT", f"The bytes of {prefix} match their address. Only damage is quarantined.")
    return found


def move_aside(report: CorruptionReport, error: Error) -> str | None:
    """Quarantine a report's object, in a transaction and while `sweeping`. `error` is what `examine` returned.

    Returns the new place of its bytes, "" if there are none, or None if it has been restored since it was examined.
    """
    row = _rows(report).select_for_update().first()
    stored = _stored(row, report.pool, report.digest, report.size)
    if not unresolved().filter(pk=report.pk).exists():  # A repair has closed it.
        return None
    # A writer may have replaced a missing file, but never overwrites a damaged one. So we need not hash that again.
    if error.facts["fault"] == "missing" and not examine(*stored[:3]):
        return None
    moved_to = current_store().set_aside(stored)
    _rows(report).update(state=Object.State.QUARANTINED)
    report.status = Status.QUARANTINED
    report.save(update_fields=["status"])
    return moved_to


def log(action: str, report: CorruptionReport, actor: str, **details: str) -> None:
    """Add an entry to the log of each project that holds the object. If none does, only operators see the entry."""
    holders = Project.objects.filter(holding__object__in=_rows(report)).distinct().order_by("name")
    facts = {"pool": report.pool, "fault": report.fault, "report": report.pk, **details}
    OperatorLogEntry.objects.bulk_create(
        OperatorLogEntry(action=action, actor=actor, project_name=name, subject=report.digest, details=facts)
        for name in holders.values_list("name", flat=True) or [""]
    )


def _rows(report: CorruptionReport) -> QuerySet[Object]:
    return Object.objects.filter(pool=report.pool, digest=report.digest)


def _addresses(prefix: str) -> list[tuple[str, str, int]]:
    """The pool, digest and size of each copy of the object whose digest starts with `prefix`.

    Reports are searched too: a damaged file may have no row, and still block an upload to its address.
    """
    prefix = "sha256:" + prefix.lower().removeprefix("sha256:")
    found = {}
    for rows in (unresolved(), Object.objects.all()):
        matching = rows.filter(digest__gte=prefix, digest__lt=prefix + "g")  # "g" sorts after every hexadecimal digit.
        for pool, digest, size in matching.values_list("pool", "digest", "size")[:3]:
            found[pool, digest] = size
    if not found:
        raise NotFound("OBJECT_NOT_FOUND", f"The store has no object {prefix}.", digest=prefix)
    digests = sorted({digest for _pool, digest in found})
    if len(digests) > 1:
        raise Invalid("AMBIGUOUS_TARGET", f"{prefix} could be {' or '.join(digests[:2])}. Give more digits.")
    return [(*address, size) for address, size in sorted(found.items())]


def _stored(row: Object | None, pool: str, digest: str, size: int) -> Stored:
    return (pool, digest, row.size, row.key) if row else (pool, digest, size, "")


class DamageReporter:
    """Files a report when a read finds damage, however late and in whichever thread the bytes are read."""

    def __init__(self) -> None:
        self._threads = DatabaseThreads()

    def watch(self, blobs: Iterable[Blob]) -> Iterator[Blob]:
        try:
            for blob in blobs:
                yield blob if isinstance(blob.content, bytes) else Blob(blob.ref, self.watch_stream(blob.content))
        except Damaged as error:
            self.report(error)
            raise

    def watch_stream(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            yield from chunks
        except Damaged as error:
            self.report(error)
            raise

    def report(self, error: Error) -> None:
        """File the report on another connection, so that it stays if the caller's transaction rolls back."""
        if "ref" in error.facts:
            ref = as_ref(error.facts["ref"])
            filing = self._threads.start(lambda: _file_if_confirmed(ref.pool, ref.digest, ref.size))
            # Inside a transaction, waiting would deadlock: the thread needs the write lock that we hold.
            if not connection.in_atomic_block:
                filing.join()


def _file_if_confirmed(pool: str, digest: str, size: int) -> None:
    try:
        if unresolved().filter(pool=pool, digest=digest).exists():
            return
        if error := examine(pool, digest, size):
            file(pool, digest, size, error, "a read")
    except (DatabaseError, Unavailable):  # The reader is told of the damage all the same.
        logger.exception("No report could be filed on %s.", digest)
