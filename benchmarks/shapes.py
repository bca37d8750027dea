"""Every feature through every interface, on awkward shapes of run, at a tenth of each shape's size and at all of it.

`python -m benchmarks.shapes [SHAPE | INTERFACE]...` runs a part. Name an interface to have it on every shape.
"""

import json
import logging
import os
import random
import shutil
import sqlite3
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from subprocess import DEVNULL

import django

import sciencediscovery as sd
from benchmarks.measure import peak_mib, print_table, run_process, scratch, seconds
from benchmarks.workloads import text
from tests.support.harness import COMMAND, Server, environment
from tests.support.helpers import chat_turn, write_files
from versioning.refnames import run_start


def flat(size, work):
    """One file in ten has content of its own."""
    write_files(work, {f"f{n}.csv": f"{n // 10},0.25\n" for n in range(size)})
    return lambda run, messages: edit(run, messages, "f0.csv")


def deep(size, work):
    for depth in range(size):
        write_files(work, {"d/" * (depth + 1) + "f.csv": f"{depth},0.25\n"})
    return lambda run, messages: edit(run, messages, "d/" * size + "f.csv")


def output(size, _work):
    lines = [text(random.Random(n), 90) for n in range(1_000)]

    def play(run, messages):
        chat_turn(run, messages, result="".join(f"{n:08} {lines[n % 1_000]}\n" for n in range(size * 10_000)))
        edit(run, messages, "f.csv")

    return play


def window(size, _work):
    """The model sees the task and the last 40 messages."""
    generator = random.Random(1)

    def play(run, messages):
        for _ in range(size):
            chat_turn(run, messages, text(generator, 500), result=text(generator, 1_500))
            del messages[1:-40]
        edit(run, messages, "f.csv")

    return play


def subagents(size, _work):
    """One more with each turn."""

    def play(run, messages):
        for number in range(size):
            with run.subagent(f"worker-{number}") as child:
                chat_turn(child, [{"role": "user", "content": f"Part {number}."}], result=f"Done {number}.")
            chat_turn(run, messages, result=f"Got {number}.")
        edit(run, messages, "f.csv")

    return play


def lineage(size, _work):
    """Each version is made from the one before."""

    def play(run, messages):
        made = []
        for number in range(size):
            made = [run.project.artifacts.declare("result.csv", content=str(number), inputs=made, run=run.id)]
        edit(run, messages, "f.csv", inputs=made)

    return play


def edit(run, messages, path, **options):
    """How every shape ends: with two turns that change a file."""
    for said in ("First.", "Needle."):
        with run.turn({"model": "m", "messages": messages}) as turn:
            write_files(run.workspace, {path: said})
            turn.model_result({"role": "assistant", "content": said})
            if said == "Needle.":
                turn.declare_artifact(path, name="result.csv", **options)
        messages.append({"role": "assistant", "content": said})


SHAPES = {
    flat: (100_000, "files in a folder"),
    deep: (500, "folders deep"),
    output: (50, "MB of tool output"),
    window: (300, "turns, sliding window"),
    subagents: (200, "subagents"),
    lineage: (400, "versions in a chain"),
}


def through_sdk(project, far, work, folder, play):
    """Each feature with the work that it times, in an order in which each finds what it needs."""

    def record():
        with project.start_run("bench", workspace=work, run_id="run") as run:
            play(run, [{"role": "user", "content": "Go."}])

    def fork():
        with project.fork("run", -2, workspace=folder / "fork", fork_id="fork") as branch:
            chat_turn(branch, branch.messages, "Another way.")

    yield "record", record
    yield "read the last turn", lambda: project.read_turn("run", -1).model_input
    yield "fork, and a turn", fork
    yield "first search", lambda: project.search("needle")[0]
    yield "diff", lambda: project.diff("run", "fork")
    yield "exec", lambda: project.execute("echo 1 > new.csv", workspace=folder / "fork")
    yield "lineage", lambda: project.artifacts.lineage("result.csv")
    yield "bundle export", lambda: project.export_bundle("result.csv", folder / "bundle.zip", with_inputs=True)
    yield "bundle import", lambda: far.import_bundle(folder / "bundle.zip")
    yield "OCI export", lambda: project.export_run("run", folder / "run.tar")
    yield "OCI import", lambda: far.import_path(folder / "run.tar")
    yield "ATIF export", lambda: project.export_run("run", folder / "run.json", format="atif")
    yield "ATIF import", lambda: far.import_path(folder / "run.json")
    yield "resume", lambda: project.resume("fork").finish()
    yield "verify", project.verify


def python(folder, play):
    project, far = sd.connect(folder / "store"), sd.connect(folder / "far")
    project.runs(), far.runs()
    for feature, work in through_sdk(project, far, folder / "work", folder, play):
        yield feature, *cost(work)
    yield "delete and collect", *cost(lambda: (far.delete_project("default"), far.gc(ignore_leases=True)))


def rest(folder, play):
    with Server(folder / "served", "--workers", "1") as server, server.http() as http:
        project, pid = server.connect(), server.process.pid
        for feature, work in through_sdk(project, server.connect("far"), folder / "work", folder / "rest", play):
            yield feature, *cost(work, pid)
        request, epoch = project.read_turn("run", -1).model_input, project.resume("run").recorder.epoch
        body = {"request": request, "reply": "Ok.", "files": {"new.csv": "1"}, "epoch": epoch}
        yield "plain-JSON turn", *cost(lambda: http.post("runs/run/turns", json=body).raise_for_status(), pid)


