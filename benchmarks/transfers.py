"""Bytes to and from a server: one large file beside SHA-256 itself, and many small ones beside MLflow."""

import hashlib
import os
import socket
import statistics
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

from benchmarks import workloads
from benchmarks.measure import PEERS_BIN, peak_mib, print_table, run_process, scratch, seconds
from cas.references import sha256_file
from tests.support.harness import COMMAND, Server, environment

ROUNDS = 3
_LOG_ARTIFACTS = """
import sys, time, mlflow
with mlflow.start_run():
    for folder in sys.stdin:
        start = time.perf_counter()
        mlflow.log_artifacts(folder.strip(), folder.strip().rpartition("/")[2])
        print(time.perf_counter() - start, flush=True)
"""


def large_file(root, server):
    token, chunk, taken, peak = server.token(), os.urandom(1 << 20), [], 0
    for number in range(ROUNDS):
        path = workloads.random_file(root / "large", 1024, number)
        digest, hasher = f"sha256:{sha256_file(path).hash}", hashlib.sha256()
        curl = [
            "curl",
            "-fsS",
            "-o",
            os.devnull,
            "-H",
            f"Authorization: Bearer {token}",
            f"{server.url}/api/v1/projects/default/blobs/data/{digest}",
        ]
        client = {"env": environment(url=server.url, token=token), "stdout": subprocess.DEVNULL}
        os.sync()
        hashing = seconds(lambda: [hasher.update(chunk) for _ in range(1024)])  # noqa: B023
        up, down = run_process([*curl, "-T", path]), run_process(curl)
        put, cat = run_process([*COMMAND, "put", path], **client), run_process([*COMMAND, "cat", digest], **client)
        taken.append([hashing, up.seconds, down.seconds, put.seconds, cat.seconds])
        peak = max(peak, put.peak_mib, cat.peak_mib)
    medians = [statistics.median(column) for column in zip(*taken, strict=True)]
    names = [
        "SHA-256 on one core",
        "PUT",
        "GET, verified by the server",
        "`put`, which hashes first",
        "`cat`, verified at both ends",
    ]
    print_table(
        ["1 GiB", "Seconds", "Of SHA-256's rate"],
        [[name, median, f"{medians[0] / median:.0%}"] for name, median in zip(names, medians, strict=True)],
    )
    print(f"Peak memory: client {peak:.0f} MiB, server {peak_mib(server.process.pid):.0f} MiB a process.\n")


@contextmanager
def mlflow_logger(root):
    """A function that has a running MLflow client send a folder to a running MLflow server, and returns its seconds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = os.environ | {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
    }
    options = {
        "env": variables
        | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"},
        "cwd": root,
        "stderr": subprocess.DEVNULL,
    }
    command = [
        f"{PEERS_BIN}/mlflow",
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=2",
        f"--backend-store-uri=sqlite:///{root}/mlflow.db",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True, **options) as server:
        try:
            for _ in range(600):
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", timeout=60)
                    break
                time.sleep(0.2)
            with subprocess.Popen(
                [f"{PEERS_BIN}/python", "-c", _LOG_ARTIFACTS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                **options,
            ) as client:

                def log(folder):
                    print(folder, file=client.stdin, flush=True)
                    return float(client.stdout.readline())

                yield log
        finally:
            os.killpg(server.pid, 9)


def small_files(root, server):
    project, taken = server.connect("small"), []
    with mlflow_logger(root) as log:
        for number in range(2 * ROUNDS):
            folder = workloads.small(root / f"small{number}", files=1_000, folders=25, seed=number)
            os.sync()
            taken.append((seconds(lambda: project.snapshot(folder)), log(folder)))  # noqa: B023
    ours, theirs = (statistics.median(column) for column in zip(*taken[1:], strict=True))  # The first warms both up.
    print_table(
        ["1,000 small files", "Seconds"],
        [["`project.snapshot`", ours], ["MLflow `log_artifacts`", theirs], ["MLflow / us", f"{theirs / ours:.1f}x"]],
    )


def main():
    with scratch() as root, Server(root / "store") as server:
        large_file(root, server)
        small_files(root, server)
