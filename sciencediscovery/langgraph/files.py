"""Workspace snapshots, taken between the steps of a graph."""

import logging
import re
import threading
import time
from collections.abc import Sequence

from cas.blobs import shown
from cas.errors import Error, file_errors
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.protocol.objects import Upload
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.workspaces import Captured, Directory, PathLike

logger = logging.getLogger("sciencediscovery")

_PATIENT_TRIES = 3
_TRIES = 50


class StampedVersion(int):
    """A channel version that carries the files as they were when it was given out.

    LangGraph stores a checkpoint in the background, when the next nodes may be writing files already. But it asks
    for a version between steps, while none of them runs, and hands that same object on to `put`.
    """

    files: Captured | None = None


class Snapshots:
    def __init__(self, project: ProjectConnection, path: PathLike, exclude: Sequence[str], *, trust_stat: bool) -> None:
        self._project, self._backend = project, project.backend
        self._exclude, self._trust_stat = [exclude] if isinstance(exclude, str) else list(exclude), trust_stat
        self._directory = Directory(project, path, exclude=exclude, trust_stat=trust_stat)
        self._outbox = Outbox(self._backend)
        self._lock = threading.Lock()
        with file_errors():
            self._directory.path.mkdir(parents=True, exist_ok=True)

    def take(self) -> Captured:
        """Store the files under a lease, until a checkpoint roots them.

        A subgraph's step may end while a sibling node is writing. What will not keep still is then left out, and
        named in the fidelity notes, so that one busy log costs neither the other files nor the graph's run.
        """
        directory, tries = self._directory, 0
        busy: list[str] = []
        while True:
            tries += 1
            try:
                with self._lock, directory.capture(self._outbox) as files:
                    if not self._outbox.is_rooted(files.tree):
                        self._outbox.send(Upload(pin=False), files.tree)
                    return files
            except Error as error:
                self.forget()
                if error.code not in ("FILE_CHANGED", "MISSING_DEPENDENCY") or tries == _TRIES:
                    raise
                path, root = str(error.facts.get("path")), shown(directory.path) + "/"
            if tries < _PATIENT_TRIES or not path.startswith(root):
                time.sleep(0.01)
                continue
            logger.warning("%s keeps changing, so a checkpoint is stored without it.", path)
            busy.append("/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path.removeprefix(root)))
            patterns = [*self._exclude, *busy]
            directory = Directory(self._project, directory.path, exclude=patterns, trust_stat=self._trust_stat)

    def forget(self) -> None:
        """Stop assuming that the store still has what it was sent."""
        with self._lock:
            self._outbox = Outbox(self._backend)
