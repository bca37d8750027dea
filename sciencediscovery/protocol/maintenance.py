"""Jobs, damage, deletion and the size of the store."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from cas import limits
from cas.references import Ref
from sciencediscovery.protocol import Line, Listing, Name, Operation, Role
from sciencediscovery.protocol.objects import Digest

Id = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Key = Annotated[
    Annotated[str, msgspec.Meta(pattern=r"^[!-~]{1,64}$(?!\n)")] | None,
    msgspec.Meta(description="Any unique text. With it, sending the request twice is safe."),
]
Deletable = Literal["run", "session", "artifact", "project"]


class AffectedVersion(msgspec.Struct):
    artifact: str
    name: str
    version: int
    version_id: str


class Impact(msgspec.Struct):
    """What one project loses with an object. `turns` are those that cannot be read or restored, by run.

    `hidden_by` names up to ten other damaged records, through which the project may need the object too. While there
    are any, the other lists may be incomplete.
    """

    project: str
    runs: list[str] = []
    turns: dict[str, list[int]] = {}
    paths: list[str] = []
    versions: list[AffectedVersion] = []
    refs: list[str] = []
    others: list[str] = []
    hidden_by: list[str] = []


class Damage(msgspec.Struct):
    """A corruption report. `runs`, `turns`, `paths` and `artifacts` gather those of all `projects`.

    With `impact_hidden`, they may be incomplete until other damage is repaired.
    """

    id: int
    digest: str
    pool: str
    size: int
    fault: str
    detail: str
    status: str
    found_at: datetime
    closed_at: datetime | None
    next_step: str
    runs: list[str]
    turns: dict[str, list[int]]
    paths: list[str]
    artifacts: list[str]
    projects: list[Impact]
    impact_hidden: bool = False


class Verified(msgspec.Struct):
    """`damaged` lists the first 10,000 of `faults` damaged objects. The corruption reports have them all."""

    checked: int
    faults: int
    damaged: list[Damage]


class Collected(msgspec.Struct):
    """`leased` objects have no root, but are spared until `leased_until`. `kept` says what else was not freed."""

    objects: int
    bytes: int
    holdings: int
    leased: int
    temporary_files: int
    temporary_bytes: int
    dry_run: bool
    leased_until: datetime | None = None
    kept: list[str] = []
    erased: Annotated[bool, msgspec.Meta(description="Whether SQLite's files were cleared of all deleted text.")] = (
        False
    )


class JobInfo(msgspec.Struct):
    id: int
    kind: str
    project: str | None
    options: dict[str, Any]
    requested_by: str
    status: str
    attempts: int
    done: int
    total: int
    result: Any
    error_code: str
    error: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class StartVerify(Operation[JobInfo]):
    """Queue a verify. Without `project`, an operator's covers the store, and a maintainer's their own project."""

    route = "POST /jobs/verify"
    role = None
    project: Name | None = None
    run: Name | None = None
    artifact: Line | None = None
    quick: bool = False
    key: Key = None


class StartCollection(Operation[JobInfo]):
    """Queue a collection of all that no root reaches."""

    route = "POST /jobs/gc"
    role = Role.OPERATOR
    dry_run: bool = False
    ignore_leases: bool = False
    key: Key = None


class ListJobs(Listing[JobInfo]):
    """List jobs, newest first and without their results. A maintainer sees those of their own project."""

    route = "GET /jobs"
    role = None


class GetJob(Operation[JobInfo]):
    """Get a job's progress, and its result once it has one."""

    route = "GET /jobs/{job}"
    role = None
    job: Id


class CancelJob(Operation[JobInfo]):
    """Cancel a job, unless it has ended."""

    route = "POST /jobs/{job}/cancel"
    role = None
    job: Id


class ListDamage(Listing[Damage]):
    """List corruption reports, with what each affects now. A maintainer sees those of their own project."""

    route = "GET /jobs/reports"
    role = None
    closed: Annotated[bool, msgspec.Meta(description="Also list the reports that have been closed.")] = False


class Quarantine(Operation[list[Damage]]):
    """Move a damaged object's bytes aside. It then counts as missing, until it is repaired."""

    route = "POST /quarantine"
    role = Role.OPERATOR
    digest: Digest


class DamagedObjects(msgspec.Struct):
    """Without `seen_by_full_verify`, there may well be more: no verify of the store has followed the last report."""

    objects: list[Ref]
    next: Annotated[str | None, msgspec.Meta(description="The `cursor` of the next page, if there is one.")]
    seen_by_full_verify: bool


class FindDamagedObjects(Operation[DamagedObjects]):
    """List the objects to look for copies of. This is quicker than the reports, which work out what each affects."""

    route = "POST /repairs/needed"
    role = Role.OPERATOR
    examine: Annotated[
        list[Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}$(?!\n)")]],
        msgspec.Meta(max_length=limits.BATCH_OBJECTS, description="Digests of objects to re-hash first."),
    ] = []
    cursor: Line | None = None


class RepairOutcome(msgspec.Struct):
    """`not_damaged` are the objects that were ignored, because the store has them intact or not at all."""

    repaired: list[Ref]
    not_damaged: list[Ref]


class Repair(Operation[RepairOutcome]):
    """Restore damaged objects from the copies that are sent, and close their reports. No project gains an object."""

    route = "POST /repairs"
    role = Role.OPERATOR
    carries_objects = True


class RepairedObject(msgspec.Struct):
    digest: str
    pool: str
    size: int
    source: str


class SkippedPath(msgspec.Struct):
    path: str
    reason: str


class Repaired(msgspec.Struct):
    """`damaged` is the damage that is still known. `skipped` lists the first 100 paths that could not be used."""

    repaired: list[RepairedObject]
    damaged: list[Damage]
    skipped: list[SkippedPath]
    verified: bool  # Whether this repair has verified the whole store.


class Deleted(msgspec.Struct):
    """`held_by` names the forks, parent runs and refs that still hold some of the deleted turns."""

    kind: str
    id: str
    runs: list[str] = []
    versions: int = 0
    audit_records: int = 0
    held_by: list[str] = []


class Delete(Operation[Deleted]):
    """Delete a run, a session, an artifact or this project, for good. The next collection frees the space."""

    route = "POST deletions"
    role = Role.MAINTAINER
    kind: Deletable
    id: Line
    confirm: Annotated[bool, msgspec.Meta(description="Must be true.")] = False
    key: Key = None


class LogEntryInfo(msgspec.Struct):
    action: str
    actor: str
    project_name: str
    subject: str
    details: dict[str, Any]
    created_at: datetime


class ListAuditEntries(Listing[LogEntryInfo]):
    """List deletions, quarantines and changes of access, newest first. A maintainer sees their own project's."""

    route = "GET /audit-log"
    role = None


class PoolSize(msgspec.Struct):
    pool: str
    objects: int
    bytes: int


class ProjectSize(msgspec.Struct):
    project: str
    pools: list[PoolSize]
    bytes: int


class Storage(msgspec.Struct):
    """`pools` counts each object once. `shared_bytes` is what projects save by holding the same objects."""

    pools: list[PoolSize]
    projects: list[ProjectSize]
    bytes: int
    shared_bytes: int


class GetStorage(Operation[Storage]):
    """Get the size of the store by project and pool. A maintainer sees their own project."""

    route = "GET /storage"
    role = None
