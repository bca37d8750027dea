"""`sciencediscovery serve`: make the store ready, then run gunicorn and the job worker."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import django
from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter

import cas
from cas import limits
from cas.errors import Conflict
from sciencediscovery import config
from sciencediscovery.protocol import Role
from sciencediscovery.server import logs

# How long requests and jobs get to finish after SIGTERM.
_GRACE_SECONDS = 30


def set_up_server(data_dir: Path) -> None:
    """Start Django with the server's settings, on a store that is ready."""
    os.environ.update(DJANGO_SETTINGS_MODULE="sciencediscovery.settings", SCIENCEDISCOVERY_DATA_DIR=str(data_dir))
    django.setup()
    logs.protect("django", "sciencediscovery")
    from cas.db.errors import store_errors
    from sciencediscovery.store.setup import prepare

    with store_errors():
        prepare(data_dir)


def serve(
    data_dir: Path, host: str, port: int, *, workers: int, demo: bool, verify_every: float, say: Callable[[str], None]
) -> None:
    # First, since a port that is taken must not cost the first admin's password.
    listener = _listen(host, port)
    is_everywhere = host in ("0.0.0.0", "::")  # noqa: S104
    name = "127.0.0.1" if is_everywhere else f"[{host}]" if ":" in host else host
    url = f"http://{name}:{listener.getsockname()[1]}"
    if not config.setting("PUBLIC_URL"):
        os.environ.setdefault("SCIENCEDISCOVERY_ALLOWED_HOSTS", "*" if is_everywhere else name)
    set_up_server(data_dir)
    from django.db import connections
    from django.urls import get_resolver

    from cas.db.errors import store_errors
    from sciencediscovery.access import accounts
    from sciencediscovery.store.setup import alone

    with store_errors(), alone(data_dir):
        password = accounts.create_first_admin()
    say(f"Store:    {config.setting('S3_URL') or data_dir}\nBrowser:  {url}/admin/\nAPI docs: {url}/api/docs/")
    say(
        f"Log in as admin with the password {password} (shown only now)."
        if password
        else "Lost the password? Run: sciencediscovery user password NAME"
    )
    if demo:
        project, expires = accounts.get_project(config.DEFAULT_PROJECT), datetime.now(UTC) + timedelta(minutes=10)
        _start_demo(url, accounts.create_token(project, Role.WRITER, name="demo", expires=expires))
    # Where each process keeps its counters. The library reads this variable when it is first imported.
    counters = os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="sciencediscovery-metrics-")
    from sciencediscovery.server.metrics import MeasuredHandler

    application = MeasuredHandler()
    get_resolver().check()  # Import the views once, before the workers fork.
    connections.close_all()
    command = [
        sys.executable,
        "-P",
        "-m",
        "sciencediscovery",
        "worker",
        f"--verify-every={verify_every}",
        "--supervised",
    ]
    _Supervisor(_Gunicorn(application, listener, workers, counters), command).run()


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


def _start_demo(url: str, token: str) -> None:
    """As any runner would: another process, with a URL and a token."""
    environment = os.environ | {
        "SCIENCEDISCOVERY_URL": url,
        "SCIENCEDISCOVERY_TOKEN": token,
        "SCIENCEDISCOVERY_PROJECT": "",
    }
    subprocess.Popen([sys.executable, "-m", "sciencediscovery.demo"], env=environment)


class _Supervisor(Arbiter):  # type: ignore[misc]
    """gunicorn's master process, which also keeps one job worker running."""

    def __init__(self, application: BaseApplication, command: list[str]) -> None:
        super().__init__(application)
        logs.protect("gunicorn.error")
        self._command = command
        self._job_worker: subprocess.Popen[bytes] | None = None
        self._not_before = 0.0

    def manage_workers(self) -> None:
        super().manage_workers()
        if (not self._job_worker or self._job_worker.poll() is not None) and time.monotonic() > self._not_before:
            if self._job_worker:
                self.log.warning("The job worker %s has died. Starting another.", self._job_worker.pid)
            # This very code, and nothing of the same name from the current directory.
            folders = filter(None, [cas.INSTALL_FOLDER, os.environ.get("PYTHONPATH")])
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
            self._job_worker = subprocess.Popen(self._command, env=environment)  # noqa: S603
            self._not_before = time.monotonic() + 2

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
    def __init__(self, application: Any, listener: socket.socket, workers: int, counters: str) -> None:
        self._application = application
        self._options = {
            "bind": f"fd://{listener.detach()}",
            "workers": workers,
            "worker_class": "gthread",
            "threads": 8,
            "keepalive": 75,  # A model may think for a long time between a turn's two requests.
            "graceful_timeout": _GRACE_SECONDS,
            "on_exit": lambda _arbiter: shutil.rmtree(counters, ignore_errors=True),
            "limit_request_line": limits.URL_BYTES,
            "loglevel": "warning",
            "control_socket_disable": True,
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        return self._application
