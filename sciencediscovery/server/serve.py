"""`sciencediscovery serve`: gunicorn with `sciencediscovery.wsgi`, and a job worker beside it."""

import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connections
from django.urls import get_resolver
from django.utils.module_loading import import_string
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter

import cas
from cas import limits
from cas.db.errors import store_errors
from cas.errors import Conflict
from sciencediscovery import config
from sciencediscovery.protocol import Role
from sciencediscovery.server.http_worker import HttpWorker

# How long requests and jobs get to finish after SIGTERM.
_GRACE_SECONDS = 30
_RESTART_SECONDS = 2
_ALL_INTERFACES = ("0.0.0.0", "::")  # noqa: S104
# Each of these is for one process.
_WORK_SLOTS = 8
_MOST_CONNECTIONS = 1_000
_WANTED_DESCRIPTORS = 8_192


def serve(
    data_dir: Path,
    host: str,
    port: int,
    *,
    workers: int,
    demo: bool,
    schedule: dict[str, float],
    say: Callable[[str], None],
) -> None:
    # Before the first admin is created: their password is shown only once, and a failed start would lose it.
    listener = _listen(host, port)
    url = f"http://{_url_host(host)}:{listener.getsockname()[1]}"
    os.environ.update(DJANGO_SETTINGS_MODULE="sciencediscovery.settings", SCIENCEDISCOVERY_DATA_DIR=str(data_dir))
    if not config.setting("PUBLIC_URL"):
        os.environ.setdefault("SCIENCEDISCOVERY_ALLOWED_HOSTS", "*" if host in _ALL_INTERFACES else _url_host(host))
    with _metrics_folder():
        supervisor = _Supervisor(_Gunicorn(listener, workers), schedule)  # This loads the application.
        password = _create_first_admin(data_dir)
        say(f"Store:    {config.setting('S3_URL') or data_dir}\nBrowser:  {url}/admin/\nAPI docs: {url}/api/docs/")
        if password:
            say(f"Log in as admin with the password {password} (shown only now).")
        else:
            say("Lost the password? Run: sciencediscovery user password NAME")
        if demo:
            _start_demo(url)
        get_resolver().check()  # Import the views once, before the workers fork.
        connections.close_all()
        supervisor.run()


def _url_host(host: str) -> str:
    """How a URL on this machine names the address that we listen on."""
    if host in _ALL_INTERFACES:
        return "127.0.0.1"
    return f"[{host}]" if ":" in host else host


@contextmanager
def _metrics_folder() -> Iterator[None]:
    """A folder for each process's request counters. prometheus_client reads the variable when it is first imported."""
    folder = tempfile.mkdtemp(prefix="sciencediscovery-metrics-")
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
    master = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == master:  # gunicorn's workers are forked inside the block, and exit through it too.
            shutil.rmtree(folder, ignore_errors=True)


def _create_first_admin(data_dir: Path) -> str | None:
    from sciencediscovery.access import accounts  # models need Django set up
    from sciencediscovery.store.setup import setup_lock

    with store_errors(), setup_lock(data_dir):
        return accounts.create_first_admin()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise Conflict(
            "CANNOT_LISTEN",
            f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. Choose another with --bind.",
        ) from None


def _raise_descriptor_limit() -> int:
    """Ask for enough open files for all our connections. Returns how many we may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < _WANTED_DESCRIPTORS:
        with suppress(ValueError):  # macOS may allow fewer than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(_WANTED_DESCRIPTORS, hard), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _connections_within(descriptors: int) -> int:
    """A connection that uploads needs three descriptors. Further clients wait to be accepted.

    An eighth of the descriptors is left for staged files, and 64 for the database and the process itself.
    """
    spare = descriptors - descriptors // 8 - 64
    return max(2 * _WORK_SLOTS, min(spare // 3, _MOST_CONNECTIONS))


def _start_demo(url: str) -> None:
    """The demo records as any runner would: from another process, with a URL and a token."""
    from sciencediscovery.access import accounts  # models need Django set up

    project = accounts.get_project(config.DEFAULT_PROJECT)
    token = accounts.create_token(project, Role.WRITER, name="demo", expires=datetime.now(UTC) + timedelta(minutes=10))
    environment = os.environ | {
        "SCIENCEDISCOVERY_URL": url,
        "SCIENCEDISCOVERY_TOKEN": token,
        "SCIENCEDISCOVERY_PROJECT": "",
    }
    subprocess.Popen([sys.executable, "-m", "sciencediscovery.demo"], env=environment)


class _Supervisor(Arbiter):  # type: ignore[misc]
    """gunicorn's master process, which also keeps one job worker running."""

    def __init__(self, application: BaseApplication, schedule: dict[str, float]) -> None:
        super().__init__(application)
        self._schedule = schedule
        self._job_worker: subprocess.Popen[bytes] | None = None
        self._next_start = 0.0

    def manage_workers(self) -> None:
        """Called by gunicorn about once a second."""
        super().manage_workers()
        if self._job_worker is None:
            self._start_job_worker()
        elif self._job_worker.poll() is not None and time.monotonic() > self._next_start:
            self.log.warning("The job worker %s has died. Starting another.", self._job_worker.pid)
            self._start_job_worker()

    def _start_job_worker(self) -> None:
        # PYTHONPATH and -P make it import the code that we run, and no module of the same name in the current folder.
        folders = filter(None, [cas.INSTALL_FOLDER, os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        options = [f"--{kind}-every={days}" for kind, days in self._schedule.items()]
        command = [sys.executable, "-P", "-m", "sciencediscovery", "worker", "--supervised", *options]
        self._job_worker = subprocess.Popen(command, env=environment)  # noqa: S603
        self._next_start = time.monotonic() + _RESTART_SECONDS

    def stop(self, graceful: bool = True) -> None:  # noqa: FBT002
        if worker := self._job_worker:
            worker.terminate()
        super().stop(graceful)
        if worker:
            try:
                worker.wait(_GRACE_SECONDS if graceful else 2)
            except subprocess.TimeoutExpired:
                worker.kill()


class _Gunicorn(BaseApplication):  # type: ignore[misc]
    def __init__(self, listener: socket.socket, workers: int) -> None:
        self._options = {
            "bind": f"fd://{listener.detach()}",
            "workers": workers,
            "worker_class": HttpWorker,
            "threads": _WORK_SLOTS,
            "worker_connections": _connections_within(_raise_descriptor_limit()),
            "sendfile": False,  # It would bypass `ClientSocket.sendall`, and so the limit on stalling.
            "keepalive": 75,  # A model may think for a long time between a turn's two requests.
            "graceful_timeout": _GRACE_SECONDS,
            "preload_app": True,
            "limit_request_line": limits.URL_BYTES,
            "loglevel": "warning",
            "control_socket_disable": True,
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        return import_string(settings.WSGI_APPLICATION)
