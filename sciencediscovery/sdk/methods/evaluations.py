"""Scores for runs and turns."""

import secrets
from typing import SupportsFloat

from cas.errors import Invalid
from sciencediscovery.protocol import every
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.protocol.evaluations import Evaluate, EvaluationInfo, ListEvaluations
from versioning.payloads.masking import Masker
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
        """Score a run, or one of its turns. A later score of the same name supersedes this one, and both are kept."""
        if not isinstance(number := plain(score, "score"), int | float):
            raise Invalid("INVALID_SCORE", f"A score is a number, not a {type(score).__name__}.")
        if isinstance(rationale, str):
            rationale = printable(Masker(self.secrets).mask(rationale))
        # `+` makes a number of a pass or a fail.
        return self.backend.call(Evaluate(run_id, name, +number, evaluator, rationale, turn, secrets.token_hex(16)))

    def evaluations(
        self, run_id: str | None = None, *, name: str | None = None, turn: int | None = None, latest: bool = False
    ) -> list[EvaluationInfo]:
        """Oldest first. With `latest`, only the newest of each name on each run or turn."""
        return list(every(self.backend.call, ListEvaluations(run_id, name, turn, latest, limit=5_000)))
