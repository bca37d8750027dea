"""First snapshot, re-hash, restore and verify against the peers: whole processes, default settings, taking turns."""

import os
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import workloads
from benchmarks.measure import PEERS_BIN, print_table, run_process, scratch
from tests.support.harness import environment
from tests.support.helpers import listing

STEPS = ("first snapshot", "re-hash", "restore", "verify")
RIVALS = ("borg", "restic", "ostree", "git")
_GIT_ADD = "git --work-tree=$WORK add -Af && git write-tree"
_OBJECTSTORE = f"{PEERS_BIN}/python {Path(__file__).parent}/objectstore_peer.py"
_US = Path(sys.executable).parent / "sciencediscovery"
_OSTREE_COMMIT = "ostree --repo=$STORE commit --branch=main --no-xattrs $WORK"

# For each tool: its set-up, which is not timed, and then a command for each step. Restores run inside $OUT.
TOOLS = {
    "us": [
        f"{_US} project create unused",
        f"{_US} snapshot $WORK",
        f"{_US} snapshot $WORK",
        f"{_US} restore $LAST .",
        f"{_US} verify",
    ],
    "borg": [
        "borg init -e none",
        "cd $WORK && borg create --files-cache=disabled ::one .",
        "cd $WORK && borg create --files-cache=disabled ::two .",
        "borg extract ::two",
        "borg check --verify-data",
    ],
    "restic": [
        "restic init",
        "cd $WORK && restic backup --force .",
        "cd $WORK && restic backup --force .",
        "restic restore latest --target .",
        "restic check --read-data",
    ],
    "ostree": [
        "ostree --repo=$STORE init --mode=bare-user-only",
        _OSTREE_COMMIT,
        _OSTREE_COMMIT,
        "ostree --repo=$STORE checkout --user-mode --force-copy --union main .",
        "ostree --repo=$STORE fsck",
    ],
    "git": [
        "git init --bare --object-format=sha256",
        _GIT_ADD,
        f"rm $STORE/index && {_GIT_ADD}",
        "git --work-tree=. checkout-index -a",
        "git fsck --full",
    ],
    "disk-objectstore": [
        f"{_OBJECTSTORE} {verb}"
        for verb in (
            "init $STORE",
            "snapshot $STORE $WORK",
            "snapshot $STORE $WORK",
            "restore $STORE .",
            "verify $STORE",
        )
    ],
}


def run(command, folder, work, last=""):
    store = str(folder / "store")
    variables = environment(data_dir=store) | {
        **dict.fromkeys(("STORE", "BORG_REPO", "RESTIC_REPOSITORY", "GIT_DIR"), store),
        **dict.fromkeys(("BORG_BASE_DIR", "XDG_CACHE_HOME"), str(folder / "cache")),
        "RESTIC_PASSWORD": "benchmark",
        "WORK": str(work),
        "LAST": last,
    }
    os.sync()
    return run_process(["sh", "-c", command], cwd=folder / "out", env=variables, stderr=subprocess.DEVNULL)


def one_round(root, work, tools, costs):
    for tool in tools:
        (root / tool / "out").mkdir(parents=True)
        run(TOOLS[tool][0], root / tool, work)
    printed = defaultdict(str)
    for position, step in enumerate(STEPS, 1):
        if step == "re-hash":
            workloads.change_some(work, root.name)
        for tool in tools:
            costs[step, tool].append(cost := run(TOOLS[tool][position], root / tool, work, printed[tool]))
            printed[tool] = cost.output.strip()[:100]
    assert listing(root / "us/out") == listing(work)


def main(shapes=("small", "real", "large"), tools=tuple(TOOLS), rounds=3):
    rows, ratios = [], []
    with scratch() as root:
        for shape in shapes:
            work, costs = getattr(workloads, shape)(root / shape), defaultdict(list)
            for number in range(rounds):
                one_round(root / f"{shape}{number}", work, tools, costs)
                if shape == "large":  # Deleting many files would slow ext4's next creates.
                    shutil.rmtree(root / f"{shape}{number}")
            for step in STEPS:
                taken = {tool: statistics.median(cost.seconds for cost in costs[step, tool]) for tool in tools}
                ratios.append(min(taken[tool] for tool in tools if tool in RIVALS) / taken["us"])
                rows.append(
                    [
                        f"{step}, {shape}",
                        *taken.values(),
                        f"{ratios[-1]:.2f}x",
                        max(cost.peak_mib for cost in costs[step, "us"]),
                    ]
                )
    print_table(["Seconds", *tools, "Fastest of four / us", "Our peak MiB"], rows)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x")
