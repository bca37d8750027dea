"""Recently parsed records. A commit checks many of the same records as the commit before it.

The cache is shared by every store and project in the process. That is safe because it only saves reading and parsing:
a reference means the same bytes everywhere, and whether the project holds them is always asked of the write.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from cas.blobs import Blob
from cas.objects import Write
from cas.references import Ref
from versioning import records

_MOST_RECORDS = 1024
_LARGEST_BYTES = 8192

_parsed: OrderedDict[Ref, records.Record] = OrderedDict()


class CachedRecords:
    """The objects of a write's project, with small records already parsed."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        # This refuses at once unless the project holds all of `refs`. It reads nothing, since we do not iterate it.
        self._write.fetch(refs)
        return (_parsed.get(ref) or self._read(ref) for ref in refs)

    def _read(self, ref: Ref) -> Blob:
        [blob] = self._write.fetch([ref])
        if not ref.is_record or ref.size > _LARGEST_BYTES:
            return blob
        record = _parsed[ref] = records.decode(blob)
        if len(_parsed) > _MOST_RECORDS:
            _parsed.popitem(last=False)
        return record
