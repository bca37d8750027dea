"""Reading a stored record's kind and dependencies without parsing its value, which was checked when it was admitted."""

from typing import Literal

import msgspec

from cas.references import Ref


class RecordHeader(msgspec.Struct, gc=False, rename="camel"):
    kind: str
    schema_version: Literal[1]  # A later version might keep its dependencies elsewhere.
    dependencies: list[Ref]

    @property
    def is_tree(self) -> bool:
        return self.kind == "WorkspaceTree"


parse = msgspec.json.Decoder(RecordHeader).decode
