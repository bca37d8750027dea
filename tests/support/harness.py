"""Real servers and real command lines, for tests and benchmarks."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

import sciencediscovery as sd
from sciencediscovery import config
from sciencediscovery.store.opening import Store

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "sciencediscovery"]


# A process has one environment, and a test run has many stores. So the scratch folder of each store in PostgreSQL
# and S3 stands for its two variables, in this process and in those that the harness starts.
SHARED_STORES = {}


def _database_settings(data_dir, from_environment=config.database_settings):
    store = SHARED_STORES.get(data_dir)
    return config.shared_settings(**store.variables) if store else from_environment(data_dir)


config.database_settings = _database_settings


def environment(**variables):
    """For a child process: this checkout's code, and none of the developer's own settings."""
    if store := SHARED_STORES.get(Path(variables.get("data_dir", ""))):
        variables = store.variables | variables
    ignored = ("SCIENCEDISCOVERY_", "DJANGO_", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    return (
        kept
        | {"PYTHONPATH": str(ROOT)}
        | {f"SCIENCEDISCOVERY_{name.upper()}": str(value) for name, value in variables.items()}
    )


class Cli:
    """The command, with `SCIENCEDISCOVERY_*` variables given in lower case."""

    def __init__(self, **variables):
        self.environment = environment(**variables)

    def __call__(self, *arguments, status=0, text=True, **options):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            env=self.environment,
            capture_output=True,
            text=text,
            check=False,
            **options,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in str(done.stderr), done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


class Server:
    """`sciencediscovery serve` on a free loopback port."""

    url_pattern = r"Browser: +(\S+)/admin/"

    def __init__(self, data_dir, *options, bind="127.0.0.1:0", **variables):
        self.data_dir = Path(data_dir)
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            self.command(bind, options),
            env=environment(data_dir=data_dir, **variables),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.url = self.wait_for(self.url_pattern)[1]
        httpx.get(f"{self.url}/healthz", timeout=60).raise_for_status()
        self.store = Store(self.data_dir)

    def command(self, bind, options):
        return [*COMMAND, "serve", "--bind", bind, *options]

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern, seconds=60):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.output)):
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)
        return found

    def token(self, project="default", role="maintainer", **options):
        """A token, for a project that is created if need be. `role="operator"` has no project."""
        from cas.models import Project
        from sciencediscovery.access.accounts import create_token
        from sciencediscovery.protocol import Role

        def create():
            owner = None if role == "operator" else Project.objects.get_or_create(name=project)[0]
            return create_token(owner, Role(role), **options)

        return self.store.run(create)

    def connect(self, project="default", role="maintainer"):
        return sd.connect(self.url, token=self.token(project, role))

    def http(self, project="default", role="maintainer"):
        """A plain HTTP client for the project's routes."""
        headers = {"Authorization": f"Bearer {self.token(project, role)}"}
        return httpx.Client(base_url=f"{self.url}/api/v1/projects/{project}/", headers=headers, timeout=120)

    def kill(self):
        """SIGKILL, for the server and everything that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self.kill()
