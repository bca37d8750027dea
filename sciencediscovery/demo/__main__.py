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
    """Record a careful run and a hasty fork of it, and score both. Returns their ids."""
    careful_folder, hasty_folder = folder / "careful", folder / "hasty"
    (careful_folder / "data").mkdir(parents=True)
    (careful_folder / "data/nitrate.csv").write_text(study.samples())
    project.artifacts.declare(
        "data/nitrate.csv", workspace=careful_folder, origin="uploaded", description="Made-up samples."
    )

    behavior = {"model": script.MODEL, "system": CAREFUL, "tools": agent.TOOLS}
    code = Path(__file__).parent
    with project.start_run("analyst", workspace=careful_folder, behavior=behavior, session="demo", harness=code) as run:
        messages = [{"role": "system", "content": CAREFUL}, {"role": "user", "content": TASK}]
        agent.run_loop(run, careful_folder, script.CAREFUL, messages)
    hasty = behavior | {"system": HASTY}
    with project.fork(run.id, script.FORK_AT, workspace=hasty_folder, behavior=hasty, harness=code) as fork:
        messages = [{"role": "system", "content": HASTY}, *fork.messages[1:]]
        agent.run_loop(fork, hasty_folder, script.HASTY, messages)

    for scored, workspace in ((run, careful_folder), (fork, hasty_folder)):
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
