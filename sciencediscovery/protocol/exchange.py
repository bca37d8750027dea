"""The two ends of moving runs between stores. The objects in between travel in batches, or as an OCI layout."""

from collections.abc import Iterator
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Annotated, Literal

import msgspec

from cas.references import StateRef
from sciencediscovery.protocol import Name, Operation, Role, Text
from sciencediscovery.protocol.runs import Status

_Tokens = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Moment = Annotated[datetime, msgspec.Meta(tz=True)]


class RunContents(msgspec.Struct):
    """The roots of a run, each list oldest first, and what only its row knows."""

    id: Name
    start: StateRef
    steps: list[StateRef]
    attempts: list[StateRef]
    failures: list[StateRef]
    evaluations: list[StateRef]
    catalog: Annotated[list[StateRef], msgspec.Meta(description="Artifact versions and audit records.")]
    status: Status
    error: Text
    session: Name | None
    parent: Name | None
    forked_from: Name | None
    input_tokens: _Tokens
    output_tokens: _Tokens
    started_at: _Moment
    updated_at: _Moment

    def __post_init__(self) -> None:
        # At the ends of the calendar, a time may not exist in UTC.
        if not all(MINYEAR < moment.year < MAXYEAR for moment in (self.started_at, self.updated_at)):
            raise ValueError("A time is out of range")

    def roots(self) -> Iterator[StateRef]:
        yield self.start
        for refs in (self.steps, self.attempts, self.failures, self.evaluations, self.catalog):
            yield from refs


class Contents(msgspec.Struct):
    """A run, and then its subagents' runs, each after its parent."""

    runs: Annotated[list[RunContents], msgspec.Meta(min_length=1)]


class GetContents(Operation[Contents]):
    """List the roots of a run and its subagents. Their closures are all that another store needs."""

    route = "GET runs/{run}/contents"
    run: Name


class Exported(msgspec.Struct):
    runs: list[str]
    digest: str | None = None  # Of the OCI manifest.
    objects: int = 0
    bytes: int = 0  # Before compression.
    notes: list[str] = []


Outcome = Literal["created", "fast-forwarded", "unchanged"]


class ImportedRuns(msgspec.Struct):
    runs: list[str]
    subagents: list[str] = []
    outcomes: dict[str, Outcome] = {}
    notes: list[str] = []


class CommitImport(Operation[ImportedRuns]):
    """Create or fast-forward runs whose objects the project holds: all of them, or none."""

    route = "POST imports/commit"
    role = Role.WRITER
    contents: Contents
    dry_run: Annotated[bool, msgspec.Meta(description="Only compare with the runs here. Needs no objects.")] = False
