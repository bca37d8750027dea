"""What a client needs from a store, whether that is a server or a data directory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from cas.blobs import Blob, ObjectSource
from sciencediscovery.protocol import Operation, Result


class Backend(ObjectSource, Protocol):
    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        """Perform an operation, and store `blobs` in its transaction."""


class ProjectConnection:
    """The attributes of a `Project`, without its methods. Code that lies below the SDK takes this."""

    backend: Backend
    data_dir: Path | None  # None for a server.
    secrets: dict[str, str]  # Values to mask in all that is recorded, by name. Those in the environment are masked too.
