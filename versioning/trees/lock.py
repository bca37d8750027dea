"""The workspace lock: writers share it, and a snapshot takes it exclusively.

It is the `flock` of the directory itself, so it adds no file, a crash frees it, and a shell
script can take it with `flock --shared WORKSPACE COMMAND`.
"""

import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_PATIENCE_SECONDS = 15
_STILL_WAITING = (
    "Still waiting for the lock of the workspace %s. If a tool holds it while waiting for this very work, "
    "call `run_tool` with lock=False."
)


class Hold:
    """One thread's hold on one workspace, with the mode of each block that it has entered."""

    def __init__(self, workspace: str | os.PathLike[str]) -> None:
        self.fd = os.open(workspace, os.O_RDONLY)
        self.modes = [fcntl.LOCK_UN]
        self._workspace = workspace
        self._changing = threading.Lock()

    @contextmanager
    def in_mode(self, mode: int) -> Iterator["Hold"]:
        self.modes.append(mode)
        try:
            self._apply_mode()
            yield self
        finally:
            self.modes.pop()
            # The outermost block ends with LOCK_UN. Closing is not enough: a child forked meanwhile has the same file.
            self._apply_mode()

    def let_go(self) -> None:
        """Release the outermost block's lock before that block ends. Any thread may call this."""
        self.modes[1:2] = [fcntl.LOCK_UN]
        if len(self.modes) == 2:  # Otherwise an inner block is open, and applies the change when it ends.
            self._apply_mode()

    def _apply_mode(self) -> None:
        with self._changing:
            mode = self.modes[-1]
            try:
                fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
            except BlockingIOError:  # A long wait may be a deadlock, which must not be silent.
                warn = logging.getLogger("sciencediscovery").warning
                reminder = threading.Timer(_PATIENCE_SECONDS, warn, (_STILL_WAITING, self._workspace))
                reminder.start()
                try:
                    fcntl.flock(self.fd, mode)
                finally:
                    reminder.cancel()
                    reminder.join()


_holds: dict[tuple[int, ...], Hold] = {}


def _hold_key(workspace: str | os.PathLike[str]) -> tuple[int, ...]:
    status = os.stat(workspace)
    return os.getpid(), threading.get_ident(), status.st_dev, status.st_ino


@contextmanager
def workspace_lock(workspace: str | os.PathLike[str], *, exclusive: bool = False) -> Iterator[Hold]:
    """Wait for the lock and hold it. A thread that holds it may take it again, shared or exclusively."""
    key = _hold_key(workspace)
    is_first = key not in _holds
    if is_first:
        _holds[key] = Hold(workspace)
    hold = _holds[key]
    stays_exclusive = hold.modes[-1] == fcntl.LOCK_EX
    try:
        with hold.in_mode(fcntl.LOCK_EX if exclusive or stays_exclusive else fcntl.LOCK_SH):
            yield hold
    finally:
        if is_first:
            os.close(_holds.pop(key).fd)


def without_workspace_lock(workspace: str | os.PathLike[str]) -> AbstractContextManager[object]:
    """Let go of the lock, if this thread holds it, while waiting for a process that may need it."""
    hold = _holds.get(_hold_key(workspace))
    return hold.in_mode(fcntl.LOCK_UN) if hold else nullcontext()
