"""Scores for runs and turns."""

import secrets
from typing import SupportsFloat

from cas.errors import Invalid
from sciencediscovery.protocol import every
from sciencediscovery.protocol.backend import ProjectConnection, masker_of
from sciencediscovery.protocol.evaluations import Evaluate, EvaluationInfo, ListEvaluations
from versioning.payloads.values import plain
from versioning.records.jsontext import printable


class Evaluations(ProjectConnection):
    def evaluate(
        self,
        run_id: str,
        name: str,
        score: SupportsFloat,
        *,
        evaluator: str | None = None,
        rationale: str = "",
        turn: int | None = None,
    ) -> EvaluationInfo:
        """Score a run, or one of its turns. A later score with the same name supersedes this one. Both are kept."""
        number = plain(score, "score")
        if not isinstance(number, int | float):
            raise Invalid("INVALID_SCORE", f"A score is a number, not a {type(score).__name__}.")
        if isinstance(rationale, str):
            rationale = printable(masker_of(self).mask(rationale))
        if isinstance(number, bool):
            number = int(number)
        return self.backend.call(Evaluate(run_id, name, number, evaluator, rationale, turn, secrets.token_hex(16)))

    def evaluations(
        self, run_id: str | None = None, *, name: str | None = None, turn: int | None = None, latest: bool = False
    ) -> list[EvaluationInfo]:
        """The scores of one run, or of all runs, oldest first.

        With `latest`, superseded scores are left out: each run or turn has only its newest score of each name.
        """
        return list(every(self.backend.call, ListEvaluations(run_id, name, turn, latest, limit=5_000)))
