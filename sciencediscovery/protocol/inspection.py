"""Comparing and searching a project's runs."""

from typing import Annotated, Literal, get_args

import msgspec

from cas.references import Ref
from sciencediscovery.protocol import Line, Operation, PageSize
from versioning.diffs.comparison import Differences
from versioning.diffs.files import FileChange

HitKind = Literal["message", "tool", "result", "path", "artifact", "run", "digest"]
KINDS: tuple[HitKind, ...] = get_args(HitKind)
QUERY_CHARACTERS = 300  # In any script, that fits the request line that a server takes.


class Side(msgspec.Struct):
    """What was compared. A `run` without a `turn` stands for its state, as when it ended before the other."""

    ref: Ref
    run: str | None
    turn: int | None
    turns: int | None

    @property
    def target(self) -> str:
        return f"{self.run}@{self.turn}" if self.turn is not None else self.run or self.ref.digest


class Score(msgspec.Struct):
    name: str
    of: Literal["run", "turn"]
    a: float | None = None
    b: float | None = None

    @property
    def change(self) -> float | None:
        return None if self.a is None or self.b is None else self.b - self.a


class Comparison(Differences, kw_only=True):
    """`divergence` is the first turn at which two runs differ. `files_at_end` is between their last turns."""

    a: Side
    b: Side
    divergence: int | None
    files_at_end: list[FileChange] | None
    scores: list[Score]

    @property
    def verdict(self) -> str:
        """What was found, in a sentence."""
        a, b, turn = self.a, self.b, self.divergence
        is_unknown = self.faults and not any((self.model_input, self.reply, self.tool_results, self.state, self.files))
        if not (a.run and b.run) or a.run == b.run:
            if is_unknown and not self.behavior:
                return "They could not be compared in full."
            return "They differ." if self.in_turn or self.behavior or self.record or self.content else "No differences."
        if turn is None:
            return "Every turn of the two runs is equal." if a.turns else "Neither run has a turn."
        equal = f"The runs are equal through turn {turn - 1}. " if turn else ""
        if ended := next((side for side in (a, b) if side.turns == turn), None):
            return f"{equal}Run {ended.run} has no turn {turn}."
        if is_unknown and (a.turn, b.turn) == (turn, turn):
            return f"{equal}Turn {turn} could not be compared in full."
        if not turn:
            return "The runs differ from turn 0."
        return f"The runs are equal through turn {turn - 1}, and first differ at turn {turn}."


class Diff(Operation[Comparison]):
    """Compare two targets. Two runs are compared at the first turn where they differ.

    Times, token counts and the ids that providers give to replies and tool calls do not count.
    """

    route = "GET diff"
    a: Line
    b: Line
    path: Annotated[Line | None, msgspec.Meta(description="Of the files, only this one, or those below it.")] = None
    lines: Annotated[int, msgspec.Meta(ge=0, le=1_000_000, description="Of line diffs, in all.")] = 100_000


class Hit(msgspec.Struct):
    """`turn` is where it first appeared in `run`. `text` is an excerpt, or the whole path, name or digest."""

    kind: HitKind
    project: str
    run: str | None
    turn: int | None
    label: Annotated[str, msgspec.Meta(description="A message's role, a tool's name, or what the thing is.")]
    text: str
    ref: Ref | None = None
    version_id: str | None = None


_UNREADABLE = {
    "disk-full": "the store's disk is too full to add to the search index",
    "damaged": "objects are damaged. Run verify",
    "too-large": "too large for the index",
    "failed": "reading failed or stopped the indexer",
}


class Found(msgspec.Struct):
    results: list[Hit]
    next: Annotated[str | None, msgspec.Meta(description="The `cursor` of the next page. A short page may have one.")]
    pending: Annotated[int, msgspec.Meta(description="Turns not yet indexed. Ask again until there are none.")]
    unreadable: Annotated[int, msgspec.Meta(description="Turns that the index has passed over.")]
    unreadable_reasons: Annotated[
        dict[str, int],
        msgspec.Meta(description="Their number by reason: `damaged`, `too-large`, `failed`, `disk-full`."),
    ] = {}

    @property
    def warnings(self) -> list[str]:
        """A sentence for each reason why turns were not searched."""
        return [
            f"{count:,} {'turn was' if count == 1 else 'turns were'} not searched: {_UNREADABLE.get(reason, reason)}."
            for reason, count in sorted(self.unreadable_reasons.items())
        ]


class Search(Operation[Found]):
    """Search messages, tool calls and results, paths, artifacts, run ids and digests.

    A hit holds every word of `q`, in any case. No character is special.
    """

    route = "GET search"
    q: Annotated[str, msgspec.Meta(max_length=QUERY_CHARACTERS)]
    kind: HitKind | None = None
    cursor: Line | None = None
    limit: PageSize = 200
