"""Runs in other formats."""

from typing import Any

from sciencediscovery.exchange import secrets
from sciencediscovery.handlers import Caller, handles
from sciencediscovery.handlers.runs import run_info
from sciencediscovery.operations import transcripts as ops
from sciencediscovery.operations.runs import RunInfo
from sciencediscovery.transcripts.trajectories import trajectory_of
from versioning import imported, runs


@handles
def finish_import(op: ops.FinishImport, caller: Caller) -> RunInfo:
    return run_info(
        imported.finish(
            caller.project,
            op.run,
            turns=op.turns,
            started_at=op.started_at,
            finished_at=op.finished_at,
            tokens=(op.input_tokens, op.output_tokens),
            source=op.source,
        )
    )


@handles
def export_atif(op: ops.ExportAtif, caller: Caller) -> dict[str, Any]:
    trajectory = trajectory_of(runs.get_run(caller.project, op.run))
    if not op.allow_secrets:
        steps = [(f"step {step['step_id']}", step) for step in trajectory["steps"]]
        secrets.check([*steps, ("the agent's settings or a subagent", trajectory | {"steps": []})])
    return trajectory
