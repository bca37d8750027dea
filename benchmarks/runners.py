"""Many runners at once on one server, each a process that records turns as fast as it can."""

import multiprocessing
import time

import sciencediscovery as sd
from benchmarks import workloads
from benchmarks.measure import peak_mib, print_table, scratch
from tests.support.harness import Server
from tests.support.helpers import chat_turn

TURNS = 1_280
RUN_LENGTH = 20


def runner(url, token, work, turns, barrier):
    project, exchanges = sd.connect(url, token=token, retry_seconds=0), workloads.exchanges(str(work))
    run = project.start_run(agent="bench", workspace=work)
    barrier.wait()
    messages = []
    for number in range(turns):
        (work / "notes.txt").write_text(f"{work} {number}")
        if number % RUN_LENGTH == 0:  # The same sizes, however many runners share the turns.
            messages.clear()
        chat_turn(run, messages, *next(exchanges))
    barrier.wait()


def turns_a_second(server, root, runners):
    context, token = multiprocessing.get_context("fork"), server.token(root.name)
    barrier = context.Barrier(runners + 1, timeout=600)
    processes = [
        context.Process(target=runner, args=(server.url, token, root / str(number), TURNS // runners, barrier))
        for number in range(runners)
    ]
    for process in processes:
        process.start()
    barrier.wait()
    start = time.perf_counter()
    barrier.wait()
    taken = time.perf_counter() - start
    for process in processes:
        process.join()
    assert sum(run.turns for run in sd.connect(server.url, token=token).runs()) == TURNS
    return TURNS / taken


def main():
    with scratch() as root, Server(root / "store") as server:
        rounds = [
            [turns_a_second(server, root / f"r{number}-{runners}", runners) for runners in (1, 8, 64)]
            for number in range(3)
        ]
        rates = [sorted(column)[1] for column in zip(*rounds, strict=True)]
        print_table(
            ["Runners", "Turns a second", "Against one"],
            [[runners, rate, f"{rate / rates[0]:.2f}x"] for runners, rate in zip((1, 8, 64), rates, strict=True)],
        )
        print(f"No request failed. Peak memory of a server process: {peak_mib(server.process.pid):.0f} MiB.")
