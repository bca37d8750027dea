"""What a client needs from a store, whether that is a server or a data directory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from cas.blobs import Blob, ObjectSource
from sciencediscovery.protocol import Operation, Result
from versioning.payloads.known_secrets import KnownSecrets
from versioning.payloads.masking import Masker


class Backend(ObjectSource, Protocol):
    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        """Perform an operation, and store `blobs` in its transaction."""


class ProjectConnection:
    """The attributes of a `Project`, without its methods. Code that lies below the SDK takes this."""

    backend: Backend
    data_dir: Path | None  # None for a server.
    secrets: dict[str, str]  # Values to mask in all that is recorded, by name. Those in the environment are masked too.
    known_secrets: KnownSecrets  # Those, and the ones that any of this connection's runs had in its settings.


def masker_of(project: ProjectConnection, *, for_run: bool = False) -> Masker:
    """A masker of all that the connection knows. What a run's masker learns, the connection knows from then on."""
    return Masker(project.secrets, known=project.known_secrets if for_run else project.known_secrets.copy())
