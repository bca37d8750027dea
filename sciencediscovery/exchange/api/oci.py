"""The store's part of an OCI export and import: listing a run's contents, and making runs from such a list."""

from sciencediscovery.exchange.oci import contents
from sciencediscovery.protocol import exchange as ops
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


@handles
def get_contents(op: ops.GetContents, caller: Caller) -> ops.Contents:
    return contents.describe(caller.project, op.run)


@handles
def commit_import(op: ops.CommitImport, caller: Caller) -> ops.ImportedRuns:
    if op.dry_run:
        outcomes = contents.compare(caller.project, op.contents)
    else:
        outcomes = contents.install(caller.project, op.contents)
    first, *subagents = outcomes
    return ops.ImportedRuns([first], subagents, outcomes)
