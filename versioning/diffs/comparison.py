"""Two turns, states, trees or objects, compared part by part."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from cas.blobs import ObjectSource
from cas.errors import Damaged, Invalid, NotFound, TooLarge
from cas.memory import Budget
from cas.references import Ref, StateRef
from versioning import records
from versioning.diffs.files import ContentDiff, FileChange, diff_contents, diff_trees
from versioning.diffs.lines import SHOWN_LINES
from versioning.diffs.lists import Lists
from versioning.diffs.turn_content import TurnContent, bare_message
from versioning.diffs.values import ValueChange, diff_slots, diff_values, exact, pairs, slot_key
from versioning.payloads.reader import PayloadReader
from versioning.records import jsontext, kinds
from versioning.runs.turn_reader import PastState, PastTurn, tree_of

T = TypeVar("T")

# The parts of `Differences` that hold changes by path.
VALUE_PARTS = {
    "behavior": "Behaviour",
    "model_input": "Model input",
    "reply": "Reply",
    "tool_results": "Tool results",
    "state": "State",
    "record": "Record",
}


class Fault(msgspec.Struct):
    """A part that could not be compared, since an object is damaged or missing, or a value is too large."""

    part: str
    code: str
    message: str


class Differences(msgspec.Struct, kw_only=True):
    """A part is empty if it is equal, or if a side has no such thing: a tree has no reply."""

    behavior: list[ValueChange] = []
    model_input: list[ValueChange] = []
    reply: list[ValueChange] = []
    tool_results: list[ValueChange] = []
    state: list[ValueChange] = []
    files: list[FileChange] = []
    record: list[ValueChange] = []
    content: ContentDiff | None = None
    faults: list[Fault] = []

    @property
    def in_turn(self) -> bool:
        """Whether the turns differ, or could not be compared. A change of behaviour settings alone does not count."""
        return any((self.model_input, self.reply, self.tool_results, self.state, self.files, self.faults))

    def try_part(self, part: str, work: Callable[[], Iterable[T]]) -> list[T]:
        """The result of `work`. If it meets damage, a missing object or a limit, note a fault and return nothing."""
        try:
            return list(work())
        except (Damaged, NotFound, TooLarge) as error:
            self.faults.append(Fault(part, error.code, error.message))
            return []


class _Side(NamedTuple):
    turn: TurnContent | None = None
    state: PastState | None = None
    tree: StateRef | None = None


def compare(
    source: ObjectSource,
    old: Ref,
    new: Ref,
    *,
    known: tuple[StateRef, StateRef] | None = None,
    lines: int = SHOWN_LINES,
) -> Differences:
    """Changed files are listed without line diffs, unless `old` and `new` are single files. Those get up to `lines`.

    `known` is an earlier step of each side, whose messages are known to be equal apart from their ids. Messages that
    both sides have kept since then are not read.
    """
    found = Differences()
    if old == new:
        return found
    lists, payloads = Lists(source), PayloadReader(source, Budget("The values of this comparison"))
    if not (sides := found.try_part("record", lambda: [_side(source, ref, lists, payloads) for ref in (old, new)])):
        return found
    a, b = sides
    if not (a.tree and b.tree):
        if old.is_record and new.is_record:
            both = map(partial(records.decode_within, Budget("These two records")), source.fetch([old, new]))
            before, after = ({"kind": it.kind, "value": it.value} for it in both)
            found.record = list(diff_values(before, after))
        elif old.is_record or new.is_record:
            raise Invalid("NOT_COMPARABLE", "One target is a record and the other plain bytes. Give two of a kind.")
        elif old.digest != new.digest:
            found.content = diff_contents(source, old, new, limit=lines)
        return found
    found.files = found.try_part("files", partial(diff_trees, source, a.tree, b.tree))
    if a.state and b.state:
        found.behavior = found.try_part("behavior", partial(_behavior, source, payloads, a.state, b.state))
        found.state = found.try_part("state", partial(_state, a.state, b.state))
    if (left := a.turn) and (right := b.turn):
        found.model_input = found.try_part(
            "model_input", lambda: _with_parsed_arguments(_input(payloads, lists, left, right, known))
        )
        found.reply = found.try_part("reply", lambda: _with_parsed_arguments(_reply(left.reply, right.reply)))
        found.tool_results = found.try_part("tool_results", lambda: diff_values(left.tool_results, right.tool_results))
    return found


def _side(source: ObjectSource, ref: Ref, lists: Lists, payloads: PayloadReader) -> _Side:
    if not ref.is_record:
        return _Side()
    record = records.read(source, ref)
    if record.kind == "TrajectoryStep":
        past = PastTurn(source, record.ref, payloads)
        return _Side(TurnContent(past, lists), past.after, past.workspace)
    if record.kind in ("TrajectoryStart", "AgentStateSnapshot"):
        is_start = record.kind == "TrajectoryStart"
        state = PastState(
            source, record.as_kind(kinds.TrajectoryStart).initial_state if is_start else record.ref, payloads
        )
        return _Side(None, state, state.record.workspace)
    try:
        return _Side(tree=tree_of(source, ref))
    except Invalid:
        return _Side()


def _behavior(source: ObjectSource, payloads: PayloadReader, a: PastState, b: PastState) -> list[ValueChange]:
    if a.record.manifest == b.record.manifest:
        return []
    old, new = (records.read_kind(source, state.record.manifest, kinds.AgentManifest) for state in (a, b))
    changes = list(diff_slots(payloads, old.behavior, new.behavior))
    if old.harness != new.harness:
        builds = records.read_many(source, [old.harness, new.harness])
        changes += diff_values(next(builds).value, next(builds).value, ("harness",))
    return changes


def _state(a: PastState, b: PastState) -> Iterable[ValueChange]:
    return [] if slot_key(a.record.runtime) == slot_key(b.record.runtime) else diff_values(a.state, b.state)


def _with_parsed_arguments(changes: Iterable[ValueChange]) -> Iterator[ValueChange]:
    """OpenAI gives a call's arguments as JSON in a string. Parse it, to show which argument changed."""
    for change in changes:
        inner = []
        if change.path[-1:] == ("arguments",) and isinstance(change.old, str) and isinstance(change.new, str):
            with suppress(Invalid, TooLarge, RecursionError):
                inner = list(diff_values(jsontext.parse(change.old), jsontext.parse(change.new), change.path))
        yield from inner or [change]