def command(folder, _play):
    """On the store that `python` left. Each includes the start of its process."""
    last = sd.connect(folder / "store").get_run("run").turns - 1
    for feature, store, *words in [
        ("read the last turn", "store", "show", "run"),
        ("log", "store", "log", "run"),
        ("fork", "store", "fork", f"run@{last}", "fork-2"),
        ("search", "store", "search", "needle"),
        ("diff", "store", "diff", "run", "fork"),
        ("lineage", "store", "artifact", "lineage", "result.csv"),
        ("OCI export", "store", "export", "run", "again.tar"),
        ("OCI import", "far", "import", "again.tar"),
        ("backup", "store", "backup", "copy"),
        ("adopt", as_the_original_wrote_it(folder), "adopt"),
    ]:
        variables = environment(data_dir=folder / store)
        yield feature, *run_process([*COMMAND, *words], env=variables, cwd=folder, stderr=DEVNULL)[:2]


def as_the_original_wrote_it(folder):
    """The same objects, under the original system's tables and names."""
    project, root = sd.connect(folder / "store"), folder / "original" / "versioning"
    for pool in ("data", "agent-state"):
        shutil.copytree(project.data_dir / "versioning" / pool, root / pool, copy_function=os.link)
    with closing(sqlite3.connect(root / "refs.sqlite")) as database, database:
        database.execute("CREATE TABLE live_refs (name TEXT PRIMARY KEY, target TEXT)")
        database.execute("CREATE TABLE history_refs (id INTEGER PRIMARY KEY, name TEXT, target TEXT)")
        database.execute("CREATE INDEX history_by_name ON history_refs (name, id)")
        for run in reversed(project.runs()):
            steps = [(f"agents/{run.id}/head", turn.step) for turn in project.log(run.id)[run.first_turn :]]
            moves = [(name, json.dumps(ref.to_json())) for name, ref in [(run_start(run.id), run.start), *steps]]
            database.executemany("INSERT INTO history_refs (name, target) VALUES (?, ?)", moves)
    return root.parent


def page(folder, _play):
    """On the store that `python` left. The second visit counts, since the first compiles templates."""
    from sciencediscovery.web.pages.links import to
    from tests.support.browsing import logged_in

    project = sd.connect(folder / "store")
    last, version = project.get_run("run").turns - 1, project.artifacts.get("result.csv")
    head = project.read_turn("run", last).ref
    with project.backend.store.connected():
        client = logged_in()
        for feature, url in {
            "timeline": to("run", "default", "run"),
            "first turn": to("turn", "default", "run", 0),
            "last turn": to("turn", "default", "run", last),
            "model input": to("input", "default", "run", last),
            "files": to("files", "default", f"run@{last}"),
            "file history": to("file-history", "default", "run", version.source_path),
            "closure": to("closure", "default", head.pool, head.digest),
            "compare": to("compare", "default", a="run", b="fork"),
            "search": to("search", "default", q="nitrate"),
            "artifact": to("artifact", "default", version.version_id),
        }.items():
            assert client.get(url).status_code == 200, url
            yield feature, *cost(lambda url=url: client.get(url).getvalue())


# Where a run without arguments uses each interface, so as to end within minutes.
USUAL = {python: SHAPES, rest: (output, window), command: (window,), page: SHAPES}


def cost(work, *servers):
    """Seconds, and the peak memory meanwhile of this process or of a server."""
    for pid in (os.getpid(), *servers):
        forget_peak(pid)
    return seconds(work), max(map(peak_mib, (os.getpid(), *servers)))


def forget_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        forget_peak(child)


def measure(shape, size, interfaces):
    costs = {}
    with scratch() as folder:
        os.environ.update(DJANGO_SETTINGS_MODULE="sciencediscovery.settings", SCIENCEDISCOVERY_DATA_DIR=str(folder))
        django.setup()  # With the pages, which the SDK alone leaves out.
        logging.disable(logging.INFO)
        play = shape(size, folder / "work")
        for interface in interfaces:
            for feature, *found in interface(folder, play):
                costs[interface.__name__, feature] = found
    return costs


def main(names=()):
    shapes = [shape for shape in SHAPES if shape.__name__ in names] or list(SHAPES)
    chosen = [interface for interface in USUAL if interface.__name__ in names]
    columns = []
    for shape in shapes:
        interfaces = dict.fromkeys([python, *(chosen or (one for one in USUAL if shape in USUAL[one]))])
        # A process for each, so that none inherits another's memory.
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            size = SHAPES[shape][0]
            small, large = (pool.submit(measure, shape, n, [*interfaces]).result() for n in (size // 10, size))
        columns.append(
            {key: f"{taken:.2f}, {taken / small[key][0]:.1f}x, {peak:.0f}" for key, (taken, peak) in large.items()}
        )
    print("Each cell: seconds, their ratio to those at a tenth of the size, and peak MiB.\n")
    keys = dict.fromkeys(key for column in sorted(columns, key=len, reverse=True) for key in column)
    print_table(
        ["Interface", "Feature", *("{:,} {}".format(*SHAPES[shape]) for shape in shapes)],
        [[*key, *(column.get(key, "") for column in columns)] for key in keys],
    )


if __name__ == "__main__":
    main(sys.argv[1:])
