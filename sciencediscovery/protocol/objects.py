"""Objects, records, closures and refs."""

from datetime import datetime
from typing import Annotated, Any

import msgspec

from cas import limits
from cas.references import Ref, StateRef
from sciencediscovery.protocol import Line, Listing, Name, Operation, Role

Digest = Annotated[
    str, msgspec.Meta(pattern=r"^(sha256:)?[0-9a-fA-F]{4,64}$(?!\n)", description="A digest, or a unique start of one.")
]
Refs = Annotated[list[Ref], msgspec.Meta(max_length=limits.BATCH_OBJECTS)]


class Identity(msgspec.Struct):
    name: str
    project: str | None
    role: Role | None
    store_id: str


class WhoAmI(Operation[Identity]):
    """Say who the caller is."""

    route = "GET /me"
    role = None


class Missing(msgspec.Struct):
    missing: list[Ref]


class FindMissing(Operation[Missing]):
    """Say which objects must be sent. Those that are held are kept from collection for another day."""

    route = "POST missing"
    role = Role.WRITER
    refs: Refs


class Stored(msgspec.Struct):
    objects: int


class Upload(Operation[Stored]):
    """Store a batch of objects, dependencies first. Unless `pin` is false, they stay until they are unpinned."""

    route = "POST batch/upload"
    role = Role.WRITER
    carries_objects = True
    pin: bool = True


class Download(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a batch download, which answers with frames rather than JSON."""

    refs: Refs


class FindObject(Operation[Ref]):
    """Get an object's reference from its digest."""

    route = "GET objects/{digest}"
    digest: Digest


class CheckObject(Operation[Ref]):
    """Re-hash one stored object."""

    route = "POST objects/check"
    ref: Ref


class PinObject(Operation[Ref]):
    """Keep an object and its closure from collection."""

    route = "PUT pins/{digest}"
    role = Role.WRITER
    digest: Digest


class UnpinObject(Operation[Ref]):
    """Let an object be collected once nothing else needs it."""

    route = "DELETE pins/{digest}"
    role = Role.WRITER
    digest: Digest


class PutRecord(Operation[StateRef]):
    """Store and pin a record. It depends on `dependencies` and on every reference inside `value`."""

    route = "POST records"
    role = Role.WRITER
    kind: str
    value: Any
    dependencies: list[dict[str, Any]] = []


class StoredRecord(msgspec.Struct):
    ref: StateRef
    kind: str
    value: Any
    dependencies: list[Ref]


class GetRecord(Operation[StoredRecord]):
    """Read a record."""

    route = "GET records/{digest}"
    digest: Digest


class Closure(msgspec.Struct):
    root: Ref
    count: int
    size: int


class ValidateClosure(Operation[Closure]):
    """Re-hash an object and everything that it depends on."""

    route = "POST closures"
    root: Ref


class NamedRef(msgspec.Struct):
    name: str
    target: StateRef


class ListRefs(Listing[NamedRef]):
    """List live refs by name."""

    route = "GET refs"
    prefix: Line = ""


class RefMove(NamedRef):
    created_at: datetime


class RefHistory(Listing[RefMove]):
    """List every target that a ref has had, oldest first."""

    route = "GET refs/history"
    name: Line


class ListRoots(Listing[StateRef]):
    """List every distinct target that any ref has or had."""

    route = "GET refs/roots"


class MoveRef(Operation[NamedRef]):
    """Point a ref at `target` if it is at `expected`. Null expects no such ref. A run's refs are refused."""

    route = "POST refs"
    role = Role.WRITER
    carries_objects = True
    name: Line
    target: StateRef
    expected: StateRef | None = None


class CommitSnapshot(Operation[NamedRef]):
    """Root a `WorkspaceMutation` under `workspaces/{workspace}/head`."""

    route = "POST workspaces/{workspace}/snapshots"
    role = Role.WRITER
    carries_objects = True
    workspace: Name
    mutation: StateRef


class Resolved(msgspec.Struct):
    ref: Ref
    run: str | None
    turn: int | None


class ResolveTarget(Operation[Resolved]):
    """Find what a run id, `RUN@TURN`, ref name or digest stands for."""

    route = "GET targets"
    target: Line