def _reply(old: list[Any], new: list[Any]) -> Iterable[ValueChange]:
    return diff_values(old[0], new[0]) if len(old) == len(new) == 1 else diff_values(old, new)


def _input(
    payloads: PayloadReader, lists: Lists, a: TurnContent, b: TurnContent, known: tuple[StateRef, StateRef] | None
) -> list[ValueChange]:
    (old_key, old), (new_key, new) = a.request, b.request
    same = {name for name in old.keys() & new.keys() if slot_key(old[name]) == slot_key(new[name])}
    settings = [{name: payloads.load(slot) for name, slot in side.items() if name not in same} for side in (old, new)]
    changes = list(diff_values(settings[0], settings[1]))
    if slot_key(a.history) == slot_key(b.history):
        return changes
    start = min(_unchanged_prefix(lists, known[0], a), _unchanged_prefix(lists, known[1], b)) if known else 0
    before, after = lists.items(a.history, start), lists.items(b.history, start)
    return changes + list(_messages(payloads, before, after, new_key or old_key or "messages", start))


def _unchanged_prefix(lists: Lists, earlier: StateRef, turn: TurnContent) -> int:
    """How many messages at the start of the turn's history are the same as at the step `earlier`."""
    history = PastTurn(turn.past.source, earlier).after.record.history
    found = lists.stretches(history, turn.history)
    return found[0].start if found else lists.length(history)


def _messages(payloads: PayloadReader, old: list[Any], new: list[Any], key: str, start: int) -> Iterator[ValueChange]:
    """Reads only the messages whose slots differ, and compares them without their ids."""
    unshared = list(set(old) ^ set(new))
    if len(old) == len(new):  # Where ids are counters, one slot may occur at different positions on the two sides.
        unshared = list({slot for pair in zip(old, new, strict=True) if pair[0] != pair[1] for slot in pair})
    bare = dict(zip(unshared, map(bare_message, payloads.load_many(unshared)), strict=True))
    marks = {slot: exact(message) for slot, message in bare.items()}

    def message(slot: Any) -> Any:
        return bare[slot] if slot in bare else bare_message(payloads.load(slot))

    for i, j in pairs([marks.get(slot, slot) for slot in old], [marks.get(slot, slot) for slot in new]):
        if i is not None and j is not None:
            yield from diff_values(message(old[i]), message(new[j]), (key, start + j))
        elif i is not None:
            yield ValueChange((key, start + i), "removed", old=message(old[i]))
        elif j is not None:
            yield ValueChange((key, start + j), "added", new=message(new[j]))
