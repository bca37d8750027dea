"""A stored run as an ATIF 1.8 trajectory. This runs where the store is."""

from typing import Any

from cas import limits
from cas.objects import ProjectObjects
from sciencediscovery.exchange.transcripts import atif_parts as parts
from sciencediscovery.exchange.transcripts.atif_steps import Steps, observe
from versioning import records
from versioning.conversations.dialects import Json, mapping
from versioning.models import Run
from versioning.records import kinds
from versioning.runs import queries
from versioning.runs.turn_reader import PastState, PastTurn

_SUMMED = ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")


def trajectory_of(run: Run) -> Json:
    trajectory: Json = parts.portable(_trajectory(run, {run.name}, 0))
    return trajectory


def _trajectory(run: Run, seen: set[str], depth: int) -> Json:
    """A run that is in `seen` has its place elsewhere in the document."""
    limits.check(depth, limits.SUBAGENT_DEPTH, "Depth of subagents")
    source = ProjectObjects(project := run.project)
    state = PastState(source, records.read_kind(source, run.start, kinds.TrajectoryStart).initial_state)
    behavior = mapping(
        state.payloads.load(records.read_kind(source, state.record.manifest, kinds.AgentManifest).behavior)
    )
    steps, children, past = Steps(source), [], None
    for row in list(queries.turns_of(run)):
        step = steps.add_turn(row, past := PastTurn(source, row.step))
        linked = [
            head.as_kind(kinds.TrajectoryStep).trajectory_id
            for head in records.read_many(source, past.step.child_trajectories)
        ]
        unseen = set(linked) - seen
        for child in project.run_set.filter(name__in=unseen).order_by("id") if unseen else []:
            seen.add(child.name)
            children.append(child)
            observe(step, {"subagent_trajectory_ref": [{"trajectory_id": child.name}]})
    steps.add_rest(past.after if past else state)
    children += [child for child in run.subagents.order_by("id") if child.name not in seen]
    seen.update(child.name for child in children)
    subagents = [_trajectory(child, seen, depth + 1) for child in children]
    imported = mapping(mapping(mapping(behavior.get("source")).get("details")).get("agent"))
    version = imported.get("version") or behavior.get("version") or state.record.manifest.digest
    return parts.present(
        schema_version="ATIF-v1.8",
        session_id=run.session or run.name,
        trajectory_id=run.name,
        agent=parts.present(
            name=run.agent,
            version=parts.as_text(version),
            model_name=run.model,
            tool_definitions=[_definition(tool) for tool in steps.tools.values()],
        ),
        steps=steps.steps or [{"step_id": 1, "source": "system", "message": "This run has no turns."}],
        final_metrics=_totals(run, steps.steps, subagents),
        subagent_trajectories=subagents,
        extra=parts.present(
            status=run.status,
            error=run.error,
            forked_from=run.forked_from and {"run": run.forked_from.name, "turn": run.first_turn - 1},
            evaluations=[
                parts.present(**fields)
                for fields in run.evaluations.order_by("id").values("name", "score", "evaluator", "rationale", "turn")
            ],
        ),
    )


def _definition(tool: Json) -> Json:
    """ATIF wants the form of OpenAI chat."""
    schema = tool.get("parameters", tool.get("input_schema"))
    if schema is None:
        return tool
    function = parts.present(name=tool.get("name"), description=tool.get("description"), parameters=schema)
    return {"type": "function", "function": function}


def _totals(run: Run, steps: list[Json], subagents: list[Json]) -> Json:
    totals: dict[str, Any] = {}
    whole_run = parts.present(prompt_tokens=run.input_tokens or None, completion_tokens=run.output_tokens or None)
    for key in _SUMMED:
        own = [step["metrics"][key] for step in steps if key in step.get("metrics", {})]
        own = own or ([whole_run[key]] if key in whole_run else [])
        theirs = [child["final_metrics"].get(f"total_{key}") for child in subagents]
        if counts := own + [count for count in theirs if count is not None]:
            totals[f"total_{key}"] = sum(counts)
    return totals | {"total_steps": len(steps) or 1}
