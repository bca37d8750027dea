"""Comparing, indexing and searching, on runs and files of one size and of ten times that."""

import random
import shutil
import sys
import uuid
from functools import partial

import sciencediscovery as sd
from benchmarks.measure import interleaved, print_table, run_process, scratch, seconds
from tests.support.harness import COMMAND, Server, environment
from versioning.diffs.lines import diff_text

TURNS = (200, 2_000)
LINES = (20_000, 200_000)


def record(project, name, turns, last_result):
    """Runs that are equal until their last result, but for the ids that a provider makes up."""
    rng, messages = random.Random(0), [{"role": "user", "content": "Survey the lakes."}]
    vocabulary = [f"w{rng.getrandbits(24):x}" for _ in range(20_000)]
    with project.start_run("analyst", run_id=name) as run:
        for number in range(turns):
            with run.turn({"model": "m", "messages": messages}) as turn:
                call = {"id": uuid.uuid4().hex, "type": "function", "function": {"name": "fit", "arguments": "{}"}}
                said = " ".join(["common", *rng.choices(vocabulary, k=60)])
                message = {"role": "assistant", "content": said, "tool_calls": [call]}
                result = last_result if number == turns - 1 else " ".join(rng.choices(vocabulary, k=190))
                turn.model_result({"id": uuid.uuid4().hex, "choices": [{"message": message}]})
                turn.tool_result(call, result)
            messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": result}]


def of_runs(folder, turns):
    store, project = folder / "store", sd.connect(folder / "store")
    recording = seconds(lambda: [record(project, name, turns, f"needle_{name}") for name in "ab"])
    project.backend.store.close()
    database = store / "versioning" / "refs.sqlite"
    shutil.copy(database, folder / "unindexed")
    times = {"Record both runs": recording, "First diff, with nothing indexed": seconds(lambda: project.diff("a", "b"))}
    project.backend.store.close()
    shutil.copy(folder / "unindexed", database)
    times["First search, which indexes both runs"] = seconds(lambda: project.search("needle_a"))
    assert project.diff("a", "b").divergence == turns - 1
    assert (len(project.search("needle_a")), len(project.search("common"))) == (1, 2 * turns)
    with Server(store) as server:
        for interface, client in (("embedded", project), ("REST", server.connect())):
            works = {
                f"diff, {interface}": partial(client.diff, "a", "b"),
                f"search, 1 hit, {interface}": partial(client.search, "needle_a"),
                f"search, first 40 hits, {interface}": partial(client.search, "common", limit=40),
                f"search, a hit in every turn, {interface}": partial(client.search, "common"),
            }
            times |= zip(works, interleaved(list(works.values()), 5), strict=True)
    for words in (["diff", "a", "b"], ["search", "needle_a"]):
        times[f"{words[0]}, command"] = run_process([*COMMAND, *words], env=environment(data_dir=store)).seconds
    return times


def of_text(lines):
    rng = random.Random(0)
    table = [f"{n},{rng.random()}\n" for n in range(lines)]
    few_values = [f"{rng.randrange(4)}\n" for _ in range(lines)]
    cases = {
        "One line in 100 edited": (table, ["edited\n" if n % 100 == 0 else line for n, line in enumerate(table)]),
        "Shuffled": (table, rng.sample(table, lines)),
        "Four distinct lines, shuffled": (few_values, rng.sample(few_values, lines)),
    }
    works = [partial(diff_text, "".join(old), "".join(new)) for old, new in cases.values()]
    return dict(zip(cases, interleaved(works, 3), strict=True))


def report(title, unit, sizes, columns):
    rows = [(name, *(column[name] * 1000 for column in columns)) for name in columns[0]]
    print_table([f"{title} (ms)", *(f"{size:,} {unit}" for size in sizes)], rows)


def main(sizes=TURNS):
    columns = []
    for turns in sizes:
        with scratch() as folder:
            columns.append(of_runs(folder, turns))
    report("Two runs that differ in their last turn", "turns", sizes, columns)
    report("Line diff", "lines", LINES, [of_text(lines) for lines in LINES])


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or TURNS)
