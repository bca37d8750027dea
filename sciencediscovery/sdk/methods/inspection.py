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
        """Compare two turns, snapshots, trees, records or files. Two runs are compared where they first diverge.

        `path` limits the comparison to one file or folder. `lines` limits the length of all line diffs together.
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
        """Search everything that was committed before this call. Returns all hits, or the first `limit`.

        If the search index is behind, this waits for it, and calls `on_indexing` with the number of turns left.
        """
        # A URL cannot carry lone surrogates. The index treats them as spaces anyway.
        query = re.sub(r"[\ud800-\udfff]", " ", query)
        size = _PAGE if limit is None else min(limit, _PAGE)
        while (page := self.backend.call(ops.Search(query, kind, limit=size))).pending:
            if on_indexing:
                on_indexing(page.pending)
        for warning in page.warnings:
            logger.warning("%s", warning)
        hits = page.results
        while page.next and (limit is None or len(hits) < limit):
            page = self.backend.call(ops.Search(query, kind, page.next, size))
            hits += page.results
        return hits[:limit]
