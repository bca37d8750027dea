"""The flight recorder and time machine for AI agents that do science.

Names load on first use, so that `sciencediscovery --help` imports almost nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sciencediscovery import name_clashes

if TYPE_CHECKING:
    from cas.errors import Error
    from cas.references import DataRef, Ref, StateRef
    from sciencediscovery.sdk.project import Project, connect
    from sciencediscovery.sdk.run import Run
    from sciencediscovery.sdk.turn import Turn
    from versioning.runs.turn_reader import PastTurn
    from versioning.trees.lock import workspace_lock

__version__ = "0.1.0"
__all__ = ["DataRef", "Error", "PastTurn", "Project", "Ref", "Run", "StateRef", "Turn", "connect", "workspace_lock"]

_NAMES_BY_MODULE = {
    "cas.errors": ("Error",),
    "cas.references": ("DataRef", "Ref", "StateRef"),
    "sciencediscovery.sdk.project": ("Project", "connect"),
    "sciencediscovery.sdk.run": ("Run",),
    "sciencediscovery.sdk.turn": ("Turn",),
    "versioning.runs.turn_reader": ("PastTurn",),
    "versioning.trees.lock": ("workspace_lock",),
}

name_clashes.require("cas", "versioning")


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'sciencediscovery' has no attribute {name!r}")
