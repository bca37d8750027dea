"""A filesystem that is small enough to fill."""

import errno
import subprocess
import sys

import pytest

from tests.support.harness import environment
from tests.support.helpers import program


def on_a_small_disk(function, tmp_path):
    """Call `function(disk, work)` in a process that has 24 MiB mounted at `disk`, and return what it prints."""
    disk, work = tmp_path / "disk", tmp_path / "work"
    disk.mkdir()
    work.mkdir()
    isolated = [program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("this user may not create mount namespaces")
    mounted = ["sh", "-c", 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"', disk]
    script = (
        f"import sys, pathlib, {function.__module__} as tests; "
        f"tests.{function.__name__}(*map(pathlib.Path, sys.argv[1:]))"
    )
    command = [*isolated, *mounted, sys.executable, "-c", script, disk, work]
    return subprocess.check_output(command, env=environment(), text=True)


def fill(disk):
    """Take every free byte, as another program might."""
    with open(disk / "ballast", "ab", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(1 << 16))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
