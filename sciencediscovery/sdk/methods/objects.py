"""A project's objects, records, refs and snapshots."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cas.blobs import Blob, blob_of, blob_of_file, read_object
from cas.errors import Damaged, Invalid, NotFound, file_errors
from cas.references import BYTES, Pool, Ref, RefLike, StateRef, as_ref, as_state_ref
from sciencediscovery.protocol import every
from sciencediscovery.protocol import objects as ops
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.recording.outbox import Outbox, explained
from sciencediscovery.recording.workspaces import Directory, PathLike
from versioning import records
from versioning.records import kinds
from versioning.runs.turn_reader import tree_of

# Names an object: a reference, its JSON form, or a string that is a run's id, `RUN@TURN`, a ref's name or a digest.
Target = RefLike | str


class Objects(ProjectConnection):
    def put(self, content: bytes | str, *, pool: Pool = "agent-state", media_type: str = BYTES) -> Ref:
        """Store bytes, or text as UTF-8, and return a reference. The object is pinned: it stays until you `unpin`."""
        data = content.encode() if isinstance(content, str) else bytes(memoryview(content))
        return self._put(blob_of(data, pool, media_type))

    def put_file(self, path: PathLike, *, pool: Pool = "agent-state", media_type: str = BYTES) -> Ref:
        """Store a file's bytes as `put` does, without reading them all into memory."""
        with file_errors():
            return self._put(blob_of_file(path, pool, media_type))

    def put_record(self, kind: str, value: Any, dependencies: Iterable[RefLike] = ()) -> StateRef:
        """Store `value` as a record of canonical JSON, pinned as by `put`.

        The record keeps alive `dependencies` and each reference inside `value`. The project must hold them all already.
        """
        return as_state_ref(self._put(records.encode(kind, value, dependencies)))

    def read(self, target: Target) -> bytes:
        """An object's bytes, checked against its digest. For a large object, use `stream`."""
        return read_object(self.backend, self.resolve(target))

    def stream(self, target: Target) -> Iterator[bytes]:
        """An object's bytes in chunks. If they do not match its digest, this raises before giving the last chunk."""
        for blob in self.backend.fetch([self.resolve(target)]):
            yield from blob.chunks()

    def read_record(self, target: Target) -> records.Record:
        """The record, with its `kind`, `value` and `dependencies`."""
        return records.read(self.backend, self.resolve(target))

    def has(self, target: Target) -> bool:
        """Whether the project holds the object, and its bytes are intact."""
        try:
            self.backend.call(ops.CheckObject(self.resolve(target)))
        except (NotFound, Damaged) as error:
            if error.code in ("STORE_NOT_FOUND", "DATABASE_DAMAGED"):  # Neither says anything of the object.
                raise
            return False
        return True

    def validate_closure(self, target: Target) -> ops.Closure:
        """Re-hash an object and all that it depends on, and raise if any is missing or damaged.

        The result has the `count` and total `size` of those objects.
        """
        return self.backend.call(ops.ValidateClosure(self.resolve(target)))

    def pin(self, target: Target) -> Ref:
        """Keep an object, and all that it depends on, from being collected until you `unpin` it."""
        return self.backend.call(ops.PinObject(self.resolve(target).digest))

    def unpin(self, target: Target) -> Ref:
        """Undo `put` or `pin`. The object can then be collected, unless something else needs it."""
        return self.backend.call(ops.UnpinObject(self.resolve(target).digest))

    def resolve(self, target: Target) -> Ref:
        """The reference that a run's id, `RUN@TURN`, a ref's name or a digest stands for."""
        return self.backend.call(ops.ResolveTarget(target)).ref if isinstance(target, str) else as_ref(target)

    def refs(self, prefix: str = "") -> dict[str, StateRef]:
        """The refs whose names begin with `prefix`, each with the record that it points at."""
        return {ref.name: ref.target for ref in every(self.backend.call, ops.ListRefs(prefix, limit=5_000))}

    def ref_history(self, name: str) -> list[StateRef]:
        """Every record that a ref has pointed at, oldest first."""
        return [move.target for move in every(self.backend.call, ops.RefHistory(name, limit=5_000))]

    def roots(self) -> list[StateRef]:
        """Every record that any ref points at or once pointed at, each listed once."""
        return list(every(self.backend.call, ops.ListRoots(limit=5_000)))

    def move_ref(self, name: str, target: RefLike, *, expected: RefLike | None) -> None:
        """Point a ref of your own at `target`, but only if it points at `expected` now. `expected=None` creates it."""
        self.backend.call(ops.MoveRef(name, as_state_ref(target), None if expected is None else as_state_ref(expected)))

    def snapshot(self, workspace: PathLike, *, exclude: Sequence[str] = (), trust_stat: bool = False) -> StateRef:
        """Store a folder's files, and return the reference of its tree.

        The folder's `workspaces/…/head` ref keeps the snapshot. `exclude` and `trust_stat` are as for `start_run`.
        """
        directory = Directory(self, workspace, exclude=exclude, trust_stat=trust_stat)
        outbox = Outbox(self.backend)
        if not directory.path.is_dir():
            raise Invalid("INVALID_WORKSPACE", f"{directory.path} does not exist.")
        with directory.capture(outbox) as files:
            value = kinds.WorkspaceMutation("checkpoint", files.tree, "completed", files.fidelity)
            mutation = records.encode_kind(value)
            outbox.add(mutation)
            outbox.send(ops.CommitSnapshot(directory.key, mutation.ref), mutation.ref)
        directory.save_stat_cache()
        return files.tree

    def restore(self, target: Target, destination: PathLike) -> StateRef:
        """Write the files of a turn, snapshot or tree into `destination`, and return the tree's reference.

        No file is ever changed or deleted: if the folder holds anything but files of that tree, this raises.
        """
        directory = Directory(self, destination)
        tree = tree_of(self.backend, self.resolve(target))
        directory.restore(tree)
        return tree

    def _put(self, blob: Blob) -> Ref:
        with explained([blob]):
            self.backend.call(ops.Upload(), [blob])
        return blob.ref
