"""What an agent's state holds besides its conversation and its files."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cas.references import StateRef
from versioning.conversations import dialects
from versioning.records.kinds import Fidelity
from versioning.runs.turn_reader import PastState

FIDELITY = [
    Fidelity("agent-state-and-workspace", "restorable", "Conversation, state and files come back exactly."),
    Fidelity(
        "kernel-environment-memory-graph", "reference-only", "Kernel heaps and outside databases are named, not copied."
    ),
    Fidelity("external-effects", "external-side-effect", "What tools did outside the workspace cannot be undone."),
]
REDACTED = Fidelity("payloads", "redacted", "Credentials were masked before hashing.")


class Child(NamedTuple):
    """A subagent's run, with its latest step."""

    id: str
    agent: str
    status: str
    head: StateRef | None


@dataclass
class RunState:
    state: dict[str, Any] = field(default_factory=dict)
    visible_tools: list[str] = field(default_factory=list)
    revealed_tools: list[str] = field(default_factory=list)
    permissions: dict[str, Any] = field(default_factory=dict)
    environments: dict[str, Any] = field(default_factory=dict)
    artifacts: list[Any] = field(default_factory=list)
    children: list[Any] = field(default_factory=list)

    @classmethod
    def of_state(cls, past: PastState) -> "RunState":
        tools = dialects.mapping(past.runtime.get("toolState"))
        authorities = past.authorities
        return cls(
            state=past.state,
            visible_tools=_names(tools.get("visible")),
            revealed_tools=_names(tools.get("revealed")),
            permissions=authorities.get("permissions", {}),
            environments=authorities.get("environments", {}),
            artifacts=dialects.mappings(authorities.get("artifacts")),
            children=dialects.mappings(authorities.get("children")),
        )

    def materialized(self) -> list[str]:
        """The ids of the versions that the run has copied in. They are inputs of whatever it makes afterwards."""
        entries = map(dialects.mapping, self.artifacts)
        return [
            entry["versionId"] for entry in entries if entry.get("action") == "materialized" and "versionId" in entry
        ]

    def runtime(self) -> dict[str, Any]:
        """The value of a state record's `runtime` field."""
        visible = list(dict.fromkeys(self.visible_tools + self.revealed_tools))
        return {"state": self.state, "toolState": {"visible": visible, "revealed": self.revealed_tools}}

    def authorities(self) -> dict[str, Any]:
        """The value of a state record's `authorities` field."""
        return {
            "artifacts": self.artifacts,
            "children": self.children,
            "permissions": self.permissions,
            "environments": self.environments,
        }


def _names(value: Any) -> list[str]:
    return [name for name in value if isinstance(name, str)] if isinstance(value, list) else []
