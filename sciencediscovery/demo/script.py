"""What stands in for the model: fixed replies, in the shape of OpenAI chat completions."""

import json
from typing import Any

from sciencediscovery.demo import study

MODEL = "scripted (no real model)"

Call = tuple[str, dict[str, Any]]  # A tool's name and arguments.
Reply = tuple[str, list[Call]]  # What the model says in one turn, and the tools that it calls.


def _python(path: str, code: str) -> Call:
    return "run_python", {"path": path, "code": code}


_PLOT, _WRITE = _python("plot.py", study.PLOT), _python("write_report.py", study.REPORT)
_PUBLISH_FIGURE: Call = ("publish", {"path": "figure.svg", "inputs": ["data/nitrate.csv"]})
_PUBLISH_REPORT: Call = ("publish", {"path": "report.md", "inputs": ["figure.svg"]})

CAREFUL: list[Reply] = [
    ("I will look at the data first.", [("read_file", {"path": "data/nitrate.csv"})]),
    ("Three sites with eight replicates each. Now the means.", [_python("analyse.py", study.analysis("nitrate"))]),
    ("I misnamed the column: it is `nitrate_mg_l`.", [_python("analyse.py", study.analysis("nitrate_mg_l"))]),
    (
        "The inlet's spread is far too wide. I will have the data checked.",
        [("delegate", {"task": "Find entry errors."})],
    ),
    (
        "One value has a slipped decimal point. I will leave it out.",
        [_python("analyse.py", study.analysis("nitrate_mg_l", "10"))],
    ),
    ("The sites now differ clearly. Here is the figure.", [_PLOT, _PUBLISH_FIGURE]),
    ("Now the report.", [_WRITE, _PUBLISH_REPORT]),
    (
        "The report must say what was left out. I will revise it.",
        [
            ("check_out", {"artifact": "report.md", "path": "edit.md"}),
            _python("add_caveat.py", study.CAVEAT),
            ("revise", {"path": "edit.md"}),
        ],
    ),
    ("Nitrate rises from **inlet** to **outlet**. The figure and the revised report are published.", []),
]

FORK_AT = 3  # The hasty fork shares the careful run's turns up to this one.
HASTY: list[Reply] = [
    *CAREFUL[: FORK_AT + 1],
    ("I was told to keep every value, so I will plot them as they are.", [_PLOT, _WRITE]),
    ("Nitrate is highest at the **inlet**.", []),
]

CHECKER: list[Reply] = [
    ("I will compare each value with the median.", [_python("check.py", study.CHECK)]),
    ("Inlet replicate 6 is ten times its neighbours: probably a slipped decimal point.", []),
]


def reply(script: list[Reply], turn: int, request: dict[str, Any]) -> dict[str, Any]:
    said, calls = script[turn]
    message: dict[str, Any] = {"role": "assistant", "content": said}
    if calls:
        message["tool_calls"] = [
            {
                "id": f"call_{turn}_{number}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for number, (name, arguments) in enumerate(calls)
        ]
    # With no tokeniser, four characters count as a token.
    usage = {"prompt_tokens": len(json.dumps(request)) // 4, "completion_tokens": len(json.dumps(message)) // 4}
    return {"model": MODEL, "choices": [{"index": 0, "message": message}], "usage": usage}
