"""What damaged objects affect: runs, turns, file paths, artifact versions and other roots.

There is no table of who depends on what. A project's records are read once, dependencies first and starting at the
oldest damaged object, and each inherits a mask with a bit for every damaged object below it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
from django.db.models import QuerySet

from artifacts.models import Version
from cas import record_headers
from cas.blobs import Blob, shown
from cas.errors import Damaged, Error
from cas.models import CorruptionReport, Holding, Project
from cas.objects import current_store
from cas.references import RECORD, Ref, make_ref
from sciencediscovery.maintenance import collection
from sciencediscovery.maintenance import scope as scopes
from sciencediscovery.maintenance.collection import Held
from sciencediscovery.protocol import from_row
from sciencediscovery.protocol.maintenance import AffectedVersion, Damage, Impact
from versioning import records
from versioning.models import LiveRef, RefEntry, Run
from versioning.runs import queries
from versioning.trees.nodes import Directory, File, entries_of

_AT_ONCE = 2_000
MOST_PATHS = 100

Address = tuple[str, str]

_RESTORE = "Then snapshot a folder that has the file, or run `sciencediscovery put FILE --pool {pool}` on a good copy."
_NEXT_STEPS = {
    "closed": "Nothing: it has been restored or collected.",
    "quarantined": (
        "Snapshot a folder that has the file, or run `sciencediscovery put FILE --pool {pool}` on a good copy, such "
        "as versioning/{pool}/blobs/sha256/{hex} in a backup. If there is none, delete what it affects and run `gc`."
    ),
    "unreadable": "Check the file's permissions and the disk, then verify. If it stays so, {quarantine}. " + _RESTORE,
    "unknown-schema": "Upgrade ScienceDiscovery: a later release wrote this record. Its bytes are intact.",
    "invalid-record": "Its bytes are intact, so no copy will help. Delete what it affects and run `gc`.",
    "missing-dependency": "Upload the object that it names, or restore the database from a backup. Then verify.",
}


def describe(reports: Sequence[CorruptionReport], scope: scopes.Scope) -> list[Damage]:
    """Each report with what it affects now, in the projects of `scope`."""
    impacts = defaultdict[Address, list[Impact]](list)
    addresses = [(report.pool, report.digest) for report in reports if not report.closed_at]
    for start in range(0, len(addresses), _AT_ONCE):
        part = addresses[start : start + _AT_ONCE]
        holdings = Holding.objects.filter(object__digest__in=[digest for _pool, digest in part])
        for project in scopes.projects(scope).filter(pk__in=holdings.values("project")):
            for address, impact in _Trace(project, part, holdings).impacts():
                impacts[address].append(impact)
    return [_damage(report, [] if report.closed_at else impacts[report.pool, report.digest]) for report in reports]


def run_of_ref(name: str) -> str | None:
    match name.split("/"):
        case ["trajectories" | "attempts" | "failures", run, _]:
            return unquote(run)
    return None


def _damage(report: CorruptionReport, impacts: list[Impact]) -> Damage:
    usual = "To move it aside, {quarantine}. " + _RESTORE
    advice = _NEXT_STEPS.get(report.status) or _NEXT_STEPS.get(report.fault, usual)
    quarantine = f"have an operator run `sciencediscovery quarantine {report.digest}`"
    return from_row(
        report,
        Damage,
        next_step=advice.format(pool=report.pool, hex=report.digest[7:], quarantine=quarantine),
        runs=[run for impact in impacts for run in impact.runs],
        turns={run: turns for impact in impacts for run, turns in impact.turns.items()},
        paths=sorted({path for impact in impacts for path in impact.paths}),
        artifacts=sorted({version.artifact for impact in impacts for version in impact.versions}),
        projects=impacts,
    )


class _Trace:
    def __init__(self, project: Project, damaged: list[Address], holdings: QuerySet[Holding]) -> None:
        self._project = project
        self._store = current_store()
        self._damaged = damaged
        self._bits = {address: 1 << index for index, address in enumerate(damaged)}
        self._found = {address: Impact(project.name) for address in damaged}
        self._below = dict(self._bits)  # The damage anywhere in a record's closure.
        self._own = dict(self._bits)  # The same, but for what lies behind another step: earlier turns, subagents.
        self._by_holding: dict[int, int] = {}
        self._steps: set[Address] = set()
        self._trees: dict[Address, Held] = {}
        self._workspaces: set[Address] = set()
        self._held: set[Address] = set()
        for pk, *address in holdings.filter(project=project).values_list("pk", "object__pool", "object__digest"):
            if bit := self._bits.get((address[0], address[1])):
                self._by_holding[pk] = bit
                self._held.add((address[0], address[1]))

    def impacts(self) -> Iterator[tuple[Address, Impact]]:
        if self._held:
            for batch in collection.records_after(self._project, min(self._by_holding) - 1):
                for held, content in zip(batch, self._store.read_ahead([held.stored for held in batch]), strict=True):
                    self._inherit(held, content)
            self._name_runs()
            self._name_paths()
            self._name_other_roots()
        return ((address, self._found[address]) for address in self._held)

    def _inherit(self, held: Held, content: bytes | None) -> None:
        try:
            record = record_headers.parse(content or self._store.read(held.stored))
        except (Damaged, msgspec.DecodeError):  # It has a report of its own.
            return
        address = held.pool, held.digest
        below = own = self._bits.get(address, 0)
        for ref in record.dependencies:
            if mask := self._below.get(dependency := (ref.pool, ref.digest)):
                below |= mask
                own |= 0 if dependency in self._steps else self._own[dependency]
                if dependency in self._trees and not record.is_tree:
                    self._workspaces.add(dependency)
        if below:
            self._below[address], self._own[address], self._by_holding[held.id] = below, own, below
            if record.is_tree:
                self._trees[address] = held
            elif record.kind == "TrajectoryStep":
                self._steps.add(address)

    def _each(self, mask: int) -> Iterator[Impact]:
        while mask:
            yield self._found[self._damaged[(lowest := mask & -mask).bit_length() - 1]]
            mask ^= lowest

    def _rows(self, rows: QuerySet[Any], holding: str, *fields: str) -> Iterator[tuple[Any, ...]]:
        """The mask and `fields` of those root rows whose holding is affected."""
        ids = list(self._by_holding)
        for start in range(0, len(ids), _AT_ONCE):
            for pk, *values in rows.filter(**{f"{holding}__in": ids[start : start + _AT_ONCE]}).values_list(
                holding, *fields
            ):
                yield self._by_holding[pk], *values

    def _name_runs(self) -> None:
        by_run, by_ref = defaultdict[str, int](int), defaultdict[str, int](int)
        for mask, name in self._rows(RefEntry.objects.all(), "holding", "name"):
            if owner := run_of_ref(name):
                by_run[owner] |= mask
            else:
                by_ref[name] |= mask
        for name, mask in sorted(by_ref.items()):
            for impact in self._each(mask):
                impact.refs.append(name)
        for run in queries.runs_of(self._project).order_by("pk").iterator():
            # An adopted run has no head ref of its own.
            if mask := by_run[run.name] | self._mask(run.start) | self._mask(run.head):
                self._name_turns(run, mask)

    def _mask(self, ref: Ref | None) -> int:
        return self._below.get((ref.pool, ref.digest), 0) if ref else 0

    def _name_turns(self, run: Run, mask: int) -> None:
        for turn, step in queries.turns_of(run).values_list("turn", "step"):
            mask |= (own := self._own.get((step.pool, step.digest), 0))  # A lost step hides those before it.
            for impact in self._each(own):
                impact.turns.setdefault(run.name, []).append(turn)
        for impact in self._each(mask):
            impact.runs.append(run.name)

    def _name_paths(self) -> None:
        pending = [(b"", tree) for tree in self._workspaces]
        seen, full = (
            set(pending),
            0,
        )  # A mask of those that have all the paths they may: trees can expand without bound.
        while pending:
            prefix, tree = pending.pop()
            for name, address in self._children(self._trees[tree]) if self._below[tree] & ~full else ():
                if (bit := self._bits.get(address, 0)) & ~full:
                    if (path := shown(prefix + name)) not in (paths := self._found[address].paths):
                        paths.append(path)
                    full |= bit if len(paths) == MOST_PATHS else 0
                if address in self._trees and (deeper := (prefix + name + b"/", address)) not in seen:
                    seen.add(deeper)
                    pending.append(deeper)
        for impact in self._found.values():
            impact.paths.sort()

    def _children(self, tree: Held) -> Iterator[tuple[bytes, Address]]:
        with suppress(Error):
            blob = Blob(make_ref(*tree.stored[:3], RECORD), self._store.read(tree.stored))
            for name, entry in entries_of(records.decode(blob)).items():
                if isinstance(entry, File | Directory):
                    ref = entry.content if isinstance(entry, File) else entry.tree
                    yield name, (ref.pool, ref.digest)

    def _name_other_roots(self) -> None:
        for mask, *version in self._rows(
            Version.objects.all(), "holding", "artifact__uid", "artifact__name", "number", "uid"
        ):
            for impact in self._each(mask):
                impact.versions.append(AffectedVersion(*version))
        for root in collection.root_fields():
            if root.model not in (RefEntry, LiveRef, Version):
                counts = defaultdict[int, int](int)
                for (mask,) in self._rows(root.model._default_manager.all(), root.name):  # noqa: SLF001
                    for impact in self._each(mask):
                        counts[id(impact)] += 1
                for impact in self._found.values():
                    if count := counts[id(impact)]:
                        name = root.model._meta.verbose_name if count == 1 else root.model._meta.verbose_name_plural
                        impact.others.append(f"{count:,} {name}")
