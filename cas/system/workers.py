"""Worker processes, each of which calls one function on the tasks that its parent sends over a socket.

A worker ends when the parent's end of the socket closes, so none goes on after a parent that is killed.
The pools of `multiprocessing` do not promise that, and unless they fork, they import the user's script again.
"""

import gc
import os
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cas

_HUNG_UP = (EOFError, ConnectionError, pickle.UnpicklingError)

_cleanups: list[Callable[[], object]] | None = None  # A list only in a forked worker.


class Worker:
    """The parent's handle on a worker process. For one task at a time."""

    def __init__(self, connection: socket.socket, end_process: Callable[[], object]) -> None:
        self._connection = connection
        self._end_process = end_process

    def call(self, task: Any) -> Any:
        """Return what the worker's function returns for `task`, or raise what it raises."""
        try:
            _send(self._connection, task)
            result, error = _receive(self._connection)
        except _HUNG_UP:
            raise ChildProcessError("A worker process was killed") from None
        if error is not None:
            raise error
        return result

    def hang_up(self) -> None:
        """Tell the worker to end. A `call` that is waiting in another thread fails."""
        with suppress(OSError):  # macOS refuses if the worker has gone already.
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call this after `hang_up`. It returns once the process has ended."""
        self._connection.close()
        self._end_process()


def can_fork() -> bool:
    """Forking is safe only for a process with one thread. Threads that C libraries have started count too."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


def fork(work: Callable[[Any], Any]) -> Worker:
    """Start a copy of this process, so `work` may use anything in memory. It always finishes the task that it has."""
    global _cleanups  # noqa: PLW0603
    ours, theirs = _socket_pair()
    if pid := os.fork():
        theirs.close()
        return Worker(ours, lambda: _wait_for(pid))
    try:
        _cleanups = []
        gc.freeze()  # Collecting the parent's garbage here would close the parent's connections.
        ours.close()
        try:
            _serve(theirs, work)
        finally:
            for cleanup in _cleanups:
                cleanup()
    finally:
        os._exit(0)


def at_worker_exit(cleanup: Callable[[], object]) -> None:
    """In a forked worker, call `cleanup` at its end. It skips `atexit`, whose handlers mostly belong to the parent."""
    if _cleanups is not None:
        _cleanups.append(cleanup)


def spawn(work: Callable[[Any], Any]) -> Worker:
    """Start a new interpreter, which is slower than `fork` but safe with threads.

    `work` must be a module's own function, and must only read: `close` kills the worker, even in the middle of a task.
    """
    import subprocess  # slow to import

    # Our own folder leads its path, and `-P` leaves out the current one: either might hold another `cas`.
    code = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as workers; workers._serve_stdin()"
    command = [sys.executable, "-P", "-c", code, cas.INSTALL_FOLDER, f"{work.__module__}:{work.__name__}"]
    ours, theirs = _socket_pair()
    with theirs:
        # It gets a process group of its own, so that Ctrl-C reaches only the parent, which then ends it.
        process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)  # noqa: S603

    def kill() -> None:
        process.kill()
        process.wait()

    return Worker(ours, kill)


def _serve_stdin() -> None:
    from pkgutil import resolve_name

    with socket.socket(fileno=sys.stdin.fileno()) as connection:
        _serve(connection, resolve_name(sys.argv[2]))


def _serve(connection: socket.socket, work: Callable[[Any], Any]) -> None:
    with suppress(*_HUNG_UP):
        while True:
            task = _receive(connection)
            outcome: tuple[Any, Exception | None]
            try:
                outcome = (work(task), None)
            except Exception as error:  # noqa: BLE001 - the parent raises it
                outcome = (None, error)
            _send(connection, outcome)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` the user's program has chosen.
    return ours, theirs


def _send(connection: socket.socket, message: Any) -> None:
    connection.sendall(pickle.dumps(message))


def _receive(connection: socket.socket) -> Any:
    """The two ends take turns, so the buffer cannot swallow the start of a further message."""
    with connection.makefile("rb") as stream:
        return pickle.load(stream)  # noqa: S301 - from our own parent or child


def _wait_for(pid: int) -> None:
    with suppress(ChildProcessError):  # A program that ignores SIGCHLD has no status to collect.
        os.waitpid(pid, 0)
