"""Objects that have been built but not yet stored, and the sending of just those that a commit needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from cas import limits
from cas.blobs import CHUNK, Blob, FileContent, file_changed
from cas.errors import Error
from cas.references import Ref, as_ref
from cas.system import parallel
from sciencediscovery.protocol import Operation, Result
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.objects import FindMissing, Upload
from versioning.records.traversal import dependencies_first
from versioning.trees.scan import Folder

# Less than this is sent without first asking whether the store has it.
_FEW_OBJECTS, _FEW_BYTES = 64, CHUNK
_BATCH_OBJECTS, _BATCH_RECORD_BYTES = limits.BATCH_OBJECTS // 2, 32 * limits.MIB
_SHARE = 48 * limits.MIB
_VERY_MANY = 10_000  # Objects enough to keep the cores busy with larger shares, and so with fewer commits.
_TRIES = 5


class Outbox:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pending: dict[Ref, Blob] = {}
        self._folders: dict[Ref, Folder] = {}  # By pending tree. Its files are looked at only if the store lacks it.
        self._rooted: set[Ref] = set()
        # Objects that can be had again though they were sent before, dependencies first: the workspace's.
        self.spares: Callable[[], Iterable[Blob]] = tuple

    def add_folder(self, folder: Folder) -> None:
        self._pending[folder.record.ref], self._folders[folder.record.ref] = folder.record, folder

    def add(self, blob: Blob) -> None:
        if blob.ref not in self._rooted:
            self._pending[blob.ref] = blob

    def is_rooted(self, ref: Ref) -> bool:
        """Whether an earlier commit holds the object, and so its whole closure."""
        return ref in self._rooted

    def send(self, operation: Operation[Result], *roots: Ref) -> Result:
        """Perform an operation that roots `roots`, with whatever of their closure the store lacks."""
        blobs = self._pending_under(roots)
        few = list(islice(self._with_files(blobs), _FEW_OBJECTS + 1))
        is_few = len(few) <= _FEW_OBJECTS and sum(blob.ref.size for blob in few) <= _FEW_BYTES
        tries = 0
        while True:
            try:
                with explained(last := few if is_few else self._send_ahead(blobs, roots)):
                    result = self._backend.call(operation, last)
                break
            except Error as error:
                if error.code != "MISSING_DEPENDENCY" or (tries := tries + 1) == _TRIES:
                    raise
                # The collector may take an object between the question and the commit. Then we ask again.
                can_retry = self._restore(error, blobs) if error.facts.get("quarantined") else not is_few
                if not can_retry:
                    raise
        for blob in blobs:
            self._rooted.add(self._pending.pop(blob.ref).ref)
            if self._folders.pop(blob.ref, None):
                self._rooted.update(blob.dependencies)
        return result

    def _with_files(self, blobs: Iterable[Blob]) -> Iterator[Blob]:
        for blob in blobs:
            if folder := self._folders.get(blob.ref):
                yield from (file for file in folder.files() if file.ref not in self._rooted)
            yield blob

    def _send_ahead(self, blobs: list[Blob], roots: tuple[Ref, ...]) -> list[Blob]:
        """Upload what is too much for one request, and return the rest of what the store lacks.

        Records are asked about first, since one that is held vouches for everything below it.
        """
        absent = self._missing([blob.ref for blob in blobs if blob.dependencies])
        needed = absent.union(roots, *(blob.dependencies for blob in blobs if blob.ref in absent))
        wanted = list(self._with_files(blob for blob in blobs if blob.ref in (absent if blob.dependencies else needed)))
        share = _SHARE if len(wanted) < _VERY_MANY else 2 * _SHARE
        # Only files on this machine can be read by other processes, and only the SDK's own backends have any.
        shares = parallel.shares_of(wanted, [blob.ref.size for blob in wanted], share) if self._folders else []
        if len(shares) > 1:
            left = set().union(*parallel.spread(self._send_share, shares, uses_store=True))
            *early, last = _batches([blob for blob in blobs if blob.ref in left])
        else:
            *early, last = _batches(self._lacking(wanted))
        self._upload(early)
        return last

    def _send_share(self, share: Sequence[Blob]) -> set[Ref]:
        """Returns the records that must wait, since another share may have what they depend on."""
        ready, left = set[Ref](), set[Ref]()
        for blob in share:
            (ready if all(ref in ready or ref in self._rooted for ref in blob.dependencies) else left).add(blob.ref)
        self._upload(_batches(self._lacking([blob for blob in share if blob.ref in ready])))
        return left

    def _lacking(self, blobs: list[Blob]) -> list[Blob]:
        """Each once. The records among `blobs` are known to be absent."""
        absent = self._missing([blob.ref for blob in blobs if not blob.dependencies])
        return list({blob.ref: blob for blob in blobs if blob.dependencies or blob.ref in absent}.values())

    def _upload(self, batches: Iterable[list[Blob]]) -> None:
        for batch in filter(None, batches):
            with explained(batch):
                self._backend.call(Upload(pin=False), batch)

    def _restore(self, refusal: Error, blobs: list[Blob]) -> bool:
        """The store has lost something. Ask about every object at hand, with no shortcut, and send what it lacks."""
        at_hand = {blob.ref: blob for blob in [*self.spares(), *blobs]}
        if not any(as_ref(ref) in at_hand for ref in refusal.facts["missing"]):
            return False
        absent = self._missing(list(at_hand))
        self._upload(_batches([blob for ref, blob in at_hand.items() if ref in absent]))
        return True

    def _pending_under(self, roots: tuple[Ref, ...]) -> list[Blob]:
        """The pending objects that `roots` reach, dependencies first.

        The others must wait. If we sent them now, we would count them as rooted, though the collector could take them.
        """
        seen: set[Ref] = set()

        def mark_seen(ref: Ref) -> bool:
            if ref not in self._pending or ref in seen:
                return False
            seen.add(ref)
            return True

        walk = dependencies_first(roots, lambda ref: self._pending[ref].dependencies, mark_seen)
        return [self._pending[ref] for ref, _dependencies in walk]

    def _missing(self, refs: list[Ref]) -> set[Ref]:
        questions = (FindMissing(refs[start : start + _BATCH_OBJECTS]) for start in range(0, len(refs), _BATCH_OBJECTS))
        return {ref for question in questions for ref in self._backend.call(question).missing}


def _batches(blobs: list[Blob]) -> Iterator[list[Blob]]:
    start = record_bytes = 0
    for index, blob in enumerate(blobs):
        if index - start == _BATCH_OBJECTS or record_bytes > _BATCH_RECORD_BYTES:
            yield blobs[start:index]
            start, record_bytes = index, 0
        record_bytes += blob.ref.size if blob.dependencies else 0
    yield blobs[start:]


@contextmanager
def explained(blobs: list[Blob]) -> Iterator[None]:
    """A file that arrives with another hash has changed since we hashed it."""
    try:
        yield
    except Error as error:
        if error.code == "DIGEST_MISMATCH":
            for blob in blobs:
                if blob.ref.digest == error.facts["expected"] and isinstance(blob.content, FileContent):
                    raise file_changed(blob.content.path) from None
        raise
