"""A LangGraph thread that gains a 2 KiB message each turn: what each checkpointer stores, and how long a turn takes.

A turn is one step of the graph, with `durability="sync"`. The savers take turns, a block of steps at a time.
"""

import os
import random
import sqlite3
import statistics
import sys
import time
from itertools import pairwise
from typing import Annotated, TypedDict

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

import sciencediscovery as sd
from benchmarks.measure import interleaved, print_table, scratch
from sciencediscovery.langgraph import Checkpointer

BLOCK = 50
CONFIG = {"configurable": {"thread_id": "benchmark"}, "recursion_limit": 10 * BLOCK}
# Cheap reducers, so that the time is the checkpointer's.
LIST = Annotated[list, lambda old, new: old + new]
DELTA = Annotated[list, DeltaChannel(lambda old, writes: old + [message for write in writes for message in write])]


class Thread:
    def __init__(self, name, folder, saver, channel):
        self.name, self.folder, self.saver = name, folder, saver
        self.turn_seconds, self._starts = [], []
        graph = StateGraph(TypedDict("State", {"messages": channel}))
        graph.add_node("model", self._reply)
        graph.add_edge(START, "model")
        graph.add_conditional_edges("model", lambda _state: "model" if len(self._starts) < BLOCK else END)
        self.graph = graph.compile(checkpointer=saver)

    def _reply(self, state):
        self._starts.append(time.perf_counter())
        turn = len(state["messages"])
        return {"messages": [AIMessage(random.Random(turn).randbytes(1024).hex(), id=f"message-{turn}")]}

    def run_block(self):
        self._starts = []
        self.graph.invoke({"messages": []}, CONFIG, durability="sync")
        self.turn_seconds.append(statistics.median(end - start for start, end in pairwise(self._starts)))

    def read(self):
        return self.graph.get_state(CONFIG).values["messages"]

    def megabytes(self):
        """Every file, the database and its log included: their sizes, and the disk blocks that they take."""
        files = [path.stat() for path in self.folder.rglob("*") if path.is_file()]
        return sum(file.st_size for file in files) / 1e6, sum(file.st_blocks for file in files) * 512 / 1e6


def sqlite_thread(name, folder, channel):
    folder.mkdir()
    saver = SqliteSaver(sqlite3.connect(folder / "checkpoints.sqlite", check_same_thread=False))
    return Thread(name, folder, saver, channel)


def own_thread(name, folder, channel, **options):
    return Thread(name, folder, Checkpointer(sd.connect(folder), **options), channel)


def main(turns=1_000):
    with scratch() as folder:
        threads = [
            sqlite_thread("SqliteSaver", folder / "a", LIST),
            sqlite_thread("SqliteSaver, DeltaChannel", folder / "b", DELTA),
            own_thread("Checkpointer", folder / "c", LIST),
            own_thread("Checkpointer, DeltaChannel", folder / "d", DELTA),
            own_thread("Checkpointer, runs=False", folder / "e", LIST, runs=False),
        ]
        for _ in range(turns // BLOCK):
            for thread in threads:
                thread.run_block()
        expected = threads[0].read()
        assert len(expected) == turns
        assert all(thread.read() == expected for thread in threads)
        reads = interleaved([thread.read for thread in threads], 9)
        for thread in threads:  # Closing folds each database's log into it.
            (thread.saver.conn if isinstance(thread.saver, SqliteSaver) else thread.saver.project.backend.store).close()
        sizes = [thread.megabytes() for thread in threads]
    headings = ["MB", "Times smaller", "MB of disk blocks", "ms at turn 100", f"ms at turn {turns:,}", "ms to read"]
    rows = [
        [one.name, size, sizes[0][0] / size, blocks, one.turn_seconds[1] * 1e3, one.turn_seconds[-1] * 1e3, read * 1e3]
        for one, (size, blocks), read in zip(threads, sizes, reads, strict=True)
    ]
    print_table([f"{turns:,} turns", *headings], rows)
    assert turns < 1_000 or sizes[2][0] * 20 <= sizes[0][0], "The thread takes over a twentieth of SqliteSaver's bytes."


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
