"""Workspace snapshots, taken between the steps of a graph."""

import logging
import threading
from collections.abc import Sequence

from cas.errors import Error, file_errors
from sciencediscovery.operations.objects import Upload
from sciencediscovery.sdk.backend import Connected
from sciencediscovery.sdk.outbox import Outbox
from sciencediscovery.sdk.workspaces import Captured, Directory, PathLike

logger = logging.getLogger("sciencediscovery")

_TRIES = 3


class StampedVersion(int):
    """A channel version that carries the files as they were when it was given out.

    LangGraph stores a checkpoint in the background, when the next nodes may be writing files already. But it asks
    for a version between steps, while none of them runs, and hands that same object on to `put`.
    """

    files: Captured | None = None


class Snapshots:
    def __init__(self, project: Connected, path: PathLike, exclude: Sequence[str], *, trust_stat: bool) -> None:
        self._backend = project.backend
        self._directory = Directory(project, path, exclude=exclude, trust_stat=trust_stat)
        self._outbox = Outbox(self._backend)
        self._lock = threading.Lock()
        with file_errors():
            self._directory.path.mkdir(parents=True, exist_ok=True)

    def take(self) -> Captured | None:
        """Store the files under a lease, until a checkpoint roots them. None if they will not keep still."""
        for tries in range(1, _TRIES + 1):
            try:
                with self._lock, self._directory.capture(self._outbox) as files:
                    if not self._outbox.is_rooted(files.tree):
                        self._outbox.send(Upload(pin=False), files.tree)
                    return files
            except Error as error:
                self.forget()
                if error.code == "FILE_CHANGED" and tries == _TRIES:
                    logger.warning("A checkpoint is stored without its files. %s", error)
                elif error.code not in ("FILE_CHANGED", "MISSING_DEPENDENCY") or tries == _TRIES:
                    raise
        return None

    def forget(self) -> None:
        """Stop assuming that the store still has what it was sent."""
        with self._lock:
            self._outbox = Outbox(self._backend)
