"""The original system's refs under `agents/`, which all the runs of an agent share."""

from cas import holdings
from cas.db import sql
from cas.references import StateRef
from versioning import refs
from versioning.models import LiveRef, Run
from versioning.runs import rebuilding


def release(run: Run) -> set[str]:
    """Take a run that is being deleted out of those refs. Returns the agent's later runs, which still hold it."""
    if not refs.live(run.project, "agents/").exists():
        return set()
    steps = rebuilding.own_steps(run)
    held = holdings.held(run.project, [run.start, *steps]).values()
    naming = sql.query_in("SELECT id, name FROM versioning_refentry WHERE holding_id IN ({})", list(held))
    entries = {pk: name for pk, name in naming if name.startswith("agents/")}
    sql.query_in("DELETE FROM versioning_refentry WHERE id IN ({})", list(entries))
    later: set[StateRef] = set()
    for name in set(entries.values()):
        history, live = refs.history(run.project, name), LiveRef.objects.filter(project=run.project, name=name)
        if last := history.last():
            live.update(target=last.target, holding=last.holding)
        else:
            live.delete()
        first = min(pk for pk in entries if entries[pk] == name)
        later.update(history.filter(id__gt=first).values_list("target", flat=True))
    others = Run.objects.filter(project=run.project, agent=run.agent).exclude(pk=run.pk) if entries else []
    later.update(steps)  # The head of a run without turns is the step that it would have followed.
    return {other.name for other in others if later.intersection(rebuilding.own_steps(other)[:1] or [other.head])}
