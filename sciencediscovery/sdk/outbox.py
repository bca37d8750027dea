"""Objects that have been built but not yet stored, and the sending of just those that a commit needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cas import limits
from cas.blobs import CHUNK, Blob, FileContent, file_changed
from cas.errors import Error
from cas.references import Ref, as_ref
from sciencediscovery.operations import Operation, Result
from sciencediscovery.operations.objects import FindMissing, Upload
from sciencediscovery.sdk.backend import Backend

# Less than this is sent without first asking whether the store has it.
_FEW_OBJECTS, _FEW_BYTES = 64, CHUNK
_BATCH_OBJECTS, _BATCH_RECORD_BYTES = limits.BATCH_OBJECTS // 2, 32 * limits.MIB
_TRIES = 5


class Outbox:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._pending: dict[Ref, Blob] = {}
        self._rooted: set[Ref] = set()
        # Objects that can be had again though they were sent before, dependencies first: the workspace's.
        self.spares: Callable[[], Iterable[Blob]] = tuple

    def add(self, blob: Blob) -> None:
        if blob.ref not in self._rooted:
            self._pending[blob.ref] = blob

    def is_rooted(self, ref: Ref) -> bool:
        """Whether an earlier commit holds the object, and so its whole closure."""
        return ref in self._rooted

    def send(self, operation: Operation[Result], *roots: Ref) -> Result:
        """Perform an operation that roots `roots`, with whatever of their closure the store lacks."""
        blobs = self._reachable(roots)
        is_few = len(blobs) <= _FEW_OBJECTS and sum(blob.ref.size for blob in blobs) <= _FEW_BYTES
        tries = 0
        while True:
            try:
                *early, last = _batches(blobs if is_few else self._not_held(blobs, roots))
                with explained(blobs):
                    for batch in early:
                        self._backend.call(Upload(pin=False), batch)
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
        return result

    def _restore(self, refusal: Error, blobs: list[Blob]) -> bool:
        """The store has lost something. Ask about every object at hand, with no shortcut, and send what it lacks."""
        at_hand = {blob.ref: blob for blob in [*self.spares(), *blobs]}
        if not any(as_ref(ref) in at_hand for ref in refusal.facts["missing"]):
            return False
        absent = self._missing(list(at_hand))
        with explained(again := [blob for ref, blob in at_hand.items() if ref in absent]):
            for batch in _batches(again):
                self._backend.call(Upload(pin=False), batch)
        return True

    def _reachable(self, roots: tuple[Ref, ...]) -> list[Blob]:
        """Dependencies first. The rest waits: sent now, it would have no root, yet count as stored."""
        ordered: list[Blob] = []
        seen: set[Ref] = set()
        stack: list[tuple[Blob | None, Iterator[Ref]]] = [(None, iter(roots))]
        while stack:
            for ref in stack[-1][1]:
                if (blob := self._pending.get(ref)) and ref not in seen:
                    seen.add(ref)
                    if blob.dependencies:
                        stack.append((blob, iter(blob.dependencies)))
                        break
                    ordered.append(blob)
            else:
                if finished := stack.pop()[0]:
                    ordered.append(finished)
        return ordered

    def _not_held(self, blobs: list[Blob], roots: tuple[Ref, ...]) -> list[Blob]:
        """Ask about the records first. One that is held vouches for all the files below it."""
        absent = self._missing([blob.ref for blob in blobs if blob.dependencies])
        needed = set(roots).union(*(blob.dependencies for blob in blobs if blob.dependencies and blob.ref in absent))
        absent |= self._missing([blob.ref for blob in blobs if not blob.dependencies and blob.ref in needed])
        return [blob for blob in blobs if blob.ref in absent]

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
