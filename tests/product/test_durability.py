"""What is acknowledged survives: kills, full disks, and the order of system calls that a power cut would test."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest

import sciencediscovery as sd
from cas.db.sqlite import reserve
from tests.support.disks import on_a_small_disk
from tests.support.harness import Server, environment
from tests.support.helpers import chat_turn, program, write_files

# Forks on request, so that each victim starts in milliseconds with everything imported.
NURSERY = """
import os, sys, tempfile, traceback
import sciencediscovery as sd
from tests.support.helpers import chat_turn, write_files

def write():
    project, work = sd.connect(retry_seconds=0), tempfile.mkdtemp(dir=sys.argv[1])
    run = project.resume("run", workspace=work)
    while True:
        write_files(work, {f"f{run.turns % 5}": os.urandom(5000)})
        turn = chat_turn(run, [], str(run.turns), os.urandom(600).hex())
        print("turn", turn.index, turn.step.digest, flush=True)

def collect():
    project = sd.connect()
    while True:
        litter = project.put(os.urandom(9))
        project.unpin(project.put_record("Litter", litter)), project.unpin(litter)
        print("collecting", flush=True)
        project.gc(ignore_leases=True)

sd.connect().runs()
for line in sys.stdin:
    if pid := os.fork():
        os.waitpid(pid, 0)
        print("ended", flush=True)
        continue
    print(os.getpid(), flush=True)
    try:
        globals()[line.strip()]()
    except sd.Error as error:
        print("refused", error.code, flush=True)
    except BaseException:
        traceback.print_exc(file=sys.stdout)
    os._exit(0)
"""


class Nursery(subprocess.Popen):
    def __init__(self, folder, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        super().__init__([sys.executable, "-c", NURSERY, folder], env=environment(**variables), **pipes)

    def begin(self, task):
        """Start a victim, and wait until it has done something: work resumes with no manual step."""
        print(task, file=self.stdin)
        self.victim, self.first = int(self.stdout.readline()), self.stdout.readline()
        assert self.first.startswith(("turn", "collecting")), self.first

    def end(self):
        """The step digest of each turn that the victim saw acknowledged."""
        lines = [self.first, *iter(self.stdout.readline, "ended\n")]
        assert all(line.startswith(("turn", "collecting", "refused SERVER_UNREACHABLE")) for line in lines), lines
        return {int(turn): digest for line in lines for turn, digest in re.findall(r"turn (\d+) (\S+)\n", line)}


def check(project, acknowledged):
    steps = [turn.step for turn in project.log("run")]
    assert all(steps[turn].digest == digest for turn, digest in acknowledged.items())
    assert len(steps) - 1 - max(acknowledged) in (0, 1)  # The old head, or the new one whose reply was not heard.
    assert project.get_run("run").head == project.resolve("trajectories/run/head") == steps[-1]
    assert not project.verify(everything=True).damaged


def test_killed_writers_and_collectors_lose_nothing(local, data_dir, tmp_path, scale):
    generator, acknowledged = random.Random(5), {}
    local.start_run("a", run_id="run")
    with Nursery(tmp_path, data_dir=data_dir) as writer, Nursery(tmp_path, data_dir=data_dir) as collector:
        for _ in range(scale(6, 85)):  # Two kills in each round.
            collector.begin("collect")
            writer.begin("write")
            for nursery in generator.sample([writer, collector], 2):
                time.sleep(generator.uniform(0, 0.03))
                os.kill(nursery.victim, signal.SIGKILL)
            collector.end()
            acknowledged |= writer.end()
            check(local, acknowledged)
    local.gc(ignore_leases=True)
    check(local, acknowledged)
    assert not list(data_dir.rglob("*.tmp"))


def test_a_killed_server_loses_nothing(local, data_dir, tmp_path, scale):
    generator, acknowledged = random.Random(6), {}
    local.start_run("a", run_id="run")
    server = Server(data_dir)
    try:
        with Nursery(tmp_path, url=server.url, token=server.token()) as writer:
            for _ in range(scale(2, 30)):
                writer.begin("write")
                time.sleep(generator.uniform(0, 0.05))
                server.kill()
                acknowledged |= writer.end()
                check(local, acknowledged)
                server = Server(data_dir, bind=urlsplit(server.url).netloc)
    finally:
        server.kill()


@pytest.mark.parametrize("files", [2, 1000], ids=["a sync for each file", "one sync for all"])
def test_bytes_are_synced_then_linked_then_their_folder_synced_then_the_row_committed(data_dir, work, tmp_path, files):
    write_files(work, {f"{number}": f"content {number}" for number in range(files)})
    trace = [
        program("strace"),
        "-f",
        "-y",
        "-qq",
        "-s0",
        "-o",
        tmp_path / "trace",
        "-e",
        "trace=write,pwrite64,fsync,fdatasync,syncfs,link,linkat",
    ]
    subprocess.run(
        [*trace, sys.executable, "-m", "sciencediscovery", "snapshot", work],
        env=environment(data_dir=data_dir),
        check=True,
    )

    written, unsynced, unsynced_folders, linked, commits = set(), set(), set(), 0, 0
    for call, arguments in re.findall(r"^\d+ +(\w+)\((.*)", (tmp_path / "trace").read_text(), re.MULTILINE):
        path, *others = re.findall(r'[<"](/[^>"]+)', re.sub(r"AT_FDCWD<[^>]*>", "", arguments)) or [""]
        if call == "write" and path.endswith(".tmp"):
            written.add(path), unsynced.add(path)
        elif call == "syncfs":
            unsynced.clear()
        elif call.startswith("link"):
            assert path in written - unsynced
            unsynced_folders.add(os.path.dirname(others[0]))
            linked += 1
        elif call.endswith("sync") and path.endswith("-wal"):
            assert not unsynced_folders
            commits += linked == files + 2
        elif call.endswith("sync"):
            unsynced.discard(path), unsynced_folders.discard(path)
    assert (linked, commits > 0) == (files + 2, True)


def on_a_full_disk(folder, work):
    reserve.HEADROOM = 0  # So that writes begin, and meet the full disk part-way.
    project = sd.connect(f"{folder}/store")
    run = project.start_run("a", run_id="run")
    acts = {
        "put": lambda: project.put(os.urandom(20_000)),
        "snapshot": lambda: project.snapshot(write_files(work, {"f": os.urandom(20_000)})),
        "commit": lambda: chat_turn(project.resume(run.id), [], result=os.urandom(9_000).hex()),
    }
    for name, act in acts.items():
        for spare in range(0, 150_000, 12_000):  # So that it is now the bytes that do not fit, and now the rows.
            free = os.statvfs(folder)
            with open(f"{folder}/ballast", "wb") as ballast:
                ballast.write(bytes(free.f_bavail * free.f_frsize - spare))
            try:
                act()
            except sd.Error as error:
                print(name, error.code)
            os.unlink(f"{folder}/ballast")
            act()
    print("damaged", len(project.verify().damaged))


def test_a_full_disk_is_a_clear_error_and_the_store_verifies(tmp_path):
    printed = on_a_small_disk(on_a_full_disk, tmp_path)
    assert set(printed.splitlines()) == {"put DISK_FULL", "snapshot DISK_FULL", "commit DISK_FULL", "damaged 0"}
