"""A `Producer` is how a record names the run and turn that made it. These convert between it and the run's row."""

from cas.errors import Invalid, NotFound
from cas.models import Project
from versioning.models import Run
from versioning.records.descriptors import Producer
from versioning.runs import queries


def describe(project: Project, run: str | None, turn: int | None, session: str | None) -> tuple[Producer | None, str]:
    """The producer, and the session, which is by default the run's. The turn may be the one in progress."""
    if run is None:
        if turn is not None:
            raise Invalid("INVALID_REQUEST", "A `turn` needs its `run`.")
        return None, session or ""
    found = queries.get_run(project, run)
    if turn is not None and turn > found.turns:
        raise NotFound("TURN_NOT_FOUND", f"Run {run} has only come to turn {found.turns}, not {turn}.")
    return Producer(run=run, start=found.start.digest, turn=turn), session or found.session


def run_of(project: Project, producer: Producer | None) -> Run | None:
    """None if the project lacks the run, or has another under its id."""
    if producer is None:
        return None
    run = Run.objects.filter(project=project, name=producer.run).first()
    return run if run and run.start.digest == producer.start else None
