"""The caller of an operation or a page."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from cas.blobs import Blob
from cas.objects import ProjectObjects
from cas.references import Ref
from sciencediscovery.access import seen_secrets
from sciencediscovery.access.rights import Rights
from sciencediscovery.protocol import Operation, Result
from sciencediscovery.web.handlers import handler_of
from versioning.payloads.masking import Masker, without_tokens
from versioning.payloads.values import fingerprint

_PROSE_FIELDS = ("error", "rationale", "description")


@dataclass(frozen=True)
class Caller(Rights):
    """Someone's rights, and the objects that they sent with a request. It is also a `Backend` for the recorder."""

    blobs: Iterable[Blob] = ()

    @classmethod
    def with_rights(cls, rights: Rights) -> Self:
        return cls(**vars(rights))

    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        self.require(operation.role)
        result: Result = handler_of(type(operation))(self._without_secrets(operation), replace(self, blobs=blobs))
        return result

    def masker(self, sent: object = None) -> Masker:
        """Masks the caller's token, and whatever in `sent` was a secret in the settings of its earlier requests.

        Masking the server's own secrets would let a caller test guesses at them.
        """
        masker = Masker({"SCIENCEDISCOVERY_TOKEN": self.token}, environment=False)
        if self.seen_secrets and sent:
            content = fingerprint(msgspec.to_builtins(sent, builtin_types=[bytes])) or b""
            masker.known.add(seen_secrets.recognise(self.token, self.seen_secrets, content))
        return masker

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return ProjectObjects(self.project).fetch(refs)

    def _without_secrets(self, operation: Operation[Result]) -> Operation[Result]:
        """Mask our tokens in any text field, and the caller's secrets in prose. File content is left alone."""
        masked = {}
        for name in operation.__struct_fields__:
            if type(text := getattr(operation, name)) is str and name != "content":
                hidden = self.masker(text).mask(text) if text and name in _PROSE_FIELDS else without_tokens(text)
                if hidden != text:
                    masked[name] = hidden
        return msgspec.structs.replace(operation, **masked) if masked else operation
