"""Spreading work on many files over the machine's cores.

Small files keep Python busy between system calls, so threads gain little on them and processes do.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from cas.system import workers

if TYPE_CHECKING:
    from concurrent.futures import Future

Task = TypeVar("Task")
Result = TypeVar("Result")

# Handling one more file costs about as much as handling this many more bytes.
FILE_WEIGHT = 32 << 10
WORTH_SPREADING = 24 << 20

# True while we fork a worker that will use no database. The parent may then keep its connections open.
is_forking_plain_worker = False


def cores() -> int:
    if sys.platform == "linux":
        return min(8, len(os.sched_getaffinity(0)))
    return min(8, os.cpu_count() or 1)


@contextmanager
def pooled(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    *,
    size: int,
    start_worker: Callable[[Callable[[Any], Any]], workers.Worker] | None,
    ahead: int,
) -> Iterator[Iterator[tuple[Task, Result]]]:
    """Call `work` on `size` tasks at a time. The block gets an iterator of each task with its result, in order.

    There are `size` threads. With `start_worker`, each passes its tasks on to a process; without, it does them itself.
    At most `ahead` tasks are taken before their results are read, so memory stays flat. Reading the result of a task
    that failed raises its error, or `ChildProcessError` if its process died. Once the block ends, nothing is running.
    """
    from concurrent.futures import Future  # slow to import

    # These are plain threads, because a `ThreadPoolExecutor` refuses work in an `atexit` handler.
    threads: list[threading.Thread] = []
    processes: list[workers.Worker] = []
    queued = SimpleQueue[tuple[Task, Future[Result]] | None]()
    unread = deque[tuple[Task, Future[Result]]]()
    remaining = iter(tasks)

    def submit(count: int) -> None:
        for task in islice(remaining, count):
            unread.append((task, Future()))
            queued.put(unread[-1])

    def results() -> Iterator[tuple[Task, Result]]:
        while unread:
            task, future = unread.popleft()
            yield task, future.result()
            submit(1)

    try:
        calls = [work] * size
        if start_worker:  # Before any thread starts, since it may fork.
            processes.extend(start_worker(work) for _ in range(size))
            calls = [process.call for process in processes]
        for call in calls:
            thread = threading.Thread(target=_take_tasks, args=(queued, call))
            thread.start()
            threads.append(thread)
        submit(ahead)
        yield results()
    finally:
        for _task, future in unread:
            future.cancel()
        queued.put(None)
        _shut_down(threads, processes)


def _take_tasks(queued: "SimpleQueue[tuple[Task, Future[Result]] | None]", call: Callable[[Task], Result]) -> None:
    """Perform tasks until the queue gives None. A failure drops the queued tasks, which are all later ones."""
    while entry := queued.get():
        task, future = entry
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call(task))
            except BaseException as error:  # noqa: BLE001 - whoever reads the result raises it
                with suppress(Empty):
                    while True:
                        queued.get_nowait()
                future.set_exception(error)
                break
    queued.put(None)  # For the next thread.


def _shut_down(threads: list[threading.Thread], processes: list[workers.Worker]) -> None:
    for process in processes:
        process.hang_up()  # This also frees a thread that is waiting for the process.
    for thread in threads:
        thread.join()
        # `join` returns just before the kernel's thread ends, and until then `can_fork` would still count it.
        while os.path.exists(f"/proc/self/task/{thread.native_id}"):
            os.sched_yield()
    for process in processes:
        process.close()


def shares_of(items: Sequence[Task], sizes: Sequence[int], share: int = 4 << 20) -> list[Sequence[Task]]:
    """Cut `items`, in order, into parts that each cost about `share` bytes. Too little work to spread stays in one."""
    total = sum(sizes) + FILE_WEIGHT * len(items)
    if total < max(WORTH_SPREADING, 2 * share):
        return [items] if items else []
    shares, start, weight = [], 0, 0
    for end, size in enumerate(sizes, 1):
        weight += size + FILE_WEIGHT
        if weight >= share or end == len(items):
            shares.append(items[start:end])
            start, weight = end, 0
    return shares


def share_per_core(items: Sequence[Task], sizes: Sequence[int]) -> list[Sequence[Task]]:
    """Like `shares_of`, for work so brief that handing out many small shares would cost more than it gains."""
    return shares_of(items, sizes, (sum(sizes) + FILE_WEIGHT * len(items)) // cores())


def spread(
    work: Callable[[Task], Result],
    shares: Sequence[Task],
    meanwhile: Callable[[], object] | None = None,
    *,
    uses_store: bool = False,
) -> list[Result]:
    """`map(work, shares)`, in forked workers where that is safe. So `work` must return whatever it has to tell.

    While workers are busy, this process calls `meanwhile`. Work that `uses_store` opens connections
    of its own, and gets one more worker, since it often waits.
    """
    if len(shares) <= 1 or cores() == 1:
        return list(map(work, shares))

    def work_on(index: int) -> Result:
        return work(shares[index])  # A forked worker has the shares already, so it is sent only a number.

    # With a core for every share, this process does the first share itself, which saves starting a worker.
    own = 1 if len(shares) <= cores() else 0
    indexes = range(own, len(shares))
    if workers.can_fork():
        start_worker = workers.fork if uses_store else _fork_plain_worker
        size = min(cores() + 1 if uses_store else cores(), len(indexes))
    else:
        start_worker, size = None, min(cores(), 4)
    with pooled(work_on, indexes, size=size, start_worker=start_worker, ahead=len(indexes)) as results:
        if meanwhile and start_worker:
            meanwhile()
        own_results = [work(share) for share in shares[:own]]
        return own_results + [result for _index, result in results]


def _fork_plain_worker(work: Callable[[Any], Any]) -> workers.Worker:
    global is_forking_plain_worker  # noqa: PLW0603
    is_forking_plain_worker = True
    try:
        return workers.fork(work)
    finally:
        is_forking_plain_worker = False
