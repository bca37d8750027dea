"""What a fork writes early and late in a run, and importing a file of many runs."""

import json
import os

import sciencediscovery as sd
from benchmarks.measure import print_table, run_process, scratch, seconds
from tests.support.harness import COMMAND, environment
from tests.support.helpers import chat_turn, stored_files, write_files


def forks(folder):
    project, messages = sd.connect(folder / "store"), []
    with project.start_run("bench", workspace=write_files(folder / "work", {"a.csv": "1"}), run_id="run") as run:
        for _ in range(2_001):
            chat_turn(run, messages, os.urandom(512).hex(), result=os.urandom(512).hex())
    for turn in (20, 2_000):
        before = sum(stored_files(project.data_dir).values())
        taken = seconds(lambda turn=turn: project.fork("run", turn))
        yield turn, sum(stored_files(project.data_dir).values()) - before, taken


def rollout(number):
    messages = [{"role": "user", "content": f"Task {number}."}]
    for turn in range(2):
        call = {"id": f"call_{turn}", "type": "function", "function": {"name": "run", "arguments": f'{{"n": {turn}}}'}}
        messages += [
            {"role": "assistant", "content": f"Step {number}.{turn}. " + "thought " * 120, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": f"Output {number}.{turn}. " + "reading " * 120},
        ]
    return {"model": "m", "messages": messages, "reward": number % 2}


def imported(runs):
    with scratch() as folder:
        (source := folder / "runs.jsonl").write_text("\n".join(json.dumps(rollout(number)) for number in range(runs)))
        (project := sd.connect(folder / "store")).runs()
        first, again = (
            run_process([*COMMAND, "import", source], env=environment(data_dir=project.data_dir)) for _ in range(2)
        )
        assert [run.turns for run in project.runs()] == [2] * runs
        return runs, first.seconds, first.peak_mib, again.seconds


def main():
    print_table(["Runs of two turns in a file", "Import (s)", "Peak (MiB)", "Again (s)"], map(imported, (50, 500)))
    with scratch() as folder:
        early, late = forks(folder)
    print_table(["Fork at turn", "Bytes written", "Seconds"], [early, late])
    ratio = late[1] / early[1]
    print(f"The late fork writes {ratio:.3f} times what the early one does. The target is within 10%.")
    assert abs(ratio - 1) <= 0.1


if __name__ == "__main__":
    main()
