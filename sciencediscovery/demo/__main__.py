"""Record the demo in the project that the environment names."""

import json
import tempfile
from pathlib import Path

import sciencediscovery as sd
from sciencediscovery.demo import agent, script, study

CAREFUL = "You analyse small data sets, check them, and say what you did."
HASTY = "You analyse small data sets quickly. Keep every value."
TASK = "Compare nitrate across the three lake sites. Publish a figure and a short report."


def record(project: sd.Project, folder: Path) -> tuple[str, str]:
    """The ids of the run and of its fork."""
    first, second = folder / "careful", folder / "hasty"
    (first / "data").mkdir(parents=True)
    (first / "data/nitrate.csv").write_text(study.samples())
    project.artifacts.declare("data/nitrate.csv", workspace=first, origin="uploaded", description="Made-up samples.")

    behavior = {"model": script.MODEL, "system": CAREFUL, "tools": agent.TOOLS}
    code = Path(__file__).parent
    with project.start_run("analyst", workspace=first, behavior=behavior, session="demo", harness=code) as run:
        agent.work(
            run, first, script.CAREFUL, [{"role": "system", "content": CAREFUL}, {"role": "user", "content": TASK}]
        )
    hasty = behavior | {"system": HASTY}
    with project.fork(run.id, script.FORK_AT, workspace=second, behavior=hasty, harness=code) as fork:
        agent.work(fork, second, script.HASTY, [{"role": "system", "content": HASTY}, *fork.messages[1:]])

    for scored, workspace in ((run, first), (fork, second)):
        summary = json.loads((workspace / "summary.json").read_text())
        error = max(abs(summary[site]["mean"] - mean) for site, mean in study.TRUE_MEANS.items())
        project.evaluate(
            scored.id,
            "worst error",
            round(error, 2),
            evaluator="demo",
            rationale="Against the means that made the data, in mg/L.",
        )
    return run.id, fork.id


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="demo-") as scratch:
        run_id, fork_id = record(sd.connect(), Path(scratch))
    print(f"The demo is recorded: run {run_id} and its fork {fork_id}. The model is scripted.", flush=True)  # noqa: T201
