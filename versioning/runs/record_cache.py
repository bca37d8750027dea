"""Records that this process has just admitted, kept so that the checks of the next commit need not parse them again."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from cas.blobs import Blob
from cas.objects import Write
from cas.references import Ref
from versioning import records

_MOST_RECORDS, _LARGEST = 1024, 8192

_recent: OrderedDict[tuple[int, Ref], records.Record] = OrderedDict()


class CachedRecords:
    """A write's objects. A record is served only to the project that it was read for."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        project = self._write.project.pk
        known = [_recent.get((project, ref)) for ref in refs]
        rest = self._write.fetch([ref for ref, record in zip(refs, known, strict=True) if not record])
        for record in known:
            blob = record or next(rest)
            if not record and blob.ref.is_record and blob.ref.size <= _LARGEST:
                blob = _recent[project, blob.ref] = records.decode(blob)
                if len(_recent) > _MOST_RECORDS:
                    _recent.popitem(last=False)
            yield blob
