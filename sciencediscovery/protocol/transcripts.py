"""Runs in other formats."""

from datetime import datetime
from typing import Annotated, Any

import msgspec

from cas.references import Ref, StateRef
from sciencediscovery.protocol import Name, Number, Operation, Role
from sciencediscovery.protocol.runs import RunInfo

Moment = Annotated[datetime, msgspec.Meta(tz=True)]
Tokens = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class Imported(msgspec.Struct):
    """The ids of a file's runs in its order, those of their subagents, what to know of it, and its stored bytes."""

    runs: list[str]
    subagents: list[str]
    notes: list[str]
    source: Ref


class FinishImport(Operation[RunInfo]):
    """End an imported run, with its source's times. The token counts apply only if its turns have none."""

    route = "POST commits/import"
    role = Role.WRITER
    run: Name
    turns: Number
    started_at: Moment | None = None
    finished_at: Moment | None = None
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    source: Annotated[StateRef | None, msgspec.Meta(description="A file that it shares with other runs.")] = None


class ExportAtif(Operation[dict[str, Any]]):
    """Get a run as an ATIF 1.8 trajectory. Its subagents are embedded, and its images are `data:` URLs."""

    route = "GET runs/{run}/atif"
    run: Name
    allow_secrets: bool = False
    allow_findings: Annotated[str, msgspec.Meta(description="Ids of findings to allow, with commas between them.")] = ""
