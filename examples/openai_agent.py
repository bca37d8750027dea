"""A small data-analysis agent for any OpenAI-compatible endpoint, with every turn recorded.

    export OPENAI_BASE_URL=https://api.openai.com/v1 OPENAI_API_KEY=...
    python examples/openai_agent.py MODEL FOLDER "Plot the mean of each site in samples.csv"

The model's code runs as you, with no sandbox. The run goes where the SCIENCEDISCOVERY_* variables say.
"""

import os
import subprocess
import sys

import httpx

import sciencediscovery as sd

MOST_TURNS = 30
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "run_python",
            "description": "Run Python code in the workspace, and return what it prints.",
            "parameters": {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
        },
    }
]


def call_model(request: dict) -> dict:
    url = os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions"
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"}
    return httpx.post(url, json=request, headers=headers, timeout=600).raise_for_status().json()


def main(model: str, workspace: str, task: str) -> None:
    def run_python(code: str) -> str:
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=workspace, capture_output=True, text=True, timeout=600, check=False)  # noqa: S603
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return done.stdout

    messages = [{"role": "user", "content": task}]
    with sd.connect().start_run(agent="analyst", workspace=workspace, behavior={"model": model, "tools": TOOLS}) as run:
        for _ in range(MOST_TURNS):
            request = {"model": model, "messages": messages, "tools": TOOLS}
            with run.turn(request) as turn:
                turn.model_result(reply := call_model(request))
                messages.append(message := reply["choices"][0]["message"])
                for call in message.get("tool_calls") or []:
                    result = turn.run_tool(call, run_python)
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            if not message.get("tool_calls"):
                break
    print(f"{message['content']}\n\nRecorded as run {run.id}.")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
