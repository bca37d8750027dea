"""Spreading work on many files over the machine's cores.

Small files keep Python busy between system calls, so threads gain little on them and processes do.
"""

import gc
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Handling one more file costs about as much as handling this many more bytes.
FILE_WEIGHT = 32 << 10
WORTH_SPREADING = 24 << 20
_MOST_SHARES = 1024  # Their numbers must fit in a pipe.

is_forking_plain_worker = False  # One that will use no database, so the parent may keep its connections.
_cleanups: list[Callable[[], object]] | None = None  # A list only in a forked worker.


def at_worker_exit(cleanup: Callable[[], object]) -> None:
    """A forked worker ends without running `atexit`, most of which is its parent's."""
    if _cleanups is not None:
        _cleanups.append(cleanup)


def cores() -> int:
    return min(8, len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


def shares_of(items: Sequence[Item], sizes: Sequence[int], share: int = 4 << 20) -> list[Sequence[Item]]:
    """`items` in order, cut into parts of similar cost. Work that is too small to spread stays in one."""
    total = sum(sizes) + FILE_WEIGHT * len(items)
    if total < max(WORTH_SPREADING, 2 * share):
        return [items] if items else []
    shares, start, weight, limit = [], 0, 0, max(share, total // (_MOST_SHARES - 1) + 1)
    for end, size in enumerate(sizes, 1):
        weight += size + FILE_WEIGHT
        if weight >= limit or end == len(items):
            shares.append(items[start:end])
            start, weight = end, 0
    return shares


def spread(
    work: Callable[[Item], Result],
    shares: Sequence[Item],
    meanwhile: Callable[[], object] | None = None,
    *,
    uses_store: bool = False,
) -> list[Result]:
    """`map(work, shares)`. It may run in forked children, so `work` must return whatever it has to tell.

    While they start on it, this process calls `meanwhile`, and then joins in. Work that
    `uses_store` opens connections of its own, and gets one more worker, since it often waits.
    """
    if len(shares) <= 1 or cores() == 1:
        return list(map(work, shares))
    # Forking is safe only for a process with one thread.
    if sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1:
        return _in_processes(work, shares, meanwhile, uses_store)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(cores(), 4)) as threads:
        return list(threads.map(work, shares))


def _in_processes(
    work: Callable[[Item], Result], shares: Sequence[Item], meanwhile: Callable[[], object] | None, uses_store: bool
) -> list[Result]:
    global is_forking_plain_worker  # noqa: PLW0603
    queue, feed = os.pipe()
    os.write(feed, b"".join(index.to_bytes(2) for index in range(len(shares))))
    os.close(feed)

    def take_shares() -> dict[int, Result]:
        return {index: work(shares[index]) for index in _numbers(queue)}

    children: dict[int, BinaryIO] = {}
    try:
        is_forking_plain_worker = not uses_store
        try:
            children.update(_fork(take_shares, queue) for _ in range(min(cores() + uses_store, len(shares)) - 1))
        finally:
            is_forking_plain_worker = False
        if meanwhile:
            meanwhile()
        results = take_shares()
        for pipe in children.values():
            answer = pipe.read()
            outcome = pickle.loads(answer) if answer else ChildProcessError("A worker process was killed")  # noqa: S301
            if isinstance(outcome, BaseException):
                raise outcome
            results |= outcome
        return [results[index] for index in range(len(shares))]
    finally:
        os.read(queue, 2 * _MOST_SHARES)  # After a failure, each worker ends with the share that it has.
        os.close(queue)
        for pipe in children.values():
            pipe.close()
        for pid in children:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _numbers(queue: int) -> Iterator[int]:
    while taken := os.read(queue, 2):
        yield int.from_bytes(taken)


def _fork(task: Callable[[], Any], queue: int) -> tuple[int, BinaryIO]:
    global _cleanups  # noqa: PLW0603
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, open(reading, "rb")
    try:
        _cleanups = []
        gc.freeze()  # The parent's garbage, with its connections, is not ours to close.
        os.close(reading)  # So that the write fails, rather than waits for ever, if the parent is gone.
        try:
            outcome = task()
        except BaseException as error:  # noqa: BLE001 - the parent raises it
            outcome = error
            os.read(queue, 2 * _MOST_SHARES)  # Spare the others the rest.
        for cleanup in _cleanups:
            cleanup()
        with open(writing, "wb") as pipe:
            pickle.dump(outcome, pipe)
    finally:
        os._exit(0)
