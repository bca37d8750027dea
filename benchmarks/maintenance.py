"""Verify against `borg check` and `git fsck`, and the memory of verify and collection on a large store.

`python -m benchmarks.maintenance 1000000` is the full size.
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import sciencediscovery as sd
from benchmarks.measure import interleaved, print_table, run_process, scratch
from cas.blobs import blob_of
from tests.harness import COMMAND, environment
from versioning import records

FILES_IN_A_RECORD = 99


def main(objects=100_000):
    print_table(
        ["Verify of", "sciencediscovery s", "quick s", "borg s", "git s"],
        [compare(20_000, 4096), compare(4, 256 << 20)],
    )
    at_scale(objects)


def compare(count, size):
    with scratch() as folder:
        work, generator = folder / "work", random.Random(1)
        for number in range(count):
            (path := work / str(number // 100) / str(number)).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(generator.randbytes(min(size, 1 << 20)) for _ in range(max(1, size >> 20)))
        sd.connect(folder / "store").snapshot(work)
        variables = environment(data_dir=folder / "store") | {"BORG_BASE_DIR": str(folder / "borg-home")}

        def run(*command):
            subprocess.run(command, env=variables, cwd=folder, check=True, capture_output=True)

        checks = [lambda: run(*COMMAND, "verify"), lambda: run(*COMMAND, "verify", "--quick")]
        if has_borg := shutil.which("borg"):
            run("borg", "init", "--encryption=none", "borg")
            run("borg", "create", "borg::one", "work")
            checks.append(lambda: run("borg", "check", "--verify-data", "borg"))
        git = [
            "git",
            "--git-dir=git",
            "--work-tree=work",
            "-c",
            "user.name=b",
            "-c",
            "user.email=b@example.org",
            "-c",
            "gc.auto=0",
        ]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "one"]):
            run(*git, *arguments)
        *taken, by_git = interleaved([*checks, lambda: run(*git, "fsck", "--full")], 3)
        return [f"{count:,} files of {size:,} bytes", *taken, *([] if has_borg else ["not installed"]), by_git]


def at_scale(objects):
    with scratch() as folder:
        project = sd.connect(folder)
        project.backend.run(lambda caller: fill(caller.project, objects))
        rows = []
        for verb, key, expected in [
            ("verify", "checked", objects),
            ("verify --quick", "checked", objects),
            ("gc --dry-run", "objects", objects // 2),
            ("gc", "objects", objects // 2),
            ("verify", "checked", objects // 2),
        ]:
            cost = run_process([*COMMAND, *verb.split(), "--json"], env=environment(data_dir=folder))
            assert json.loads(cost.output)[key] == expected, cost.output
            rows.append([verb, f"{key} {expected:,}", cost.seconds, cost.peak_mib])
        print_table([f"{objects:,} objects, half of them garbage", "Result", "Seconds", "Peak MiB of a process"], rows)


def fill(project, objects):
    """Real files and rows, without the syncs. Every second record is pinned, and no lease is left."""
    from django.db import transaction

    from cas import holdings
    from cas.models import Holding
    from cas.objects import current_store

    store, groups = current_store(), objects // (FILES_IN_A_RECORD + 1)
    for first in range(0, groups, 200):
        with transaction.atomic():
            for group in range(first, min(first + 200, groups)):
                blobs = [blob_of(f"{group} {number}".encode(), "data") for number in range(FILES_IN_A_RECORD)]
                blobs.append(record := records.encode("Group", group, [blob.ref for blob in blobs]))
                for blob in blobs:
                    Path(store.path(blob.ref)).write_bytes(blob.content)
                ids = holdings.admit(project, blobs)
                holdings.pin([ids[record.ref]] * (group % 2))
    Holding.objects.update(leased_until=0)


if __name__ == "__main__":
    at_scale(int(sys.argv[1])) if sys.argv[1:] else main()
