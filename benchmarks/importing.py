"""Importing transcripts and exporting ATIF, at two sizes ten times apart."""

import json
import sys

import sciencediscovery as sd
from benchmarks.measure import print_table, run_process, scratch
from tests.harness import environment

# In a process of its own, for its peak memory. The store is opened before the clock starts.
TIMED = """
import sys, time
import sciencediscovery as sd
from sciencediscovery.transcripts.atif_export import export_atif
from sciencediscovery.transcripts.importing import import_file

project = sd.connect(sys.argv[1])
project.runs()
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def rollout(number, turns):
    messages = [{"role": "user", "content": f"Task {number}."}]
    for turn in range(turns):
        call = {"id": f"call_{turn}", "type": "function", "function": {"name": "run", "arguments": f'{{"n": {turn}}}'}}
        messages += [
            {"role": "assistant", "content": f"Step {number}.{turn}. " + "thought " * 120, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": f"Output {number}.{turn}. " + "reading " * 120},
        ]
    return {"model": "m", "messages": messages, "reward": number % 2}


def timed(statement, *arguments):
    cost = run_process([sys.executable, "-c", TIMED.format(statement), *arguments], env=environment())
    return float(cost.output), cost.peak_mib


def measured(runs, turns):
    with scratch() as folder:
        store, source = folder / "store", folder / "runs.jsonl"
        source.write_text("\n".join(json.dumps(rollout(number, turns)) for number in range(runs)))
        taken, peak = timed("import_file(project, sys.argv[2])", store, source)
        again, _ = timed("import_file(project, sys.argv[2])", store, source)
        found = sd.connect(store).runs()
        assert [run.turns for run in found] == [turns] * runs
        export, _ = timed("export_atif(project, sys.argv[2], sys.argv[3])", store, found[0].id, folder / "run.json")
        return runs, turns, taken, 1000 * taken / (runs * turns), peak, again, export


def main():
    print_table(
        ("Runs", "Turns each", "Import (s)", "A turn (ms)", "Peak (MiB)", "Again (s)", "Export one (s)"),
        [measured(*size) for size in ((1, 200), (1, 2_000), (100, 2), (1_000, 2))],
    )


if __name__ == "__main__":
    main()
