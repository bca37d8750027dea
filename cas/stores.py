"""What the rest of the product needs from a place that keeps bytes."""

from contextlib import AbstractContextManager
from typing import Protocol

from cas.blobs import Blob, ObjectSource


class Batch(ObjectSource, Protocol):
    """Objects on their way in. Nobody else can see them until `publish`; `fetch` sees them once they are sealed."""

    def add(self, blob: Blob) -> None:
        """Check a blob against its reference, and stage it."""

    def sealed(self) -> AbstractContextManager[None]:
        """Make the staged bytes durable, and keep the collector away until the block ends."""

    def publish(self) -> None:
        """Put every staged object at its address, durably. An object that is already there stays as it is."""


class BlobStore(ObjectSource, Protocol):
    def batch(self) -> AbstractContextManager[Batch]:
        """Whatever is not published when the block ends is thrown away."""

    def claim(self, store_id: str) -> str:
        """Give the store this id unless it has one, and return the id that it has."""
