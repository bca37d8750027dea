"""The caller of an operation or a page."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from cas.blobs import Blob
from cas.objects import ProjectObjects
from cas.references import Ref
from sciencediscovery.access.rights import Rights
from sciencediscovery.protocol import Operation, Result
from sciencediscovery.web.handlers import handler_of
from versioning.payloads.masking import Masker, without_tokens


@dataclass(frozen=True)
class Caller(Rights):
    """Someone's rights, and the objects that they sent with a request. It is also a `Backend` for the recorder."""

    blobs: Iterable[Blob] = ()

    @classmethod
    def with_rights(cls, rights: Rights) -> Self:
        return cls(**vars(rights))

    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        self.require(operation.role)
        result: Result = handler_of(type(operation))(_without_our_tokens(operation), replace(self, blobs=blobs))
        return result

    def masker(self) -> Masker:
        """Masks the caller's token. Masking the server's own secrets would let a caller test guesses at them."""
        return Masker({"SCIENCEDISCOVERY_TOKEN": self.token}, environment=False)

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return ProjectObjects(self.project).fetch(refs)


def _without_our_tokens(operation: Operation[Result]) -> Operation[Result]:
    """Mask any token of ours that was pasted into a name, a description or an error. File content is left alone."""
    masked = {
        name: hidden
        for name in operation.__struct_fields__
        if type(text := getattr(operation, name)) is str
        and name != "content"
        and (hidden := without_tokens(text)) != text
    }
    return msgspec.structs.replace(operation, **masked) if masked else operation
