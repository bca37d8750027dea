"""The row that lets a list show a turn without reading its records."""

from datetime import UTC, datetime
from typing import Any

from cas import limits
from cas.blobs import ObjectSource
from versioning.conversations import dialects
from versioning.models import Turn
from versioning.payloads.parts import PartReader
from versioning.records.jsontext import printable
from versioning.runs.turn_reader import PastTurn
from versioning.trees.reader import TreeReader

_SAID_CHARACTERS = 300


def part_reader(source: ObjectSource) -> PartReader:
    """A summary needs a few short fields, so of a large payload it reads only a part."""
    return PartReader(source, limits.SMALL_MEMORY)


def summarise(past: PastTurn, source: ObjectSource) -> Turn:
    """An unsaved row, without its run. Give `past` a `part_reader`. Trees are read from `source`."""
    reply = past.model_result
    said = "\n".join(filter(None, map(dialects.text_of, dialects.reply_messages(reply))))
    calls = past.payloads.load_many(action.call for action in past.tool_actions)
    files = TreeReader(source).count_changes(past.before.record.workspace, past.workspace)
    input_tokens, output_tokens = dialects.usage_of(reply)
    dropped = dialects.mapping(past.payloads.load(past.context.trace)).get("dropped")
    return Turn(
        turn=past.step.turn,
        step=past.ref,
        workspace=past.workspace,
        said=printable(said[:_SAID_CHARACTERS]),
        tools="\n".join(label(dialects.mapping(call).get("name")) or "?" for call in calls),
        tool_errors=sum(action.result.is_error for action in past.tool_actions),
        attempts=min(past.context.attempt + 1, 2**31 - 1),
        messages_dropped=dropped if type(dropped) is int and 0 < dropped < 2**31 else 0,
        subagents=len(past.step.child_trajectories),
        files_added=files.added,
        files_changed=files.changed,
        files_removed=files.removed,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        started_at=moment(past.step.started_at),
        finished_at=moment(past.step.finished_at),
    )


def label(value: Any) -> str:
    """A name from a payload, as one short line."""
    return (
        " ".join(printable(value[: limits.TEXT_CHARACTERS]).split())[: limits.NAME_CHARACTERS]
        if isinstance(value, str)
        else ""
    )


def model_name(settings: Any) -> str:
    """The model that a behaviour or a reply names. The original system nests it."""
    model = dialects.mapping(settings).get("model")
    return label(dialects.mapping(model).get("model", model))


def moment(text: Any) -> datetime | None:
    try:
        parsed = datetime.fromisoformat(text)
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (TypeError, ValueError, OverflowError):
        return None
