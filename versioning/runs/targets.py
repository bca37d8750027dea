"""What a user means by a TARGET: a run, `RUN@TURN`, a ref name or a digest, or the start of a run's id or a digest."""

import re
from contextlib import suppress
from typing import NamedTuple

from cas import holdings
from cas.errors import Invalid, NotFound
from cas.models import Project
from cas.references import Ref
from versioning import refs
from versioning.models import Run
from versioning.runs import queries


class Target(NamedTuple):
    ref: Ref
    run: Run | None = None
    turn: int | None = None


def resolve(project: Project, text: str) -> Target:
    """Whole names win over prefixes. A prefix that fits two things is refused."""
    if run := queries.runs_of(project).filter(name=text).first():
        return latest(run)
    if ref := refs.current(project, text):
        return Target(ref)
    if at_turn := re.fullmatch(r"(.+)@(-?[0-9]{1,9})", text):
        run = find_run(project, at_turn[1])
        turn = queries.get_turn(run, int(at_turn[2]))
        return Target(turn.step, run, turn.turn)
    found = []
    with suppress(NotFound):
        found.append(latest(find_run(project, text)))
    if re.fullmatch(r"(sha256:)?[0-9a-f]{4,64}", text.lower()):
        with suppress(NotFound):
            found.append(Target(holdings.find(project, text)))
    if len(found) > 1:
        raise Invalid(
            "AMBIGUOUS_TARGET", f"{text!r} starts both run {found[0].run} and {found[1].ref.digest}. Give more of it."
        )
    if not found:
        raise NotFound("TARGET_NOT_FOUND", f"{text!r} is no run, RUN@TURN, ref or digest in project {project.name}.")
    return found[0]


def find_run(project: Project, prefix: str) -> Run:
    found = list(queries.runs_of(project).filter(refs.named_under(prefix)).order_by("name")[:2])
    if not found:
        raise queries.no_run(prefix)
    if len(found) > 1 and found[0].name != prefix:
        raise Invalid("AMBIGUOUS_TARGET", f"{prefix!r} could be run {found[0]} or {found[1]}. Give more of it.")
    return found[0]


def latest(run: Run) -> Target:
    """The run's latest step. If it has no turn of its own, its start."""
    if run.head and run.turns > run.first_turn:
        return Target(run.head, run, run.turns - 1)
    return Target(run.start, run)
