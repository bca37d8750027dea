"""The time and memory of verify and collection on a store of a million objects."""

import json
from pathlib import Path

import sciencediscovery as sd
from benchmarks.measure import print_table, run_process, scratch
from cas.blobs import blob_of
from tests.support.harness import COMMAND, environment
from versioning import records

FILES_IN_A_RECORD = 99


def main(objects=1_000_000):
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
