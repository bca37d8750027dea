"""The original system's refs under `agents/`, which all the runs of an agent share."""

from cas import holdings
from cas.batching import batches
from cas.references import StateRef
from versioning import refs
from versioning.models import LiveRef, RefEntry, Run
from versioning.runs import rebuilding


def remove_run(run: Run) -> set[str]:
    """Take a run that is being deleted out of the history of those refs.

    Returns the names of the agent's later runs. Their steps descend from this run's, and so keep them alive.
    """
    if not refs.live(run.project, "agents/").exists():
        return set()
    steps = rebuilding.own_steps(run)
    removed: dict[int, str] = {}  # The id and ref name of each entry that points into the run.
    for holding_ids in batches(holdings.held(run.project, [run.start, *steps]).values()):
        entries = RefEntry.objects.filter(holding__in=holding_ids).values_list("pk", "name")
        removed |= {pk: name for pk, name in entries if name.startswith("agents/")}
    if not removed:
        return set()
    for entry_ids in batches(removed):
        holdings.delete_roots(RefEntry.objects.filter(pk__in=entry_ids))

    later_steps: set[StateRef] = set(steps)
    for name in set(removed.values()):
        history, live = refs.history(run.project, name), LiveRef.objects.filter(project=run.project, name=name)
        if last := history.last():
            live.update(target=last.target, holding=last.holding)
        else:
            live.delete()
        first_removed = min(pk for pk in removed if removed[pk] == name)
        later_steps.update(history.filter(id__gt=first_removed).values_list("target", flat=True))
    others = Run.objects.filter(project=run.project, agent=run.agent).exclude(pk=run.pk)
    return {other.name for other in others if _place_in_chain(other) in later_steps}


def _place_in_chain(run: Run) -> StateRef | None:
    """The run's first step. For a run without turns, its head, which is the step that it would have followed."""
    steps = rebuilding.own_steps(run)
    return steps[0] if steps else run.head
