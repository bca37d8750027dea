"""What damaged objects affect: runs, turns, file paths, artifact versions and other roots.

No table says which records depend on an object. So we read a project's records once, dependencies first, starting at
the oldest damaged object. A record is affected by all the damage that affects its dependencies. The roots whose records
are affected then tell us what to name. A record that cannot be read breaks this chain. It may depend on any older
object, so it is named in the impact of each of them, as damage that may hide more.

Every later record of a long run may be affected by each of thousands of damaged objects. To keep that small and quick,
a set of damaged objects is an integer, a `Mask`, whose bit N stands for the Nth of them. `a | b` is the union of two.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
from django.db.models import QuerySet

from artifacts.models import Version
from cas import damage, record_headers
from cas.batching import batches
from cas.blobs import Blob, shown
from cas.errors import Damaged, Error
from cas.models import CorruptionReport, Holding, Object, Project
from cas.objects import current_store
from cas.references import RECORD, Ref, make_ref
from sciencediscovery.maintenance import collection
from sciencediscovery.maintenance import scope as scopes
from sciencediscovery.maintenance.collection import HeldObject
from sciencediscovery.protocol import from_row
from sciencediscovery.protocol.maintenance import AffectedVersion, Damage, Impact
from versioning import records
from versioning.models import LiveRef, RefEntry, Run
from versioning.runs import queries
from versioning.trees.nodes import Directory, File, entries_of

MOST_PATHS = 100  # For each damaged object. A few trees that share subtrees can hold a vast number of paths.
_MOST_HIDING = 10

Address = tuple[str, str]  # An object's pool and digest.
Mask = int

_REPAIR = (
    "Have an operator run `sciencediscovery repair FILE_OR_FOLDER` on a backup, a workspace, an export or any good "
    "copy, or upload the copy on this report's page. If there is none, delete what it affects and run `gc`."
)
_STRAY_FILE = (
    "No project holds this file. To let uploads past it, have an operator run `sciencediscovery quarantine {}`."
)
_HIDDEN = " Other damage may hide some of what it affects, so repair that too before you delete anything."
_NEXT_STEPS = {
    "unreadable": "Check the file's permissions and the disk, then verify. If it stays so, it needs repair. " + _REPAIR,
    "unknown-schema": "Upgrade ScienceDiscovery: a later release wrote this record. Its bytes are intact.",
    "invalid-record": "Its bytes are intact, so no copy will help. Delete what it affects and run `gc`.",
    "missing-dependency": "Upload the object that it names, or restore the database from a backup. Then verify.",
}


def describe(reports: Sequence[CorruptionReport], scope: scopes.Scope) -> list[Damage]:
    """Each report with what it affects now, in the projects of `scope`."""
    impacts = defaultdict[Address, list[Impact]](list)
    addresses = [(report.pool, report.digest) for report in reports if not report.closed_at]
    with_rows: set[Address] = set()
    for batch in batches(addresses):
        digests = [digest for _pool, digest in batch]
        with_rows.update(Object.objects.filter(digest__in=digests).values_list("pool", "digest"))
        holdings = Holding.objects.filter(object__digest__in=digests)
        for project in scopes.projects(scope).filter(pk__in=holdings.values("project")):
            for address, impact in _ImpactFinder(project, batch, holdings).impacts():
                impacts[address].append(impact)
    described = []
    for report in reports:
        address = report.pool, report.digest
        described.append(_damage(report, [] if report.closed_at else impacts[address], has_row=address in with_rows))
    return described


def run_of_ref(name: str) -> str | None:
    """The run that a ref belongs to, if any."""
    match name.split("/"):
        case ["trajectories" | "attempts" | "failures", run, _]:
            return unquote(run)
    return None


def _next_step(report: CorruptionReport, impacts: list[Impact], *, has_row: bool) -> str:
    if report.closed_at:
        return "Nothing: it has been restored or collected."
    if not has_row:
        return _STRAY_FILE.format(report.digest)
    advice = _REPAIR if report.status == CorruptionReport.Status.QUARANTINED else _NEXT_STEPS.get(report.fault, _REPAIR)
    return advice + _HIDDEN if any(impact.hidden_by for impact in impacts) else advice


def _damage(report: CorruptionReport, impacts: list[Impact], *, has_row: bool) -> Damage:
    return from_row(
        report,
        Damage,
        next_step=_next_step(report, impacts, has_row=has_row),
        impact_hidden=any(impact.hidden_by for impact in impacts),
        runs=[run for impact in impacts for run in impact.runs],
        turns={run: turns for impact in impacts for run, turns in impact.turns.items()},
        paths=sorted({path for impact in impacts for path in impact.paths}),
        artifacts=sorted({version.artifact for impact in impacts for version in impact.versions}),
        projects=impacts,
    )


class _ImpactFinder:
    """Finds what the `damaged` objects affect in one project. `holdings` includes the project's holdings of them."""

    def __init__(self, project: Project, damaged: list[Address], holdings: QuerySet[Holding]) -> None:
        self._project = project
        self._store = current_store()
        self._damaged = damaged
        self._bit_of: dict[Address, Mask] = {address: 1 << index for index, address in enumerate(damaged)}
        self._impacts = {address: Impact(project.name) for address in damaged}

        # For each affected object, the damage anywhere in its closure.
        self._in_closure = dict(self._bit_of)
        # For each affected object, the damage that it reaches without passing through a step. For a step, this is the
        # damage in its own turn, and not that in earlier turns or in subagents.
        self._in_own_turn = dict(self._bit_of)
        self._by_holding_id: dict[int, Mask] = {}  # As `_in_closure`, for looking up roots.

        # These three hold only affected records. A workspace is a tree that something other than a tree depends on.
        self._steps: set[Address] = set()
        self._trees: dict[Address, HeldObject] = {}
        self._workspaces: set[Address] = set()

        self._unreadable: list[HeldObject] = []  # Records whose dependencies we cannot follow, oldest first.
        # Records that we can read, but which have lost a dependency's row or cannot be decoded as a whole.
        unsound = damage.unresolved().filter(fault__in=("missing-dependency", "invalid-record"))
        self._unsound: set[Address] = set(unsound.values_list("pool", "digest"))

        self._damaged_here: dict[Address, int] = {}  # The project's oldest holding of each.
        own = holdings.filter(project=project).order_by("pk")
        for pk, pool, digest in own.values_list("pk", "object__pool", "object__digest"):
            if bit := self._bit_of.get((pool, digest)):
                self._by_holding_id[pk] = bit
                self._damaged_here.setdefault((pool, digest), pk)

    def impacts(self) -> list[tuple[Address, Impact]]:
        """The impact of each damaged object that the project holds."""
        if not self._damaged_here:
            return []
        oldest_damaged = min(self._by_holding_id)
        for batch in collection.records_after(self._project, oldest_damaged - 1):
            for held, content in zip(batch, self._store.read_ahead([held.stored for held in batch]), strict=True):
                self._inherit_damage(held, content)
        self._name_runs_and_refs()
        self._name_paths()
        self._name_versions()
        self._count_other_roots()
        self._name_hiding_damage()
        return [(address, self._impacts[address]) for address in self._damaged_here]

    def _inherit_damage(self, held: HeldObject, content: bytes | None) -> None:
        """Work out a record's masks from those of its dependencies."""
        try:
            record = record_headers.parse(content or self._store.read(held.stored))
        except (Damaged, msgspec.DecodeError):
            self._unreadable.append(held)
            return
        address = held.pool, held.digest
        if address in self._unsound:
            self._unreadable.append(held)
        in_closure = in_own_turn = self._bit_of.get(address, 0)
        for ref in record.dependencies:
            dependency = ref.pool, ref.digest
            if dependency not in self._in_closure:
                continue
            in_closure |= self._in_closure[dependency]
            if dependency not in self._steps:
                in_own_turn |= self._in_own_turn[dependency]
            if dependency in self._trees and not record.is_tree:
                self._workspaces.add(dependency)
        if not in_closure:
            return
        self._in_closure[address] = self._by_holding_id[held.id] = in_closure
        self._in_own_turn[address] = in_own_turn
        if record.is_tree:
            self._trees[address] = held
        elif record.kind == "TrajectoryStep":
            self._steps.add(address)

    def _name_runs_and_refs(self) -> None:
        by_run, by_ref = defaultdict[str, Mask](int), defaultdict[str, Mask](int)
        for mask, name in self._affected_rows(RefEntry.objects.all(), "holding", "name"):
            if owner := run_of_ref(name):
                by_run[owner] |= mask
            else:
                by_ref[name] |= mask
        for name, mask in sorted(by_ref.items()):
            for address in self._addresses_in(mask):
                self._impacts[address].refs.append(name)
        for run in queries.runs_of(self._project).order_by("pk").iterator():
            # An adopted run has no head ref of its own, so look at its row as well as its refs.
            if mask := by_run[run.name] | self._damage_under(run.start) | self._damage_under(run.head):
                self._name_run(run, mask)

    def _name_run(self, run: Run, in_run: Mask) -> None:
        for turn, step in queries.turns_of(run).values_list("turn", "step"):
            in_turn = self._in_own_turn.get((step.pool, step.digest), 0)
            in_run |= in_turn  # If a later step is unreadable, the head has not inherited this turn's damage.
            for address in self._addresses_in(in_turn):
                self._impacts[address].turns.setdefault(run.name, []).append(turn)
        for address in self._addresses_in(in_run):
            self._impacts[address].runs.append(run.name)

    def _name_paths(self) -> None:
        """Walk down from each affected workspace, through affected trees only."""
        pending = [(b"", tree) for tree in self._workspaces]
        seen = set(pending)
        wanted: Mask = (1 << len(self._damaged)) - 1  # The damaged objects that have fewer than MOST_PATHS paths.
        while pending:
            prefix, tree = pending.pop()
            if not self._in_closure[tree] & wanted:
                continue
            for name, address in self._children(self._trees[tree]):
                bit = self._bit_of.get(address, 0)
                if bit & wanted:
                    path, paths = shown(prefix + name), self._impacts[address].paths
                    if path not in paths:
                        paths.append(path)
                    if len(paths) == MOST_PATHS:
                        wanted &= ~bit
                if address in self._trees:
                    subtree = prefix + name + b"/", address
                    if subtree not in seen:
                        seen.add(subtree)
                        pending.append(subtree)
        for impact in self._impacts.values():
            impact.paths.sort()

    def _children(self, tree: HeldObject) -> Iterator[tuple[bytes, Address]]:
        """The name and address of each file and folder in a tree. An unreadable tree has none."""
        with suppress(Error):
            blob = Blob(make_ref(tree.pool, tree.digest, tree.size, RECORD), self._store.read(tree.stored))
            for name, entry in entries_of(records.decode(blob)).items():
                if isinstance(entry, File | Directory):
                    ref = entry.content if isinstance(entry, File) else entry.tree
                    yield name, (ref.pool, ref.digest)

    def _name_versions(self) -> None:
        fields = "artifact__uid", "artifact__name", "number", "uid"
        for mask, *version in self._affected_rows(Version.objects.all(), "holding", *fields):
            for address in self._addresses_in(mask):
                self._impacts[address].versions.append(AffectedVersion(*version))

    def _count_other_roots(self) -> None:
        """Pins, evaluations, checkpoints and so on are only counted."""
        for root in collection.root_fields():
            if root.model in (RefEntry, LiveRef, Version):
                continue
            counts = Counter[Address]()
            for (mask,) in self._affected_rows(QuerySet(root.model), root.name):
                counts.update(self._addresses_in(mask))
            for address, count in counts.items():
                name = root.model._meta.verbose_name if count == 1 else root.model._meta.verbose_name_plural
                self._impacts[address].others.append(f"{count:,} {name}")

    def _name_hiding_damage(self) -> None:
        """A record can depend only on objects whose holdings are older than its own."""
        hiding = [held for batch in batches(self._unreadable) for held in _still_unreadable(batch)]
        for address, holding_id in self._damaged_here.items():
            first = bisect_right(hiding, holding_id, key=lambda held: held.id)
            newer = [held.digest for held in hiding[first : first + _MOST_HIDING + 1] if held.stored[:2] != address]
            self._impacts[address].hidden_by = newer[:_MOST_HIDING]

    def _affected_rows(self, roots: QuerySet[Any], holding_field: str, *fields: str) -> Iterator[tuple[Any, ...]]:
        """For each row of `roots` whose holding is affected, that holding's mask and then the row's `fields`."""
        for holding_ids in batches(self._by_holding_id):
            for pk, *values in roots.filter(**{f"{holding_field}__in": holding_ids}).values_list(
                holding_field, *fields
            ):
                yield self._by_holding_id[pk], *values

    def _damage_under(self, ref: Ref | None) -> Mask:
        return self._in_closure.get((ref.pool, ref.digest), 0) if ref else 0

    def _addresses_in(self, mask: Mask) -> Iterator[Address]:
        while mask:
            highest = mask.bit_length() - 1
            yield self._damaged[highest]
            mask -= 1 << highest


def _still_unreadable(found: list[HeldObject]) -> Iterator[HeldObject]:
    """Leave out the records that were only collected as we read. Report any damage that nobody has yet."""
    reports = damage.unresolved().filter(digest__in=[held.digest for held in found])
    reported = set(reports.values_list("pool", "digest"))
    for held in found:
        if (held.pool, held.digest) in reported:
            yield held
        elif Holding.objects.filter(pk=held.id).exists():
            if error := damage.examine(held.pool, held.digest, held.size):
                damage.file(held.pool, held.digest, held.size, error, "a read")
            yield held
