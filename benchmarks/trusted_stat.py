"""A snapshot of 20,000 unchanged files with `trust_stat`, inside a run, beside git with its stat cache."""

import subprocess
import time

import sciencediscovery as sd
from benchmarks import workloads
from benchmarks.measure import interleaved, print_table, scratch


def main():
    with scratch() as root:
        work = workloads.small(root / "work")
        time.sleep(2.1)  # Until then, neither trusts a new file's times.
        git = f"git --git-dir={root}/git --work-tree={work}"
        subprocess.run(["git", "init", "-q", "--bare", "--object-format=sha256", root / "git"], check=True)
        run = sd.connect(root / "store").start_run(agent="bench", workspace=work, trust_stat=True)

        def turn():
            with run.turn([]):
                pass

        def add():
            subprocess.run(f"{git} add -A && {git} write-tree", shell=True, check=True, stdout=subprocess.DEVNULL)

        add()
        ours, theirs = interleaved([turn, add], 15)
    # A turn takes two snapshots, so half of it is one snapshot and its commit.
    print_table(
        ["Half a turn, ms", "git add -A and write-tree, ms", "git / us"],
        [[ours * 500, theirs * 1000, f"{2 * theirs / ours:.2f}x"]],
    )
