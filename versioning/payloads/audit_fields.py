"""The fields of an audit record, with large values stored as objects."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cas.blobs import Blob, blob_of, blob_of_file
from cas.errors import file_errors
from cas.references import TEXT, Ref
from versioning.payloads.masking import Masker
from versioning.payloads.values import plain
from versioning.records import audits, jsontext

_SETTINGS = ("url", "source_url")  # Text that may hold a login, or a key in its query.


class AuditFields:
    """Turns a caller's values into an audit record's fields. Text and JSON are masked; bytes and files are not."""

    def __init__(self, emit: Callable[[Blob], None], masker: Masker) -> None:
        self._emit = emit
        self._masker = masker
        self.refs: list[Ref] = []

    def fields(self, kind: str, given: Mapping[str, Any]) -> audits.Fields:
        # Credentials are looked for in all fields first, because an `error` may quote the key of a `request`.
        found = {
            name: self._masker.mask_settings(value, name) if isinstance(value, Mapping) or name in _SETTINGS else value
            for name, value in given.items()
        }
        masked = {name: self._masker.mask(value) if isinstance(value, str) else value for name, value in found.items()}
        return audits.parse_fields(kind, masked, self.store)

    def store(self, value: Any, field: str) -> Ref:
        if isinstance(value, Ref):
            return value
        if isinstance(value, Path):
            with file_errors():
                blob = blob_of_file(value)
        elif isinstance(value, bytes):
            blob = blob_of(value)
        elif isinstance(value, str):
            blob = blob_of(self._masker.mask(value).encode(errors="backslashreplace"), media_type=TEXT)
        else:
            safe = self._masker.mask(self._masker.mask_settings(plain(value, field), field))
            blob = blob_of(jsontext.dump(safe), media_type="application/json")
        return self.keep(blob)

    def keep(self, blob: Blob) -> Ref:
        self._emit(blob)
        self.refs.append(blob.ref)
        return blob.ref
