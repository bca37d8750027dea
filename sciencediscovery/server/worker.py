"""The job worker. Any number may run, on any number of servers."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta

from cas import damage
from cas.errors import Error
from cas.models import Job
from sciencediscovery.maintenance import job_runner
from sciencediscovery.search.indexing import index_some
from sciencediscovery.server import logs
from sciencediscovery.store.opening import Store

logger = logging.getLogger("sciencediscovery")

_POLL_SECONDS = 0.25
_CHORES_SECONDS = 2


def work(store: Store, *, verify_days: float, parent: int | None) -> None:
    """Until SIGTERM or SIGINT, or until the process `parent` is gone. A job in hand goes back to the queue."""
    logs.protect("sciencediscovery")
    logger.setLevel(logging.INFO)
    shutdown, signals = threading.Event(), list[int]()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _frame: signals.append(received))

    # Two lanes, so that hours of store-wide work do not hold up the verify of one run.
    lanes = [
        (lambda: job_runner.perform_next(Job.objects.filter(project=None), shutdown), _POLL_SECONDS),
        (lambda: job_runner.perform_next(Job.objects.exclude(project=None), shutdown), _POLL_SECONDS),
        (lambda: _chores(verify_days), _CHORES_SECONDS),
        (index_some, _CHORES_SECONDS),
    ]
    threads = [threading.Thread(target=_repeat, args=(store, shutdown, *lane)) for lane in lanes]
    for thread in threads:
        thread.start()
    while not signals and parent in (None, os.getppid()) and all(thread.is_alive() for thread in threads):
        time.sleep(0.1)
    shutdown.set()
    for thread in threads:
        thread.join()


def _chores(verify_days: float) -> None:
    damage.close_restored()
    if verify_days:
        job_runner.schedule_verify(timedelta(days=verify_days))


def _repeat(store: Store, shutdown: threading.Event, step: Callable[[], object], pause: float) -> None:
    while not shutdown.is_set():
        try:
            if not store.run(step):
                shutdown.wait(pause)
        except Error as error:
            logger.error("The worker cannot use the store: %s", error)  # noqa: TRY400
            shutdown.wait(5)
