"""Storing things outside a run. Whatever a user stores is rooted, by a pin or by a ref."""

from collections.abc import Iterable

from cas import holdings
from cas.blobs import Blob
from cas.models import Project
from cas.objects import project_lock
from cas.references import Ref, StateRef
from versioning import records, refnames, refs
from versioning.admission import staging, writing
from versioning.records import kinds
from versioning.trees.nodes import entries_of


def store(project: Project, blobs: Iterable[Blob], *, pin: bool) -> int:
    """Returns how many objects were sent. Without `pin`, only their lease keeps them until a commit cites them."""
    with writing(project, blobs) as write:
        if pin:
            holdings.pin(map(write.holding_id, write.refs))
        return len(write.refs)


def pin(project: Project, digest: str) -> Ref:
    with writing(project) as write:
        ref = holdings.find(project, digest)
        holdings.pin([write.holding_id(ref)])
        return ref


def unpin(project: Project, digest: str) -> Ref:
    with project_lock(project):
        ref = holdings.find(project, digest)
        holdings.unpin(project, ref.digest)
        return ref


def commit_snapshot(project: Project, blobs: Iterable[Blob], *, workspace: str, mutation: StateRef) -> str:
    """Returns the name of the workspace's ref."""
    with staging(project, blobs) as staged:
        tree = records.read_kind(staged, mutation, kinds.WorkspaceMutation).workspace
        entries_of(next(staged.fetch([tree])))  # Refuses anything but a valid tree.
        name = refnames.workspace_head(workspace)
        with staged.transaction() as write:
            refs.move(write, name, mutation)
        return name
