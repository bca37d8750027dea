"""Windows and macOS, as far as a process on Linux can pretend to be one of them."""

import re
import subprocess
import sys

import pytest

from tests.support.harness import environment
from tests.support.helpers import listing, stored_files, write_files

# Other people's libraries are imported first, since they are built for Linux.
WINDOWS = """
import runpy, sys, langgraph.checkpoint.base
sys.platform = "win32"
sys.modules["fcntl"] = sys.modules["resource"] = None
"""

# It prints each call that matters for durability.
MACOS = """
import asyncio, ctypes, errno, fcntl, os, resource, ssl, subprocess, sys, sysconfig, uuid, zoneinfo
sysconfig.get_config_vars()
sys.platform = "darwin"
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
del os.posix_fadvise, os.sched_getaffinity, resource.RUSAGE_THREAD
fcntl.F_FULLFSYNC = 51

def flush(fd, command):
    assert command == fcntl.F_FULLFSYNC
    os.write(1, b"flush ")
    if code := os.environ.get("FLUSH_ERROR"):
        raise OSError(getattr(errno, code), code)

def printing(name, call):
    return lambda *arguments: (call(*arguments), os.write(1, name))[0]

import sciencediscovery as sd
project = sd.connect()
project.runs()
fcntl.fcntl, os.fsync, os.link = flush, printing(b"fsync ", os.fsync), printing(b"link ", os.link)
"""


def run_python(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("arguments", [["--help"], ["runs", "--url", "http://127.0.0.1:1"]])
def test_on_windows_the_command_says_in_one_line_to_use_wsl(arguments):
    done = run_python(WINDOWS + "runpy.run_module('sciencediscovery')", *arguments, **environment())
    [line] = done.stderr.splitlines()
    assert "WSL" in line
    assert done.returncode == 1


@pytest.mark.parametrize("code", ["from sciencediscovery import connect", "import sciencediscovery.langgraph"])
def test_on_windows_the_sdk_raises_an_import_error_that_says_to_use_wsl(code):
    done = run_python(WINDOWS + code, **environment())
    assert re.fullmatch("ImportError: .*WSL.*", done.stderr.splitlines()[-1])


@pytest.mark.local_files
def test_on_macos_the_drive_is_flushed_once_for_the_files_and_again_for_their_links(data_dir, work):
    write_files(work, {str(number): f"content {number}" for number in range(20)})
    done = run_python(MACOS + "project.snapshot(sys.argv[1])", work, **environment(data_dir=data_dir))
    assert re.search(r"(fsync ){22}flush (link ){22}(fsync flush ){2}$", done.stdout), done.stdout + done.stderr


@pytest.mark.local_files
def test_sqlite_is_told_to_flush_the_drive(orm):
    from cas.db import sql

    assert list(sql.query("PRAGMA fullfsync")) == [(1,)]


@pytest.mark.local_files
@pytest.mark.parametrize(("error", "stored"), [("ENOTSUP", True), ("EIO", False)])
def test_on_macos_a_failed_flush_fails_the_write_unless_there_is_no_drive(local, error, stored):
    done = run_python(MACOS + "project.put(b'x')", FLUSH_ERROR=error, **environment(data_dir=local.data_dir))
    assert "flush" in done.stdout
    assert (done.returncode == 0) == stored
    assert len(stored_files(local.data_dir)) == int(stored)


@pytest.mark.local_files
def test_a_large_snapshot_and_its_restore_fit_the_256_descriptors_of_macos(data_dir, work, tmp_path):
    write_files(work, {f"{number % 30}/{number}": f"content {number}" for number in range(9000)})
    code = "os.cpu_count = lambda: 10; project.restore(project.snapshot(sys.argv[1]), sys.argv[2])"
    done = run_python(MACOS + code, work, tmp_path / "back", **environment(data_dir=data_dir))
    assert done.returncode == 0, done.stderr
    assert listing(tmp_path / "back") == listing(work)
