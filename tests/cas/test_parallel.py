"""The one pool behind snapshots, restores, uploads and verify."""

import os
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

import cas
from cas.system import parallel, workers

# It has no `__main__` guard, so a worker that imported it again would print twice.
SCRIPT = """
import os, signal, threading, time
from cas.system import parallel, workers

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
parallel.cores = lambda: 2
print("started", flush=True)
"""
ENDLESS = """
with parallel.pooled(time.sleep, [0.01] * 10_000, size=2, start_worker=workers.{}, ahead=4) as results:
    next(results)
    print(open(f"/proc/self/task/{{os.getpid()}}/children").read(), flush=True)
    for _result in results:
        pass
"""


def start(tmp_path, code):
    (script := tmp_path / "script.py").write_text(SCRIPT + code)
    return subprocess.Popen(
        [sys.executable, script],
        env={**os.environ, "PYTHONPATH": cas.INSTALL_FOLDER},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("start_worker", [None, workers.spawn])
def test_results_come_in_order_and_few_tasks_are_taken_ahead(start_worker):
    tasks = count()
    with parallel.pooled(hex, tasks, size=2, start_worker=start_worker, ahead=4) as results:
        assert [next(results) for _ in range(50)] == [(number, hex(number)) for number in range(50)]
    assert next(tasks) <= 54


@pytest.mark.parametrize("start_worker", [None, workers.spawn])
def test_a_tasks_error_is_raised_in_its_place(start_worker):
    with parallel.pooled(int, ["1", "two", "3"], size=2, start_worker=start_worker, ahead=4) as results:
        assert next(results) == ("1", 1)
        with pytest.raises(ValueError, match="two"):
            next(results)


def test_no_task_is_started_after_one_has_failed():
    started = []

    def fail(task):
        started.append(task)
        time.sleep(0.1)
        raise ValueError(task)

    with parallel.pooled(fail, range(20), size=2, start_worker=None, ahead=20) as results:
        time.sleep(0.3)
        with pytest.raises(ValueError, match="0"):
            next(results)
    assert set(started) <= {0, 1}


def test_a_process_can_fork_again_as_soon_as_a_pool_has_ended(tmp_path):
    code = "print(all(parallel.spread(abs, [1, 2, 3]) and workers.can_fork() for _ in range(60)))"
    assert start(tmp_path, code).communicate() == ("started\nTrue\n", "")


def test_only_a_process_with_one_thread_is_forked(tmp_path):
    code = """
def is_forked():
    return os.getpid() not in parallel.spread(lambda share: os.getpid(), range(8))

print(is_forked())
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
print(is_forked())
"""
    assert start(tmp_path, code).communicate() == ("started\nTrue\nFalse\n", "")


@pytest.mark.parametrize("number", [0, 1, 2, 3, 50])
def test_spread_keeps_the_order_of_any_number_of_shares(tmp_path, number):
    printed, _errors = start(tmp_path, f"print(parallel.spread(hex, range({number})))").communicate()
    assert printed == f"started\n{[hex(share) for share in range(number)]}\n"


def test_a_forked_worker_that_dies_is_an_error(tmp_path):
    _printed, errors = start(tmp_path, "parallel.spread(os._exit, range(8))").communicate()
    assert errors.endswith("ChildProcessError: A worker process was killed\n")


@pytest.mark.parametrize("how", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["kill", "Ctrl-C"])
def test_no_worker_outlives_its_parent_or_imports_its_script(tmp_path, how, ending):
    with start(tmp_path, ENDLESS.format(how)) as parent:
        assert parent.stdout.readline() == "started\n"
        children = [int(pid) for pid in parent.stdout.readline().split()]
        assert len(children) == 2
        if ending == "kill":
            parent.kill()
        else:
            os.killpg(parent.pid, signal.SIGINT)
        printed, errors = parent.communicate(timeout=60)
    assert printed == ""
    assert errors.count("Traceback") == (0 if ending == "kill" else 1)
    deadline = time.monotonic() + 60
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
