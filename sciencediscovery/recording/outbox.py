"""Objects that have been built but not yet stored, and the sending of just those that a commit needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from cas import limits
from cas.batching import batches
from cas.blobs import CHUNK, Blob, FileContent, file_changed
from cas.errors import Error
from cas.references import Ref, as_ref
from cas.system import parallel
from sciencediscovery.protocol import Operation, Result
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.objects import FindMissing, Upload
from versioning.records.traversal import dependencies_first
from versioning.trees.scan import ScannedFolder

# Less than this is sent without first asking whether the store has it.
_FEW_OBJECTS, _FEW_BYTES = 64, CHUNK
_BATCH_OBJECTS, _BATCH_RECORD_BYTES = limits.BATCH_OBJECTS // 2, 32 * limits.MIB
_SHARE = 48 * limits.MIB
_VERY_MANY = 10_000  # With this many objects, larger shares still keep every core busy, and need fewer commits.
_TRIES = 5


class Outbox:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pending: dict[Ref, Blob] = {}
        # The folder of each pending tree. Its files are considered only if the store lacks the tree.
        self._folders: dict[Ref, ScannedFolder] = {}
        self._rooted: set[Ref] = set()
        # Lists the workspace's files and trees, dependencies first. If the store loses one, we can send it again.
        self.workspace_objects: Callable[[], Iterable[Blob]] = tuple

    def add_folder(self, folder: ScannedFolder) -> None:
        self._pending[folder.record.ref] = folder.record
        self._folders[folder.record.ref] = folder

    def add(self, blob: Blob) -> None:
        if blob.ref not in self._rooted:
            self._pending[blob.ref] = blob

    def is_rooted(self, ref: Ref) -> bool:
        """Whether an earlier commit holds the object, and so its whole closure."""
        return ref in self._rooted

    def send(self, operation: Operation[Result], *roots: Ref) -> Result:
        """Perform an operation that roots `roots`, with whatever of their closure the store lacks."""
        blobs = self._pending_under(roots)
        result = self._call_with(operation, blobs, roots)
        for blob in blobs:
            del self._pending[blob.ref]
            self._rooted.add(blob.ref)
            if self._folders.pop(blob.ref, None):
                self._rooted.update(blob.dependencies)
        return result

    def _call_with(self, operation: Operation[Result], blobs: list[Blob], roots: tuple[Ref, ...]) -> Result:
        """Send a few objects with the operation, and many ahead of it. Try again if the store has lost one."""
        first = list(islice(self._with_files(blobs), _FEW_OBJECTS + 1))
        is_few = len(first) <= _FEW_OBJECTS and sum(blob.ref.size for blob in first) <= _FEW_BYTES
        tries = 0
        while True:
            try:
                attached = first if is_few else self._send_ahead(blobs, roots)
                with explained(attached):
                    return self._backend.call(operation, attached)
            except Error as error:
                tries += 1
                if error.code != "MISSING_DEPENDENCY" or tries == _TRIES:
                    raise
                if error.facts.get("quarantined"):
                    if not self._resend_lost(error, blobs):
                        raise
                elif is_few:  # We sent all that we have, so another try would fail too.
                    raise
                # Otherwise the collector took an object after the store said that it had it, and we ask again.

    def _with_files(self, blobs: Iterable[Blob]) -> Iterator[Blob]:
        """`blobs`, with each workspace tree preceded by those of its files that are not rooted."""
        for blob in blobs:
            if folder := self._folders.get(blob.ref):
                yield from (file for file in folder.files() if file.ref not in self._rooted)
            yield blob

    def _send_ahead(self, blobs: list[Blob], roots: tuple[Ref, ...]) -> list[Blob]:
        """Upload what is too much for one request, and return the rest of what the store lacks.

        We ask about records first: if the store holds a record, it holds everything below it too.
        """
        absent_records = self._missing([blob.ref for blob in blobs if blob.dependencies])
        needed = set(roots).union(*(blob.dependencies for blob in blobs if blob.ref in absent_records))

        def is_wanted(blob: Blob) -> bool:
            return blob.ref in absent_records if blob.dependencies else blob.ref in needed

        wanted = list(self._with_files(filter(is_wanted, blobs)))
        share = _SHARE if len(wanted) < _VERY_MANY else 2 * _SHARE
        # Use several processes only for a workspace's files. Only the SDK sends those, and its backends can fork.
        shares = parallel.shares_of(wanted, [blob.ref.size for blob in wanted], share) if self._folders else []
        if len(shares) > 1:
            postponed = set().union(*parallel.spread(self._send_share, shares, uses_store=True))
            *early, last = _batches([blob for blob in blobs if blob.ref in postponed])
        else:
            *early, last = _batches(self._lacking(wanted))
        self._upload(early)
        return last

    def _send_share(self, share: Sequence[Blob]) -> set[Ref]:
        """Upload one share. Returns the records that must wait, since another share may have their dependencies."""
        ready, postponed = set[Ref](), set[Ref]()
        for blob in share:
            if all(ref in ready or ref in self._rooted for ref in blob.dependencies):
                ready.add(blob.ref)
            else:
                postponed.add(blob.ref)
        self._upload(_batches(self._lacking([blob for blob in share if blob.ref in ready])))
        return postponed

    def _lacking(self, blobs: list[Blob]) -> list[Blob]:
        """Those of `blobs` that the store lacks, each once. Any that have dependencies are known to be absent."""
        absent = self._missing([blob.ref for blob in blobs if not blob.dependencies])
        return list({blob.ref: blob for blob in blobs if blob.dependencies or blob.ref in absent}.values())

    def _upload(self, batches: Iterable[list[Blob]]) -> None:
        for batch in filter(None, batches):
            with explained(batch):
                self._backend.call(Upload(pin=False), batch)

    def _resend_lost(self, refusal: Error, blobs: list[Blob]) -> bool:
        """Send again what was quarantined. Returns False if we have none of the objects that the refusal names.

        We ask about every object that we have, since a held record may now lack something below it.
        """
        at_hand = {blob.ref: blob for blob in [*self.workspace_objects(), *blobs]}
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
        missing: set[Ref] = set()
        for batch in batches(refs, _BATCH_OBJECTS):
            missing.update(self._backend.call(FindMissing(batch)).missing)
        return missing


def _batches(blobs: list[Blob]) -> Iterator[list[Blob]]:
    """Cut `blobs` into parts that each fit one request. There is always a last part, though it may be empty."""
    start = record_bytes = 0
    for index, blob in enumerate(blobs):
        if index - start == _BATCH_OBJECTS or record_bytes > _BATCH_RECORD_BYTES:
            yield blobs[start:index]
            start, record_bytes = index, 0
        if blob.dependencies:
            record_bytes += blob.ref.size
    yield blobs[start:]


@contextmanager
def explained(blobs: list[Blob]) -> Iterator[None]:
    """Report a digest mismatch on one of these files as FILE_CHANGED: it has changed since we hashed it."""
    try:
        yield
    except Error as error:
        if error.code == "DIGEST_MISMATCH":
            for blob in blobs:
                if blob.ref.digest == error.facts["expected"] and isinstance(blob.content, FileContent):
                    raise file_changed(blob.content.path) from None
        raise
