"""The records that hold LangGraph's checkpoints. Nothing here imports Django or LangGraph.

A value is held in a *part*, which is one of these:

- for a small value, the JSON text of `TYPE:BASE64`: the type and the bytes that LangGraph's serialiser gave;
- a reference to the serialiser's bytes, whose media type is `LEAF` followed by their type;
- a reference to a `PayloadList` of parts, for a list;
- a reference to a `LangGraphValue`, for another container.
"""

from typing import Literal

from cas.references import StateRef
from versioning.records.kinds import Value

LEAF = "application/vnd.sciencediscovery.langgraph;type="

Part = str | StateRef
# Most writes are a list of a message or two, which is not worth a `PayloadList` of its own.
Written = Part | list[Part]
Form = Literal["dict", "chunks", "snapshot", "send"]


class LangGraphValue(Value):
    """A container, stored as the list `items`. `form` says what that list holds.

    - `dict`: keys and values, alternating.
    - `chunks`: lists, to be joined.
    - `snapshot`: the value of a DeltaChannel's snapshot.
    - `send`: a `Send` without its argument, then the argument.
    """

    form: Form
    items: Part


class LangGraphCheckpoint(Value):
    checkpoint: Part  # Without its channels' values.
    metadata: Part
    channels: list[tuple[str, Part]]
    # The DeltaChannels that have no value here, and are rebuilt from the writes of ancestors.
    replayed: list[str] = []
    workspace: StateRef | None = None
    exclude: list[str] = []


class LangGraphWrites(Value):
    task: str
    path: str
    writes: list[tuple[int, str, Written]]  # Index, channel and value.
