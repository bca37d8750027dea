"""SQLite and files beside PostgreSQL and S3, all on this machine, and what a turn costs each part of a cluster."""

import hashlib
import os
import statistics
import time
from pathlib import Path
from unittest.mock import patch

import sciencediscovery as sd
from benchmarks import runners, workloads
from benchmarks.measure import peak_mib, print_table, scratch, seconds
from tests.support.harness import Server
from tests.support.helpers import chat_turn
from tests.support.services import Services

TURNS, FILES, UPLOAD_MIB = 160, 2_000, 5 * 1024


def cpu_seconds(pid):
    """Of a process and its children, living or not."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))


def turns_a_second(server, root, count, turns):
    with patch.object(runners, "TURNS", turns):
        return runners.turns_a_second(server, root, count)


def snapshots(server, root):
    project, taken = server.connect("snapshots"), []
    for seed in range(3):
        folder = workloads.small(root / str(seed), files=FILES, folders=50, seed=seed)
        first = seconds(lambda: project.snapshot(folder))  # noqa: B023
        workloads.change_some(folder, seed)
        changed = seconds(lambda: project.snapshot(folder))  # noqa: B023
        tree = project.snapshot(folder)
        taken.append((first, changed, seconds(lambda: project.restore(tree, root / f"back{seed}"))))  # noqa: B023
    return map(statistics.median, zip(*taken, strict=True))


def upload(server, mib):
    """Seconds to send this much, and the peak memory of a server process by then."""
    block, hasher = os.urandom(1 << 20), hashlib.sha256()
    for _ in range(mib):
        hasher.update(block)
    with server.http() as http:
        path, size = f"blobs/data/sha256:{hasher.hexdigest()}", {"Content-Length": str(mib << 20)}
        taken = seconds(lambda: http.put(path, content=(block for _ in range(mib)), headers=size).raise_for_status())
    return taken, peak_mib(server.process.pid)


def measure(data_dir, root):
    with Server(data_dir) as server:
        turns_a_second(server, root / "warm", 8, 16)
        rates = [turns_a_second(server, root / f"r{count}", count, TURNS) for count in (1, 8)]
        times = list(snapshots(server, root))
    with Server(data_dir, "--workers=1") as server:
        return [*rates, *times, upload(server, UPLOAD_MIB // 10)[1], *reversed(upload(server, UPLOAD_MIB))]


def record(project, work):
    exchanges = workloads.exchanges(str(work))
    for _ in range(TURNS // runners.RUN_LENGTH):
        with project.start_run("bench", workspace=work) as run:
            messages = []
            for _ in range(runners.RUN_LENGTH):
                (work / "notes.txt").write_text(str(time.time()))
                chat_turn(run, messages, *next(exchanges))


def locked_seconds(store, work):
    """From taking the project's lock to the end of the transaction, with nobody to wait for."""
    from django.db import connection, transaction

    spans, project = [], sd.connect(store.scratch)

    def watch(execute, statement, *rest):
        if "FROM cas_project p" in statement:
            start = time.perf_counter()
            transaction.on_commit(lambda: spans.append(time.perf_counter() - start))
        return execute(statement, *rest)

    project.backend.run(lambda _caller: connection.execute_wrappers.append(watch))
    record(project, work)
    return sum(spans)


def costs(services, root):
    store = services.new_store(root / "costs")
    sizes = "SELECT count(*), COALESCE(sum(size), 0)::bigint, pg_database_size(current_database()) FROM cas_object"
    with Server(store.scratch) as server:
        project, pids = server.connect(), [part.process.pid for part in (server, services.database, services.bucket)]
        record(project, root / "warm")

        def totals():
            project.search("nitrate")  # Waits for the index, whose work is part of the cost.
            return [*(1000 * cpu_seconds(pid) for pid in pids), *store.query(sizes)[0]]

        before = totals()
        record(project, root / "measured")
        spent = [after - earlier for after, earlier in zip(totals(), before, strict=True)]
    names = ["Server CPU, ms", "PostgreSQL CPU, ms", "S3 server CPU, ms", "New objects", "Bytes in the bucket"]
    names += ["Bytes in the database", "Project locked, ms"]
    spent.append(1000 * locked_seconds(store, root / "locked"))
    print_table(["For each turn", "Cost"], [[name, cost / TURNS] for name, cost in zip(names, spent, strict=True)])


def main():
    with scratch() as root, Services() as services:
        costs(services, root)
        columns = [
            ["Turns a second, 1 runner", "Turns a second, 8 runners", f"First snapshot of {FILES:,} files, s"],
            measure(root / "store", root / "files"),
            measure(services.new_store(root / "scratch").scratch, root / "cluster"),
        ]
        columns[0] += ["Snapshot with 1% changed, s", "Restore, s", "Server's peak after 512 MiB, MiB"]
        columns[0] += ["Server's peak after 5 GiB, MiB", "Upload of 5 GiB, s"]
        print_table(["", "SQLite and files", "PostgreSQL and S3"], zip(*columns, strict=True))
