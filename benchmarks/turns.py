"""The cost of a turn as a conversation grows by 2 KiB a turn, beside LangGraph's SqliteSaver.

Times are means. Near turn 1,000 SqliteSaver folds its log into the database on every second turn, which takes five
times as long as the others, so its median is either kind's time by chance.
"""

import operator
import os
import sqlite3
import statistics
from functools import partial
from itertools import islice
from typing import Annotated, TypedDict

import sciencediscovery as sd
from benchmarks import workloads
from benchmarks.measure import print_table, scratch, seconds
from tests.support.harness import Server
from tests.support.helpers import chat_turn, stored_files

MARKS = (100, 1_000, 2_000)
WINDOW = 100


def our_turns(project, work, *, with_tool=True):
    """Each step is a turn that changes the workspace's one file. Without a tool call, its 2 KiB are all reply."""
    work.mkdir()
    run, messages = project.start_run(agent="bench", workspace=work), []
    for number, (said, result) in enumerate(workloads.exchanges()):
        (work / "notes.txt").write_text(f"{number}")
        texts = (said, result) if with_tool else (said + result,)
        yield seconds(partial(chat_turn, run, messages, *texts))


def langgraph_turns(path, *, delta):
    """Each step is one checkpoint of a graph that appends the same two messages."""
    from langgraph.channels import DeltaChannel
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import START, StateGraph

    channel = (
        DeltaChannel(lambda state, writes: [*state, *(message for write in writes for message in write)])
        if delta
        else operator.add
    )
    exchanges = workloads.exchanges()

    def agent(_state):
        said, result = next(exchanges)
        call = {"id": "call_1", "type": "function", "function": {"name": "tool", "arguments": "{}"}}
        return {
            "messages": [
                {"role": "assistant", "content": said, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "call_1", "content": result},
            ]
        }

    builder = StateGraph(TypedDict("State", {"messages": Annotated[list, channel]}))
    graph = builder.add_node(agent).add_edge(START, "agent").add_edge("agent", "agent")
    saver = SqliteSaver(sqlite3.connect(path, check_same_thread=False))
    settings = {"configurable": {"thread_id": "1"}, "recursion_limit": 10**6}
    steps = graph.compile(saver).stream({"messages": []}, settings, stream_mode="updates", durability="sync")
    while True:
        yield seconds(lambda: next(steps))


def main(rivals=True):
    os.environ["LANGSMITH_TRACING"] = "false"
    with scratch() as root, Server(root / "server") as server:
        # Three of ours, each stopped just short of its mark, so that early and late turns are timed together too.
        runs = {}
        for mark in MARKS:
            runs["embedded", mark] = our_turns(sd.connect(root / f"store{mark}"), root / f"work{mark}")
            runs["REST", mark] = our_turns(server.connect(f"p{mark}"), root / f"remote{mark}")
            if rivals:
                runs["SqliteSaver", mark] = langgraph_turns(root / f"default{mark}.sqlite", delta=False)
                runs["DeltaChannel", mark] = langgraph_turns(root / f"delta{mark}.sqlite", delta=True)
        for (_name, mark), turns in runs.items():
            sum(islice(turns, mark - WINDOW))
        os.sync()
        taken = {key: [] for key in runs}
        for _ in range(WINDOW // 10):
            for key, turns in runs.items():
                taken[key] += islice(turns, 10)
        names = dict.fromkeys(name for name, _mark in runs)
        ms = {key: 1000 * statistics.mean(times) for key, times in taken.items()}
        rows = [[f"{name}, ms", *(ms[name, mark] for mark in MARKS)] for name in names]
        for over, under in [("SqliteSaver", "embedded"), ("DeltaChannel", "embedded"), ("REST", "embedded")][
            0 if rivals else 2 :
        ]:
            rows.append([f"{over} / {under}", *(f"{ms[over, mark] / ms[under, mark]:.2f}x" for mark in MARKS)])
        rows += [
            [f"{name}, median ms", *(1000 * statistics.median(taken[name, mark]) for mark in MARKS)] for name in names
        ]
        rows.append(["Our objects, MB", *(sum(stored_files(root / f"store{mark}").values()) / 1e6 for mark in MARKS)])
        for name, pattern in [
            ("Our database", "store{}/versioning/refs.sqlite"),
            ("SqliteSaver", "default{}.sqlite"),
            ("DeltaChannel", "delta{}.sqlite"),
        ][: 3 if rivals else 1]:
            rows.append([f"{name}, MB", *((root / pattern.format(mark)).stat().st_size / 1e6 for mark in MARKS)])
    print_table(["At turn", *(f"{mark:,}" for mark in MARKS)], rows)
