"""Export, import and backup at two sizes, and what a fork writes early and late in a run."""

import os

import sciencediscovery as sd
from benchmarks.measure import print_table, run_process, scratch, seconds
from tests.harness import COMMAND, Server, environment
from tests.helpers import chat_turn, stored_files, write_files


def record(folder, *, turns=1, files=0, megabytes=0):
    write_files(work := folder / "work", {f"{n % 100}/{n}.csv": os.urandom(500).hex() for n in range(files)})
    write_files(work, {"readings.bin": b""})
    with open(work / "readings.bin", "wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(megabytes))
    project = sd.connect(folder / "store")
    with project.start_run("bench", workspace=work, run_id="run") as run:
        messages = []
        for _ in range(turns):
            chat_turn(run, messages, os.urandom(512).hex(), result=os.urandom(512).hex())
    return project


def transfer(folder):
    def verb(*arguments, **variables):
        return run_process([*COMMAND, *arguments], env=environment(**variables))

    sd.connect(folder / "far").runs()
    costs = [
        verb("export", "run", folder / "run.tar", data_dir=folder / "store"),
        verb("import", folder / "run.tar", data_dir=folder / "far"),
        verb("backup", folder / "copy", data_dir=folder / "store"),
        verb("backup", folder / "copy", data_dir=folder / "store"),
    ]
    with Server(folder / "far", "--workers", "1") as server, server.http("other") as http:
        with open(folder / "run.tar", "rb") as archive:
            posted = seconds(lambda: http.post("imports/oci", content=archive).raise_for_status())
        remote = verb("export", "run", folder / "again.tar", url=server.url, token=server.token("other"))
    return [*(f"{cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB" for cost in [*costs, remote]), f"{posted:.1f} s"]


def fork_bytes(project, turn):
    before = sum(stored_files(project.data_dir).values())
    taken = seconds(lambda: project.fork("run", turn))
    return sum(stored_files(project.data_dir).values()) - before, taken


def main():
    rows = []
    for unit, small in [("files", 2_000), ("megabytes", 30), ("turns", 201)]:
        for size in (small, 10 * small):
            with scratch() as folder:
                project = record(folder, **{unit: size})
                rows.append([f"{size:,} {unit}", *transfer(folder)])
                if unit == "turns" and size > 2_000:
                    forks = [[turn, *fork_bytes(project, turn)] for turn in (20, 2_000)]
    print_table(["Run", "Export", "Import", "Backup", "Backup again", "Export from a server", "Import by POST"], rows)
    print_table(["Fork at turn", "Bytes written", "Seconds"], forks)
    ratio = forks[1][1] / forks[0][1]
    print(f"The late fork writes {ratio:.3f} times what the early one does. The target is within 10%.")
    assert abs(ratio - 1) <= 0.1


if __name__ == "__main__":
    main()
