"""What a long run stores, and how much longer its late turns take than its early ones."""

import statistics
from itertools import islice

import sciencediscovery as sd
from benchmarks.measure import print_table, scratch
from benchmarks.turns import MARKS, WINDOW, our_turns
from tests.support.helpers import stored_files


def measure(name, *, with_tool):
    with scratch() as root:
        runs = [
            our_turns(sd.connect(root / f"store{mark}"), root / f"work{mark}", with_tool=with_tool) for mark in MARKS
        ]
        for mark, turns in zip(MARKS, runs, strict=True):
            sum(islice(turns, mark - WINDOW))
        taken = [[next(turns) for turns in runs] for _ in range(WINDOW)]
        ms = [1000 * statistics.median(column) for column in zip(*taken, strict=True)]
        objects = [sum(stored_files(root / f"store{mark}").values()) / 1e6 for mark in MARKS]
    return [[f"{name}: objects, MB", *objects], [f"{name}: ms", *(f"{one:.1f} ({one / ms[0]:.2f}x)" for one in ms)]]


def main():
    rows = [*measure("A reply", with_tool=False), *measure("A tool call and its result", with_tool=True)]
    print_table(["At turn", *(f"{mark:,}" for mark in MARKS)], rows)
