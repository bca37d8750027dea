"""A stored run as an ATIF 1.8 trajectory. This needs Django, so it runs in the store and not in a client."""

from typing import Any

from cas import limits
from cas.memory import Budget
from cas.objects import ProjectObjects
from sciencediscovery.exchange.transcripts import atif_parts as parts
from sciencediscovery.exchange.transcripts.atif_steps import StepBuilder, add_observation
from versioning import records
from versioning.conversations.dialects import Json, mapping
from versioning.models import Run
from versioning.payloads.reader import PayloadReader
from versioning.records import kinds
from versioning.runs import queries
from versioning.runs.turn_reader import PastState, PastTurn

_SUMMED = ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")


def trajectory_of(run: Run) -> Json:
    trajectory: Json = parts.portable(_trajectory(run, {run.name}, 0, Budget(f"Run {run.name} as one document")))
    return trajectory


def _trajectory(run: Run, seen: set[str], depth: int, budget: Budget) -> Json:
    """`seen` names the runs that the document has already, so that no subagent is embedded twice."""
    limits.check(depth, limits.SUBAGENT_DEPTH, "Depth of subagents")
    source = ProjectObjects(run.project)
    start = records.read_kind(source, run.start, kinds.TrajectoryStart)
    state = PastState(source, start.initial_state, PayloadReader(source, budget))
    manifest = records.read_kind(source, state.record.manifest, kinds.AgentManifest)
    behavior = mapping(state.payloads.load(manifest.behavior))
    steps, children, past = StepBuilder(source, budget), [], None
    for row in list(queries.turns_of(run)):
        past = PastTurn(source, row.step, PayloadReader(source, budget))
        step = steps.add_turn(row, past)
        linked = [
            head.as_kind(kinds.TrajectoryStep).trajectory_id
            for head in records.read_many(source, past.step.child_trajectories)
        ]
        unseen = set(linked) - seen
        if not unseen:
            continue
        for child in run.project.run_set.filter(name__in=unseen).order_by("id"):
            seen.add(child.name)
            children.append(child)
            add_observation(step, {"subagent_trajectory_ref": [{"trajectory_id": child.name}]})
    steps.add_rest(past.after if past else state)
    # Subagents that no turn links.
    children += [child for child in run.subagents.order_by("id") if child.name not in seen]
    seen.update(child.name for child in children)
    subagents = [_trajectory(child, seen, depth + 1, budget) for child in children]
    # An imported run keeps the version that its file gave for the agent.
    imported = mapping(mapping(mapping(behavior.get("source")).get("details")).get("agent"))
    version = imported.get("version") or behavior.get("version") or state.record.manifest.digest
    forked_from = {"run": run.forked_from.name, "turn": run.first_turn - 1} if run.forked_from else None
    return parts.without_empty(
        schema_version="ATIF-v1.8",
        session_id=run.session or run.name,
        trajectory_id=run.name,
        agent=parts.without_empty(
            name=run.agent,
            version=parts.as_text(version),
            model_name=run.model,
            tool_definitions=[_definition(tool) for tool in steps.tools.values()],
        ),
        steps=steps.steps or [{"step_id": 1, "source": "system", "message": "This run has no turns."}],
        final_metrics=_totals(run, steps.steps, subagents),
        subagent_trajectories=subagents,
        extra=parts.without_empty(
            status=run.status,
            error=run.error,
            forked_from=forked_from,
            evaluations=[
                parts.without_empty(**fields)
                for fields in run.evaluations.order_by("id").values("name", "score", "evaluator", "rationale", "turn")
            ],
        ),
    )


def _definition(tool: Json) -> Json:
    """A tool's definition in the OpenAI chat dialect, which is the one that ATIF uses."""
    schema = tool.get("parameters", tool.get("input_schema"))
    if schema is None:
        return tool
    function = parts.without_empty(name=tool.get("name"), description=tool.get("description"), parameters=schema)
    return {"type": "function", "function": function}


def _totals(run: Run, steps: list[Json], subagents: list[Json]) -> Json:
    """The sums over a run's steps and subagents. If no step counts tokens, the run's own totals are used."""
    totals: dict[str, Any] = {}
    whole_run = parts.without_empty(prompt_tokens=run.input_tokens or None, completion_tokens=run.output_tokens or None)
    for key in _SUMMED:
        own = [step["metrics"][key] for step in steps if key in step.get("metrics", {})]
        if not own and key in whole_run:
            own = [whole_run[key]]
        theirs = [child["final_metrics"].get(f"total_{key}") for child in subagents]
        if counts := own + [count for count in theirs if count is not None]:
            totals[f"total_{key}"] = sum(counts)
    return totals | {"total_steps": len(steps) or 1}
