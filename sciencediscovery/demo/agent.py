"""The demo's loop and tools: an ordinary runner that uses only the public SDK."""

import inspect
import shutil
import sys
from pathlib import Path
from typing import Any

import sciencediscovery as sd
from sciencediscovery.demo import script


class Tools:
    """Each public method is a tool, and its docstring is the description that the model is given."""

    def __init__(self, run: sd.Run, turn: sd.Turn, workspace: Path) -> None:
        self._run = run
        self._turn = turn
        self._workspace = workspace

    def read_file(self, path: str) -> str:
        """Read a text file."""
        return (self._workspace / path).read_text()

    def run_python(self, path: str, code: str) -> str:
        """Save a Python program and run it."""
        (self._workspace / path).write_text(code)
        done = self._turn.execute([sys.executable, path], echo=False)
        if done.exit_code:
            raise RuntimeError(done.stderr)
        return done.stdout

    def delegate(self, task: str) -> str:
        """Have a subagent work on a copy of the data."""
        copy = shutil.copytree(self._workspace / "data", self._workspace.parent / "checker" / "data").parent
        with self._run.subagent("checker", workspace=copy, behavior={"model": script.MODEL}) as child:
            return run_loop(child, copy, script.CHECKER, [{"role": "user", "content": task}])

    def publish(self, path: str, inputs: list[str]) -> str:
        """Publish a file, and name the artifacts that it was made from."""
        version = self._turn.declare_artifact(path, inputs=inputs)
        return f"Published {version.name}, version {version.version}."

    def check_out(self, artifact: str, path: str) -> str:
        """Copy an artifact's latest version into the workspace."""
        copy = self._turn.materialize_artifact(artifact, None, path)
        self._turn.state["editing"] = {"artifact_id": copy.artifact_id, "base_version_id": copy.version_id}
        return f"Version {copy.version} of {artifact} is at {path}."

    def revise(self, path: str) -> str:
        """Publish the edited copy as the next version."""
        version = self._turn.declare_artifact(path, **self._turn.state.pop("editing"))
        return f"Published {version.name}, version {version.version}."


def _definition(name: str, tool: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(tool).parameters.values())[1:]
    properties = {
        parameter.name: {"type": "string" if parameter.annotation is str else "array"} for parameter in parameters
    }
    return {
        "type": "function",
        "function": {
            "name": name,
            "description": tool.__doc__,
            "parameters": {"type": "object", "properties": properties},
        },
    }


TOOLS = [_definition(name, tool) for name, tool in vars(Tools).items() if not name.startswith("_")]


def run_loop(run: sd.Run, workspace: Path, replies: list[script.Reply], messages: list[Any]) -> str:
    """Take turns until the model calls no tool, and return its last message's text."""
    while True:
        request = {"model": script.MODEL, "messages": messages, "tools": TOOLS}
        with run.turn(request) as turn:
            reply = script.reply(replies, turn.index, request)
            turn.model_result(reply)
            message = reply["choices"][0]["message"]
            messages.append(message)
            for call in message.get("tool_calls", []):
                tool = getattr(Tools(run, turn, workspace), call["function"]["name"])
                result = turn.run_tool(call, tool)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            turn.state["files"] = sorted(path.name for path in workspace.iterdir() if path.is_file())
        if "tool_calls" not in message:
            return str(message["content"])
