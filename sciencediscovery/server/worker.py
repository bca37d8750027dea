"""The job worker. Any number may run, on any number of servers."""

import logging.config
import os
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from cas import damage
from cas.db import space
from cas.errors import Error
from cas.models import Job
from sciencediscovery.maintenance import job_runner, last_verify
from sciencediscovery.search.indexing import index_some
from sciencediscovery.server import logs
from sciencediscovery.store.opening import Store

logger = logging.getLogger("sciencediscovery")

_POLL_SECONDS = 0.25
_CHORES_SECONDS = 2


def work(store: Store, *, schedule: dict[str, float], parent: int | None) -> None:
    """Run until SIGTERM or SIGINT, or until the process `parent` is gone. A running job then goes back to the queue.

    `schedule` gives, for each kind of job, the days from one to the next. 0 is never.
    """
    logging.config.dictConfig(logs.LOGGING)
    shutdown = threading.Event()
    signals: list[int] = []  # A handler only appends: setting an event takes a lock, which a handler must not.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _frame: signals.append(received))

    # Each task has a thread. Jobs have two, so that hours of store-wide work do not hold up the verify of one run.
    tasks = [
        (lambda: job_runner.perform_next(Job.objects.filter(project=None), shutdown), _POLL_SECONDS),
        (lambda: job_runner.perform_next(Job.objects.exclude(project=None), shutdown), _POLL_SECONDS),
        (lambda: _chores(schedule), _CHORES_SECONDS),
        (index_some, _CHORES_SECONDS),
    ]
    threads = [threading.Thread(target=_repeat, args=(store, shutdown, task, pause)) for task, pause in tasks]
    for thread in threads:
        thread.start()
    while not signals and all(thread.is_alive() for thread in threads):
        if parent is not None and os.getppid() != parent:
            break
        time.sleep(0.1)
    shutdown.set()
    for thread in threads:
        thread.join()


def _chores(schedule: dict[str, float]) -> None:
    space.restore_reserve()
    damage.close_restored()
    if days := schedule["verify"]:
        last_verify.schedule(timedelta(days=days))
    if days := schedule["gc"]:
        job_runner.schedule_collection(timedelta(days=days))


def _repeat(store: Store, shutdown: threading.Event, task: Callable[[], object], pause: float) -> None:
    """Call `task` until shutdown. It returns something true if it found work, and then the pause is skipped."""
    while not shutdown.is_set():
        try:
            if not store.run(task):
                shutdown.wait(pause)
        except Error as error:
            logger.error("The worker cannot use the store: %s", error)  # noqa: TRY400
            shutdown.wait(5)
