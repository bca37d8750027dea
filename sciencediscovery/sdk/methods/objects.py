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

# A reference, its JSON form, or text: a run, `RUN@TURN`, a ref's name, or a digest.
Target = RefLike | str


class Objects(ProjectConnection):
    def put(self, content: bytes | str, *, pool: Pool = "agent-state", media_type: str = BYTES) -> Ref:
        """Store bytes, or text as UTF-8. They stay until `unpin`."""
        return self._put(
            blob_of(content.encode() if isinstance(content, str) else bytes(memoryview(content)), pool, media_type)
        )

    def put_file(self, path: PathLike, *, pool: Pool = "agent-state", media_type: str = BYTES) -> Ref:
        """Like `put`, in constant memory."""
        with file_errors():
            return self._put(blob_of_file(path, pool, media_type))

    def put_record(self, kind: str, value: Any, dependencies: Iterable[RefLike] = ()) -> StateRef:
        """Store canonical JSON. The project must hold `dependencies` and each reference in `value`."""
        return as_state_ref(self._put(records.encode(kind, value, dependencies)))

    def read(self, target: Target) -> bytes:
        return read_object(self.backend, self.resolve(target))

    def stream(self, target: Target) -> Iterator[bytes]:
        """Like `read`, in constant memory. The last piece comes only if the hash matches."""
        for blob in self.backend.fetch([self.resolve(target)]):
            yield from blob.chunks()

    def read_record(self, target: Target) -> records.Record:
        """The record, with its `kind`, `value` and `dependencies`."""
        return records.read(self.backend, self.resolve(target))

    def has(self, target: Target) -> bool:
        """Whether the project holds the object, and its bytes are intact."""
        try:
            self.backend.call(ops.CheckObject(self.resolve(target)))
        except (NotFound, Damaged):
            return False
        return True

    def validate_closure(self, target: Target) -> ops.Closure:
        """Re-hash an object and all that it depends on. Returns their `count` and `size`, or raises at a fault."""
        return self.backend.call(ops.ValidateClosure(self.resolve(target)))

    def pin(self, target: Target) -> Ref:
        return self.backend.call(ops.PinObject(self.resolve(target).digest))

    def unpin(self, target: Target) -> Ref:
        return self.backend.call(ops.UnpinObject(self.resolve(target).digest))

    def resolve(self, target: Target) -> Ref:
        return self.backend.call(ops.ResolveTarget(target)).ref if isinstance(target, str) else as_ref(target)

    def refs(self, prefix: str = "") -> dict[str, StateRef]:
        return {ref.name: ref.target for ref in every(self.backend.call, ops.ListRefs(prefix, limit=5_000))}

    def ref_history(self, name: str) -> list[StateRef]:
        """Oldest first."""
        return [move.target for move in every(self.backend.call, ops.RefHistory(name, limit=5_000))]

    def roots(self) -> list[StateRef]:
        """Every distinct target that any ref has or had."""
        return list(every(self.backend.call, ops.ListRoots(limit=5_000)))

    def move_ref(self, name: str, target: RefLike, *, expected: RefLike | None) -> None:
        """Compare-and-swap a ref of your own. `expected=None` creates it."""
        self.backend.call(ops.MoveRef(name, as_state_ref(target), None if expected is None else as_state_ref(expected)))

    def snapshot(self, workspace: PathLike, *, exclude: Sequence[str] = (), trust_stat: bool = False) -> StateRef:
        """Store a directory under its `workspaces/…/head` ref, and return its tree."""
        directory, outbox = Directory(self, workspace, exclude=exclude, trust_stat=trust_stat), Outbox(self.backend)
        if not directory.path.is_dir():
            raise Invalid("INVALID_WORKSPACE", f"{directory.path} does not exist.")
        with directory.capture(outbox) as files:
            outbox.add(
                mutation := records.encode_kind(
                    kinds.WorkspaceMutation("checkpoint", files.tree, "completed", files.fidelity)
                )
            )
            outbox.send(ops.CommitSnapshot(directory.key, mutation.ref), mutation.ref)
        directory.save_stat_cache()
        return files.tree

    def restore(self, target: Target, destination: PathLike) -> StateRef:
        """Write the files of a turn, snapshot or tree. Nothing in `destination` is ever changed or deleted."""
        directory = Directory(self, destination)
        directory.restore(tree := tree_of(self.backend, self.resolve(target)))
        return tree

    def _put(self, blob: Blob) -> Ref:
        with explained([blob]):
            self.backend.call(ops.Upload(), [blob])
        return blob.ref
