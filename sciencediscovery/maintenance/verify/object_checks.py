"""Checking stored objects on every core. Small files need processes: threads would queue for the interpreter.

A job always has a heartbeat thread, so `cas.system.parallel` could not fork, and `multiprocessing` would import
a caller's script again. The helpers are plain subprocesses. Each ends when its pipe does, so none outlives
a parent that is killed.
"""

import os
import pickle
import queue
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import cas
from cas.blobs import Blob
from cas.errors import Damaged, Error, Unavailable
from cas.references import RECORD, make_ref
from cas.stores import BlobStore, Stored
from cas.system.parallel import cores
from versioning import records

CORES = cores()

# Pool, digest, size, and whether it is a record.
Need = tuple[str, str, int, bool]


class Task(NamedTuple):
    store: BlobStore
    blobs: list[Stored]
    records: list[Stored]
    quick: bool


class Findings(NamedTuple):
    faults: list[tuple[Stored, str, str]]  # With the fault's name and a sentence about it.
    needs: list[list[Need]]  # The dependencies of each of the task's records.


def check(task: Task) -> Findings:
    """Records are read whole even by a quick check, since they are the structure."""
    inspected = task.store.inspect(task.blobs, quick=task.quick)
    found = Findings([(task.blobs[position], error.facts["fault"], error.message) for position, error in inspected], [])
    for stored, content in zip(task.records, task.store.read_ahead(task.records), strict=True):
        needs: list[Need] = []
        try:
            record = records.decode(Blob(make_ref(*stored[:3], RECORD), content or task.store.read(stored)))
            needs = [(ref.pool, ref.digest, ref.size, ref.is_record) for ref in record.dependencies]
        except Damaged as error:
            found.faults.append((stored, error.facts["fault"], error.message))
        except Unavailable:
            raise
        except Error as error:
            if error.code == "UNKNOWN_SCHEMA_VERSION":
                found.faults.append((stored, "unknown-schema", error.message))
            else:  # Not its message, which may quote the record.
                found.faults.append((stored, "invalid-record", f"Object {stored[1]} is not a valid record."))
        found.needs.append(needs)
    return found


class Checkers:
    """A thread for each core. With `use_processes`, each hands its small files to a helper process."""

    def __init__(self, *, use_processes: bool) -> None:
        self._threads = ThreadPoolExecutor(CORES)
        self._helpers = [_start_helper() for _ in range(CORES if use_processes and CORES > 1 else 0)]
        self._idle = queue.SimpleQueue[subprocess.Popen[bytes]]()
        for helper in self._helpers:
            self._idle.put(helper)

    def submit(self, task: Task) -> Future[Findings]:
        is_many = len(task.blobs) + len(task.records) > 8
        return self._threads.submit(self._delegate if self._helpers and is_many else check, task)

    def close(self) -> None:
        for helper in self._helpers:
            helper.kill()
        self._threads.shutdown(cancel_futures=True)
        for helper in self._helpers:
            with suppress(BrokenPipeError), helper:
                pass

    def _delegate(self, task: Task) -> Findings:
        helper = self._idle.get()
        assert helper.stdin
        assert helper.stdout
        try:
            pickle.dump(task, helper.stdin)
            helper.stdin.flush()
            if isinstance(answer := pickle.load(helper.stdout), Error):  # noqa: S301 - from our own child
                raise answer
            return Findings(*answer)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise Unavailable("CHECKER_DIED", "A process that was checking objects died. Verify again.") from None
        finally:
            self._idle.put(helper)


def _start_helper() -> "subprocess.Popen[bytes]":
    # Our own folder leads its path, and the current one is left out: either might hold another `cas`.
    code = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import _serve; _serve()"
    command = [sys.executable, "-P", "-c", code, cas.INSTALL_FOLDER]
    # In its own process group, Ctrl-C reaches only the parent, which then ends it.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)  # noqa: S603


def _serve() -> None:
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            try:
                pickle.dump(tuple(check(pickle.load(sys.stdin.buffer))), sys.stdout.buffer)  # noqa: S301
            except Unavailable as error:
                pickle.dump(error, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # Without flushing again into a broken pipe.
