"""`sciencediscovery serve`: make the store ready, then run gunicorn."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import django
from gunicorn.app.base import BaseApplication

from cas.errors import Conflict
from sciencediscovery import config
from sciencediscovery.operations import Role


def set_up_server(data_dir: Path) -> None:
    """Start Django with the server's settings, on a store that is ready."""
    os.environ.update(DJANGO_SETTINGS_MODULE="sciencediscovery.settings", SCIENCEDISCOVERY_DATA_DIR=str(data_dir))
    django.setup()
    from sciencediscovery.failures import store_errors
    from sciencediscovery.installation import prepare

    with store_errors():
        prepare(data_dir)


def serve(data_dir: Path, host: str, port: int, *, workers: int, demo: bool, say: Callable[[str], None]) -> None:
    # First, since a port that is taken must not cost the first admin's password.
    listener = _listen(host, port)
    is_everywhere = host in ("0.0.0.0", "::")  # noqa: S104
    name = "127.0.0.1" if is_everywhere else f"[{host}]" if ":" in host else host
    url = f"http://{name}:{listener.getsockname()[1]}"
    if not config.setting("PUBLIC_URL"):
        os.environ.setdefault("SCIENCEDISCOVERY_ALLOWED_HOSTS", "*" if is_everywhere else name)
    set_up_server(data_dir)
    from django.core.wsgi import get_wsgi_application
    from django.db import connections
    from django.urls import get_resolver

    from sciencediscovery.access import accounts

    password = accounts.create_first_admin()
    say(f"Store:    {data_dir}\nBrowser:  {url}/admin/\nAPI docs: {url}/api/docs/")
    say(
        f"Log in as admin with the password {password} (shown only now)."
        if password
        else "Lost the password? Run: sciencediscovery user password NAME"
    )
    if demo:
        project, expires = accounts.get_project(config.DEFAULT_PROJECT), datetime.now(UTC) + timedelta(minutes=10)
        _start_demo(url, accounts.create_token(project, Role.WRITER, name="demo", expires=expires))
    application = get_wsgi_application()
    get_resolver().check()  # Import the views once, before the workers fork.
    connections.close_all()
    _Gunicorn(application, listener, workers).run()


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


class _Gunicorn(BaseApplication):  # type: ignore[misc]
    def __init__(self, application: Any, listener: socket.socket, workers: int) -> None:
        self._application = application
        self._options = {
            "bind": f"fd://{listener.detach()}",
            "workers": workers,
            "worker_class": "gthread",
            "threads": 8,
            "keepalive": 75,  # A model may think for a long time between a turn's two requests.
            "loglevel": "warning",
            "control_socket_disable": True,
        }
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        return self._application
