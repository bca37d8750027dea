"""LangGraph graphs and fixtures for tests. As a script, it runs one that kills its own process halfway."""

import operator
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, TypedDict

os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import add_messages

import sciencediscovery as sd
from sciencediscovery.langgraph import Checkpointer
from tests.support.helpers import stored_files


def thread(name="t", **more):
    return {"configurable": {"thread_id": name, **more}}


def chain(saver, channels, **nodes):
    """A graph that runs `nodes` in order."""
    graph = StateGraph(TypedDict("State", channels))
    for name, node in nodes.items():
        graph.add_node(name, node)
    for source, target in zip([START, *nodes], [*nodes, END], strict=True):
        graph.add_edge(source, target)
    return graph.compile(checkpointer=saver)


CHAT = {"messages": Annotated[list, add_messages]}


def echo(saver, channels=CHAT):
    return chain(saver, channels, model=lambda state: {"messages": [AIMessage(f"re: {state['messages'][-1].content}")]})


def say(graph, text, config=None, **options):
    result = graph.invoke({"messages": [HumanMessage(text)]}, config or thread(), **options)
    return [message.content for message in result["messages"]]


def agent(saver):
    call = {"id": "c1", "name": "measure", "args": {"well": "A3"}}
    usage = {"input_tokens": 11, "output_tokens": 3, "total_tokens": 14}
    return chain(
        saver,
        CHAT | {"plan": str},
        ask=lambda _: {"messages": [AIMessage("Measuring.", tool_calls=[call], usage_metadata=usage)]},
        tools=lambda _: {"messages": [ToolMessage("0.42", tool_call_id="c1")]},
        note=lambda _: {"plan": "report"},
        answer=lambda _: {"messages": [AIMessage("It is 0.42.")]},
    )


def experiment(saver, work, die_at=None):
    """Five steps, each of which writes a file."""

    def step(index):
        def node(state):
            if index == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            Path(work, f"{index}.txt").write_text(f"{state['dose']} mg")
            return {"log": [f"{index}: {state['dose']} mg, process {os.getpid()}"]}

        return node

    channels = {"dose": int, "log": Annotated[list, operator.add]}
    return chain(saver, channels, **{f"step{index}": step(index) for index in range(5)})


@pytest.fixture(params=["local", "remote"])
def writer(request, project_name):
    """A project, embedded and then with a writer's token."""
    if request.param == "local":
        return request.getfixturevalue("local")
    return request.getfixturevalue("server").connect(project_name, "writer")


@pytest.fixture(autouse=True)
def every_turn_is_shown(caplog):
    yield
    assert [record.message for record in caplog.get_records("call") if record.name == "sciencediscovery"] == []


def put(saver, config, **values):
    return saver.put(config, generate_checkpoint(channel_values=values), {"source": "loop", "step": 0}, {})


def values_of(saver, config):
    return saver.get(config)["channel_values"]


def said(project, run):
    return [message["content"] for message in project.read_turn(run, -1).transcript]


def size(project):
    return sum(stored_files(project.data_dir).values())


def delta_chat(frequency=1000):
    def reduce(old, writes):
        return add_messages(old, [message for write in writes for message in write])

    return {"messages": Annotated[list, DeltaChannel(reduce, snapshot_frequency=frequency)]}


if __name__ == "__main__":
    doomed = experiment(Checkpointer(sd.connect(), workspace=sys.argv[1]), sys.argv[1], die_at=3)
    doomed.invoke({"dose": 5}, thread(), durability="sync")
