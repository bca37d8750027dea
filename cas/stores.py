"""What the rest of the product needs from a place that keeps bytes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from cas.blobs import Blob, ObjectSource
from cas.errors import Error
from cas.references import Ref

# An Object row as plain values, which cross to another process quickly: pool, digest, size and storage key.
Stored = tuple[str, str, int, str]


class Freed(NamedTuple):
    files: int
    size: int


NOTHING = Freed(0, 0)


class OldVersions(NamedTuple):
    """What became of the copies that a bucket with versioning had kept of deleted objects."""

    freed: Freed = NOTHING
    kept: Freed = NOTHING
    refusal: str = ""  # The bucket's reason for keeping them.


class Batch(ObjectSource, Protocol):
    """Objects on their way in. Nobody else can see them until `publish`; `fetch` sees them at once."""

    def add(self, blob: Blob) -> None:
        """Check a blob against its reference, and stage it."""

    def add_replacement(self, blob: Blob) -> None:
        """As `add`, for an object whose stored bytes are damaged. They must be set aside before `publish`."""

    def sealed(self) -> AbstractContextManager[None]:
        """Make the staged bytes durable, and keep the collector away until the block ends."""

    def publish(self) -> None:
        """Put every staged object at its address, durably. An object that is already there stays as it is."""


class BlobStore(ObjectSource, Protocol):
    """A blob store must be picklable: verify sends it to worker processes, which only inspect and read."""

    def batch(self) -> AbstractContextManager[Batch]:
        """Whatever is not published when the block ends is thrown away."""

    def store_id(self) -> str | None:
        """The id that `claim` gave it, if any. This creates nothing."""

    def claim(self, store_id: str) -> str:
        """Give the store this id unless it has one, and return the id that it has."""

    def ping(self) -> None:
        """Raise unless the store can be reached."""

    def read(self, stored: Stored) -> bytes:
        """One object's bytes, verified."""

    def read_from(self, ref: Ref, start: int) -> Iterator[bytes]:
        """An object's bytes from an offset on, unverified."""

    def read_ahead(self, objects: Sequence[Stored]) -> Iterator[bytes | None]:
        """Each object's verified bytes, where fetching many at once is quicker. If one is None, use `read`."""

    def inspect(self, objects: Sequence[Stored], *, quick: bool) -> Iterator[tuple[int, Error]]:
        """The position and fault of each damaged object. `quick` looks at presence and size alone."""

    def sweeping(self) -> AbstractContextManager[None]:
        """Keep writers from relying on bytes that the block removes. Enter it before any transaction."""

    def release(self, objects: Sequence[Stored]) -> None:
        """Note that these bytes are to be removed. Called in the transaction that deletes their rows."""

    def released(self) -> list[Stored]:
        """What a killed collector released but did not remove, unless `clear_leftovers` sees to that."""

    def remove(self, objects: Sequence[Stored]) -> Freed:
        """Delete bytes, while `sweeping`, once the deletion of their rows has been committed.

        Returns how much of that was not freed: a bucket may keep old versions, and `CasStore`'s files stay.
        """

    def clear_old_versions(self, hidden: Freed) -> OldVersions:
        """Delete the old versions of all deleted objects. `hidden` is how much `remove` has just left of those."""

    def set_aside_copies(self) -> list[str]:
        """The places that `set_aside` has filled. Each name is `POOL.HASH.TIME`."""

    def set_aside(self, stored: Stored) -> str:
        """Move damaged bytes out of the way, while `sweeping`. Returns their new place, or "" if they are gone."""

    def clear_leftovers(self, *, dry_run: bool) -> Freed:
        """Delete what dead writers left behind."""
