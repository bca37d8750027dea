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

_TRIES_BEFORE_EXCLUDING = 3
_TRIES = 50


class StampedVersion(int):
    """A channel's version number, which also carries a snapshot taken when the number was issued.

    `put` is too late for a snapshot: LangGraph calls it in the background, when the next nodes may be writing files
    already. But LangGraph asks for version numbers between steps, while no node runs, and passes them on to `put`.
    """

    files: Captured | None = None


class Snapshots:
    def __init__(self, project: ProjectConnection, path: PathLike, exclude: Sequence[str], *, trust_stat: bool) -> None:
        self._project, self._backend = project, project.backend
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self._trust_stat = trust_stat
        self._directory = Directory(project, path, exclude=exclude, trust_stat=trust_stat)
        self._outbox = Outbox(self._backend)
        self._lock = threading.Lock()
        with file_errors():
            self._directory.path.mkdir(parents=True, exist_ok=True)

    def take(self) -> Captured:
        """Snapshot the workspace. A lease protects the objects until a checkpoint becomes their root.

        A subgraph's step may end while a node of the outer graph is writing. A path that keeps changing is left out and
        named in the fidelity notes, so that one busy log file fails neither the snapshot nor the graph.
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
            if tries < _TRIES_BEFORE_EXCLUDING or not path.startswith(root):
                time.sleep(0.01)
                continue
            logger.warning("%s keeps changing, so a checkpoint is stored without it.", path)
            busy.append(_pattern_for(path.removeprefix(root)))
            patterns = [*self._exclude, *busy]
            directory = Directory(self._project, directory.path, exclude=patterns, trust_stat=self._trust_stat)

    def forget(self) -> None:
        """Stop assuming that the store still has what it was sent."""
        with self._lock:
            self._outbox = Outbox(self._backend)


def _pattern_for(path: str) -> str:
    """The gitignore pattern that matches only this path."""
    return "/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path)
