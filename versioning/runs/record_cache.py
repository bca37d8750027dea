"""Recently parsed records. A commit checks many of the same records as the commit before it.

The cache is shared by every store and project in the process. That is safe because it only saves reading and parsing:
a reference means the same bytes everywhere, and whether the project holds them is always asked of the write.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from cas.blobs import Blob
from cas.memory import Budget
from cas.objects import Staged
from cas.references import Ref
from versioning import records

_MOST_RECORDS = 1024
_LARGEST_MEMORY = 48 * 1024  # A step with twenty tool calls takes less.

_parsed: OrderedDict[Ref, records.Record] = OrderedDict()


class CachedRecords:
    """The records that a commit checks, already parsed. Those that were not in the cache share one budget."""

    def __init__(self, staged: Staged) -> None:
        self._staged = staged
        self._budget = Budget("The records of a turn")

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        self._staged.rely_on(refs)  # Before the cache is asked, since it also has other projects' records.
        return (_parsed.get(ref) or self._read(ref) for ref in refs)

    def _read(self, ref: Ref) -> Blob:
        [blob] = self._staged.fetch([ref])
        before = self._budget.spent
        record = records.decode_within(self._budget, blob)
        if self._budget.spent - before <= _LARGEST_MEMORY:
            _parsed[ref] = record
            if len(_parsed) > _MOST_RECORDS:
                _parsed.popitem(last=False)
        return record
