"""The names of refs."""

import re
from urllib.parse import quote

from cas.errors import Invalid

# Only a run's own commits, an import or `adopt` may move these.
RESERVED = ("trajectories/", "attempts/", "failures/", "agents/")
_LONGEST = 512


def _escaped(identifier: str) -> str:
    return quote(identifier, safe="!~*'()")


def run_start(run: str) -> str:
    return f"trajectories/{_escaped(run)}/start"


def run_head(run: str) -> str:
    return f"trajectories/{_escaped(run)}/head"


def attempts(run: str, turn: int | str) -> str:
    return f"attempts/{_escaped(run)}/{turn}"


def failures(run: str, turn: int | str) -> str:
    return f"failures/{_escaped(run)}/{turn}"


def of_turn(run: str, turn: int | str) -> list[str]:
    """The two refs that a turn may have. With an empty `turn`, the prefixes of those refs for every turn."""
    return [attempts(run, turn), failures(run, turn)]


def run_prefixes(run: str) -> list[str]:
    return [f"trajectories/{_escaped(run)}/", *of_turn(run, "")]


def workspace_head(path_hash: str) -> str:
    return f"workspaces/{path_hash}/head"


def check_user_name(name: str) -> str:
    """Refuse a name that a user may not give to a ref. Its length is counted in UTF-16 units."""
    if re.search(r"[\x00-\x1f\ud800-\udfff]", name) or not 0 < len(name.encode("utf-16-le")) <= 2 * _LONGEST:
        raise Invalid("INVALID_REF_NAME", f"A ref's name has 1 to {_LONGEST} characters, and no control characters.")
    if name.startswith(RESERVED):
        raise Invalid("RESERVED_REF_NAME", f"{name!r} belongs to a run, and moves only when that run commits.")
    return name
