"""Comparing and searching a project's runs."""

import logging
import re
from collections.abc import Callable

from cas.references import as_ref
from sciencediscovery.protocol import inspection as ops
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.sdk.methods.objects import Target

logger = logging.getLogger("sciencediscovery")

_PAGE = 2_000


class Inspection(ProjectConnection):
    def diff(self, a: Target, b: Target, *, path: str | None = None, lines: int = 100_000) -> ops.Comparison:
        """Compare two runs at their first `divergence`, or two turns, snapshots, trees, records or files.

        `path` keeps one file or folder, and `lines` bounds the line diffs of all files together.
        """
        old, new = (target if isinstance(target, str) else as_ref(target).digest for target in (a, b))
        return self.backend.call(ops.Diff(old, new, path, lines))

    def search(
        self,
        query: str,
        *,
        kind: ops.HitKind | None = None,
        limit: int | None = None,
        on_indexing: Callable[[int], object] | None = None,
    ) -> list[ops.Hit]:
        """Every hit, or the first `limit`, in all that was committed before the call.

        This waits for the index, and tells `on_indexing` how many turns are left.
        """
        query = re.sub(r"[\ud800-\udfff]", " ", query)  # A URL cannot carry these, and they only part words.
        size = _PAGE if limit is None else min(limit, _PAGE)
        while (page := self.backend.call(ops.Search(query, kind, limit=size))).pending:
            if on_indexing:
                on_indexing(page.pending)
        if page.unreadable:
            logger.warning("%d turns were not searched, since objects are damaged. Run verify.", page.unreadable)
        hits = page.results
        while page.next and (limit is None or len(hits) < limit):
            page = self.backend.call(ops.Search(query, kind, page.next, size))
            hits += page.results
        return hits[:limit]
