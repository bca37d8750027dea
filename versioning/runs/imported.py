"""Finishing a run that was imported from a transcript, with the times and token counts that the transcript gives."""

from datetime import datetime

from cas.errors import Conflict
from cas.models import Project
from cas.references import StateRef
from versioning import refnames, refs
from versioning.admission import writing
from versioning.models import Run
from versioning.runs import queries


def finish(
    project: Project,
    name: str,
    *,
    turns: int,
    started_at: datetime | None,
    finished_at: datetime | None,
    tokens: tuple[int, int],
    source: StateRef | None = None,
) -> Run:
    """Complete the run, which must have exactly `turns` turns. A run that has already ended is left as it is.

    `source` is the imported file, if other runs came from it too. Its ref is deleted with the run, and never exported.
    """
    with writing(project) as write:
        run = queries.get_run(project, name)
        if run.epoch or run.turns != turns:
            raise Conflict("STALE_HEAD", f"Run {name} has moved, or was resumed, during its import.", turns=run.turns)
        if run.status == Run.Status.RUNNING:
            run.status = Run.Status.COMPLETED
            run.started_at, run.updated_at = started_at or run.started_at, finished_at or run.updated_at
            if not (run.input_tokens or run.output_tokens):
                run.input_tokens, run.output_tokens = tokens
            run.save()
            if source:
                refs.move(write, refnames.run_prefixes(name)[0] + "source", source)
        return run
