"""Scores for runs and turns."""

from datetime import datetime
from typing import Annotated

import msgspec

from cas.references import StateRef
from sciencediscovery.protocol import Listing, Name, Number, Operation, Role, Text
from sciencediscovery.protocol.runs import TurnIndex

Key = Annotated[
    str,
    msgspec.Meta(pattern=r"^[!-~]{1,200}$(?!\n)", description="Names this request, so that no retry of it counts."),
]


class EvaluationInfo(msgspec.Struct):
    run: str
    turn: int | None
    name: str
    score: float
    evaluator: str
    rationale: str
    is_latest: bool
    record: StateRef
    created_at: datetime


class Evaluate(Operation[EvaluationInfo]):
    """Score a run, or one of its turns. Earlier scores are kept. The evaluator is by default the caller."""

    route = "POST runs/{run}/evaluations"
    role = Role.WRITER
    run: Name
    name: Name
    score: float
    evaluator: Name | None = None
    rationale: Text = ""
    turn: TurnIndex | None = None
    key: Key | None = None


class ListEvaluations(Listing[EvaluationInfo]):
    """List evaluations in the order they were added. With `latest`, leave out those that are superseded."""

    route = "GET evaluations"
    run: Name | None = None
    name: Name | None = None
    turn: Number | None = None
    latest: bool = False
