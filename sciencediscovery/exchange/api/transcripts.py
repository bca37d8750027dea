"""Finishing the import of a transcript, and exporting a run as ATIF."""

from typing import Any

from sciencediscovery.exchange import secrets
from sciencediscovery.exchange.transcripts.trajectories import trajectory_of
from sciencediscovery.protocol import transcripts as ops
from sciencediscovery.protocol.runs import RunInfo
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles
from versioning.api.runs import run_info
from versioning.runs import imported, queries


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
    run = queries.get_run(caller.project, op.run)
    trajectory = trajectory_of(run)
    if not op.allow_secrets:
        secrets.check_trajectory(trajectory, run.start.digest, secrets.Scanner(caller.masker(), op.allow_findings))
    return trajectory
