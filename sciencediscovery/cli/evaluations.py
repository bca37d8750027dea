"""Scoring runs and turns."""

from typing import TYPE_CHECKING

import click

from sciencediscovery.cli.base import json_option, main, print_json, print_table, report, with_project
from sciencediscovery.cli.runs import resolve_run

if TYPE_CHECKING:
    from sciencediscovery.protocol.evaluations import EvaluationInfo
    from sciencediscovery.sdk.project import Project


def _run_and_turn(project: "Project", target: str) -> tuple[str, int | None]:
    """`RUN` gives the turn None, which means the whole run. Other verbs take it to mean the last turn."""
    run, found = resolve_run(project, target)
    return run, None if run.startswith(target) else found.turn


def _subject(evaluation: "EvaluationInfo") -> str:
    return evaluation.run if evaluation.turn is None else f"{evaluation.run}@{evaluation.turn}"


# Unknown options pass as arguments, so that a score may be negative.
@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("target", metavar="RUN[@TURN]")
@click.argument("name")
@click.argument("score", type=float)
@click.option("--evaluator", help="Who or what gave the score. By default, the caller.")
@click.option("--rationale", default="", help="Why.")
@json_option
@with_project
def evaluate(
    project: "Project", target: str, name: str, score: float, evaluator: str | None, rationale: str, as_json: bool
) -> None:
    """Score a run or a turn. Earlier scores are kept."""
    run, turn = _run_and_turn(project, target)
    added = project.evaluate(run, name, score, evaluator=evaluator, rationale=rationale, turn=turn)
    report(added, f"{_subject(added)}: {added.name} = {added.score}", as_json=as_json)


@main.command()
@click.argument("target", metavar="[RUN[@TURN]]", required=False)
@click.option("--name", help="Only scores of this name.")
@click.option("--latest", is_flag=True, help="Leave out scores that are superseded.")
@json_option
@with_project
def evaluations(project: "Project", target: str | None, name: str | None, latest: bool, as_json: bool) -> None:
    """List scores, oldest first."""
    run, turn = _run_and_turn(project, target) if target else (None, None)
    found = project.evaluations(run, name=name, turn=turn, latest=latest)
    if as_json:
        print_json(found)
        return
    print_table(
        ("RUN", "NAME", "SCORE", "EVALUATOR", "WHEN (UTC)", "RATIONALE"),
        (
            (
                _subject(one),
                one.name,
                f"{one.score}{'' if one.is_latest else ' (superseded)'}",
                one.evaluator,
                f"{one.created_at:%F %R}",
                one.rationale[:100],
            )
            for one in found
        ),
    )
