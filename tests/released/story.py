"""What both the writer and the readers of a released store know of its contents."""

import math
import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph

VALUES = {"z": [math.nan, -0.0, 2**64 + 1, 1.0], "a": "\0\ud800"}
THREAD = {"configurable": {"thread_id": "thread"}}


class State(TypedDict):
    notes: Annotated[list, operator.add]


def graph(saver):
    builder = StateGraph(State).add_node("note", lambda _state: {"notes": ["seen"]})
    return builder.add_edge(START, "note").compile(saver)
