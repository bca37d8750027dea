"""Scores for runs and turns."""

from sciencediscovery.protocol import Page, from_row
from sciencediscovery.protocol import evaluations as ops
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles
from versioning.models import Evaluation
from versioning.runs import evaluations, queries, summaries


def evaluation_info(row: Evaluation) -> ops.EvaluationInfo:
    return from_row(row, ops.EvaluationInfo, run=row.run.name)


@handles
def evaluate(op: ops.Evaluate, caller: Caller) -> ops.EvaluationInfo:
    return evaluation_info(
        evaluations.evaluate(
            caller.project,
            op.run,
            name=op.name,
            score=op.score,
            evaluator=op.evaluator or summaries.label(caller.name) or "unnamed",
            rationale=op.rationale,
            turn=op.turn,
            key=op.key,
        )
    )


@handles
def list_evaluations(op: ops.ListEvaluations, caller: Caller) -> Page[ops.EvaluationInfo]:
    run = None if op.run is None else queries.get_run(caller.project, op.run)
    wanted = {"run": run, "name": op.name, "turn": op.turn, "is_latest": op.latest or None}
    rows = evaluations.evaluations_of(caller.project)
    return paging.listed(
        op, rows.filter(**{key: value for key, value in wanted.items() if value is not None}), "id", evaluation_info
    )
