"""What an admitted record depends on, read without building its value. Admission has checked the rest."""

import msgspec

from cas.references import Ref


class Links(msgspec.Struct, gc=False):
    kind: str
    dependencies: list[Ref]

    @property
    def is_tree(self) -> bool:
        return self.kind == "WorkspaceTree"


of = msgspec.json.Decoder(Links).decode
