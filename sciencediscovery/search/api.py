"""Comparing and searching a project's runs."""

from sciencediscovery.protocol import inspection as ops
from sciencediscovery.search import comparing, finding
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles
from versioning.diffs.files import add_lines, under


@handles
def diff(op: ops.Diff, caller: Caller) -> ops.Comparison:
    found = comparing.compare_targets(caller.project, op.a, op.b, lines=op.lines)
    if op.path:
        found.files = under(op.path, found.files)
        found.files_at_end = found.files_at_end and under(op.path, found.files_at_end)
    if op.lines:
        add_lines(caller, [*found.files, *(found.files_at_end or ())], lines=op.lines)
    return found


@handles
def search(op: ops.Search, caller: Caller) -> ops.Found:
    return finding.search([caller.project], op.q, kind=op.kind, cursor=op.cursor, limit=op.limit)
