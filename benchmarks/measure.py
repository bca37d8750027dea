"""Timing, memory and tables, for every benchmark."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

PEERS_BIN = Path(__file__).parent.parent / ".venv-peers" / "bin"


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    output: str


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="sciencediscovery-bench-") as folder:
        yield Path(folder)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(works, rounds):
    """The median seconds of each of `works`. Taking turns makes them share whatever else the machine does."""
    taken = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*taken, strict=True)]


def run_process(command, **options):
    """A whole process: its wall time, the peak memory of it or its largest child, and what it printed."""
    with tempfile.NamedTemporaryFile("r") as peak, tempfile.TemporaryFile("w+") as output:
        # Through GNU time, since a child's own peak starts at the size of the process that forked it.
        timed = ["/usr/bin/time", "-f", "%M", "-o", peak.name, *map(os.fspath, command)]
        taken = seconds(lambda: subprocess.run(timed, check=True, **{"stdout": output, **options}))
        output.seek(0)
        return Cost(taken, int(peak.read()) / 1024, output.read())


def peak_mib(pid):
    """The peak memory of a running process or of its largest child."""
    own = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return max([int(own.split()[1]) / 1024, *map(peak_mib, children)])


def print_table(headings, rows):
    """As Markdown, to be pasted into `docs/performance.md`."""
    for row in [headings, ["---"] * len(headings), *rows]:
        print("| " + " | ".join(map(_cell, row)) + " |", flush=True)
    print()


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
