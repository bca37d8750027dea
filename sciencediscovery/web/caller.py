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
        """Masks the caller's own token. The server's environment is no secret of theirs, so it is left out."""
        return Masker({"SCIENCEDISCOVERY_TOKEN": self.token}, environment=False)

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return ProjectObjects(self.project).fetch(refs)


def _without_our_tokens(operation: Operation[Result]) -> Operation[Result]:
    """A token that was pasted into a name, a description or an error is not kept. A file's content is never altered."""
    masked = {
        name: hidden
        for name in operation.__struct_fields__
        if type(text := getattr(operation, name)) is str
        and name != "content"
        and (hidden := without_tokens(text)) != text
    }
    return msgspec.structs.replace(operation, **masked) if masked else operation
