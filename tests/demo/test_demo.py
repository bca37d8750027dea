"""The demo and the example agent, as a newcomer runs them."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.support.harness import ROOT, Server, environment


def test_the_demo_records_publishes_revises_and_forks_over_rest(data_dir, tmp_path):
    with Server(data_dir, "--demo") as server:
        run, fork = server.wait_for(r"run (\w+) and its fork (\w+)").groups()
        project = server.connect()
        assert [(info.status, "scripted" in info.model) for info in project.runs()] == [("completed", True)] * 3
        assert [turn.tool_errors for turn in project.log(run)] == [0, 1, 0, 0, 0, 0, 0, 0, 0]
        assert "KeyError" in project.read_turn(run, 1).tool_results[0].content
        assert project.diff(run, fork).divergence == 4
        careful, hasty = (project.evaluations(scored)[0].score for scored in (run, fork))
        assert careful < 0.2 < hasty

        report = project.artifacts.get("report.md")
        assert (report.version, report.run, report.turn) == (2, run, 7)
        assert b"## Data quality" in project.artifacts.read(report)
        lineage = project.artifacts.lineage(report)
        assert {(run, 5), (run, 7)} <= {(node.run, node.turn) for node in lineage.nodes if node.type == "turn"}
        assert "data/nitrate.csv" in [node.name for node in lineage.nodes]
        project.restore(f"{run}@5", tmp_path / "back")
        assert (tmp_path / "back/figure.svg").read_bytes() == project.artifacts.read("figure.svg")


class Endpoint(BaseHTTPRequestHandler):
    """Answers as an OpenAI-compatible server does: first with a tool call, then with the tool's output."""

    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        arguments = json.dumps({"code": "import os; open('out', 'w'); print(6 * 7, os.environ['OPENAI_API_KEY'])"})
        call = {"id": "c", "type": "function", "function": {"name": "run_python", "arguments": arguments}}
        message = {"content": last["content"]} if last["role"] == "tool" else {"content": None, "tool_calls": [call]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", **message}}]}).encode())


def test_the_example_agent_records_an_openai_compatible_endpoint(local, work):
    with HTTPServer(("127.0.0.1", 0), Endpoint) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        variables = environment(data_dir=local.data_dir) | {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{endpoint.server_port}",
            "OPENAI_API_KEY": "k" * 20,
        }
        subprocess.run(
            [sys.executable, ROOT / "examples/openai_agent.py", "m", work, "Multiply."], env=variables, check=True
        )
        endpoint.shutdown()
    [run] = local.runs()
    assert [(turn.files_added, turn.said) for turn in local.log(run.id)] == [
        (1, ""),
        (0, "42 [REDACTED:OPENAI_API_KEY]\n"),
    ]
