"""A snapshot of 20,000 unchanged files with `trust_stat`, inside a run, beside git with its stat cache."""

import subprocess
import time
from functools import partial

import sciencediscovery as sd
from benchmarks import workloads
from benchmarks.measure import interleaved, print_table, scratch


def main():
    with scratch() as root:
        work = workloads.small(root / "work")
        time.sleep(2.1)  # Until then, neither trusts a new file's times.
        git = f"git --git-dir={root}/git --work-tree={work}"
        subprocess.run(["git", "init", "-q", "--bare", "--object-format=sha256", root / "git"], check=True)
        project = sd.connect(root / "store")
        runs = project.start_run("bench", workspace=work, trust_stat=True), project.start_run("bench")

        def turn(run):
            with run.turn([]):
                pass

        def add():
            subprocess.run(f"{git} add -A && {git} write-tree", shell=True, check=True, stdout=subprocess.DEVNULL)

        add()
        whole, bare, theirs = interleaved([partial(turn, runs[0]), partial(turn, runs[1]), add], 31)
    ours = (whole - bare) / 2  # A turn takes two snapshots.
    print_table(
        ["A whole turn, ms", "One snapshot, ms", "git add -A and write-tree, ms", "git / us"],
        [[whole * 1000, ours * 1000, theirs * 1000, f"{theirs / ours:.2f}x"]],
    )
