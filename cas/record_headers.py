"""What an admitted record depends on, read without building its value. Admission has checked the rest."""

from typing import Literal

import msgspec

from cas.references import Ref


class RecordHeader(msgspec.Struct, gc=False, rename="camel"):
    kind: str
    schema_version: Literal[1]  # A later one might keep its dependencies elsewhere.
    dependencies: list[Ref]

    @property
    def is_tree(self) -> bool:
        return self.kind == "WorkspaceTree"


parse = msgspec.json.Decoder(RecordHeader).decode
