"""What the SDK needs from a store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from cas.blobs import Blob, ObjectSource
from sciencediscovery.protocol import Operation, Result


class Backend(ObjectSource, Protocol):
    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        """Perform an operation, and store `blobs` in its transaction."""


class ProjectConnection:
    """What each group of `Project` methods works with."""

    backend: Backend
    data_dir: Path | None  # None for a server.
    secrets: dict[str, str]  # Masked in everything recorded, by name, besides those in the environment.
