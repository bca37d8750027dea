"""Recording with plain JSON. The server builds the records, with the same recorder that the SDK runs."""

from typing import Annotated, Any

import msgspec

from cas.blobs import Blob, blob_of
from cas.errors import Invalid
from cas.references import BYTES, DataRef, StateRef
from sciencediscovery.protocol import Name, Number, Operation, Role
from sciencediscovery.protocol.runs import RunInfo, ToolReturn, TurnInfo


class FileSpec(msgspec.Struct, forbid_unknown_fields=True):
    """A file's content, in exactly one of three forms. `ref` names a blob that was PUT into the data pool."""

    text: str | None = None
    base64: bytes | None = None
    ref: DataRef | None = None
    executable: bool = False


def decode_file(given: str | FileSpec, label: str) -> tuple[DataRef, list[Blob]]:
    """The reference of a file's content, and its bytes if they were sent inline. `label` names it in a refusal."""
    spec = FileSpec(text=given) if isinstance(given, str) else given
    if sum(form is not None for form in (spec.text, spec.base64, spec.ref)) != 1:
        raise Invalid("INVALID_REQUEST", f"{label} needs exactly one of `text`, `base64` and `ref`.")
    if spec.ref:
        return DataRef(spec.ref.digest, spec.ref.size, BYTES), []
    try:
        blob = blob_of(spec.base64 or (spec.text or "").encode(), "data")
    except UnicodeEncodeError:
        raise Invalid("INVALID_REQUEST", f"{label} is not valid Unicode. Send it as base64.") from None
    return DataRef(blob.ref.digest, blob.ref.size, BYTES), [blob]


Files = Annotated[
    dict[str, str | FileSpec | None],
    msgspec.Meta(description="Changes to the workspace: each path's text or content, or null to remove it."),
]
NextTurn = Annotated[
    Number | None,
    msgspec.Meta(description="The turn that this is meant to be. With it, sending the request twice is safe."),
]


class StartRun(Operation[RunInfo]):
    """Start a run."""

    route = "POST runs"
    role = Role.WRITER
    agent: Name
    id: Name | None = None
    behavior: Any = {}
    session: Name | None = None
    parent: Name | None = None
    state: dict[str, Any] = {}
    files: Files = {}


class ForkRun(Operation[RunInfo]):
    """Start a run that goes on from the end of a turn, with other behaviour if that is given."""

    route = "POST runs/{run}/turns/{turn}/fork"
    role = Role.WRITER
    run: Name
    turn: Number
    id: Name | None = None
    behavior: Any = None


class Attempted(msgspec.Struct):
    turn: int
    context: StateRef


class BeginTurn(Operation[Attempted]):
    """Make the model's input durable before calling the model. Then record the turn without `request`."""

    route = "POST runs/{run}/attempts"
    role = Role.WRITER
    run: Name
    request: Any
    files: Files = {}
    turn: NextTurn = None
    epoch: Number = 0


class FailTurn(Operation[None]):
    """Say that the latest attempt failed."""

    route = "POST runs/{run}/failures"
    role = Role.WRITER
    run: Name
    error: str
    epoch: Number = 0


class RecordTurn(Operation[TurnInfo]):
    """Commit a turn. Without `request`, it completes the latest attempt. `state` replaces the state."""

    route = "POST runs/{run}/turns"
    role = Role.WRITER
    run: Name
    reply: Any
    request: Any = None
    tool_results: list[ToolReturn] = []
    state: dict[str, Any] | None = None
    files: Files = {}
    children: Annotated[list[Name], msgspec.Meta(description="The runs of subagents that worked in this turn.")] = []
    turn: NextTurn = None
    epoch: Number = 0
