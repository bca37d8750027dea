"""Reading part of an object. Its digest covers only the whole, so a part is checked by reading the whole as well."""

import hashlib
from collections.abc import Iterable, Iterator

from cas.blobs import damaged, verified
from cas.errors import Damaged
from cas.references import Ref


def exactly(ref: Ref, part: range, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The bytes of `part`, from `chunks` that begin where it does. Raises if they end too soon."""
    left = len(part)
    for chunk in chunks:
        yield chunk[:left]
        left -= len(chunk)
        if left <= 0:
            return
    message = f"The stored bytes of {ref.digest} number fewer than {ref.size:,}."
    raise Damaged("OBJECT_DAMAGED", message, ref=ref.to_json(), fault="wrong-size")


def verified_part(ref: Ref, part: range, chunks: Iterable[bytes], whole: Iterable[bytes]) -> Iterator[bytes]:
    """Pass on the `chunks` of `part`, but hold the last one back until `whole` is known to be intact and to hold them.

    `whole` is read only then. So a download that is cut and resumed many times pays for it once, at the end.
    """
    sent, held = hashlib.sha256(), b""
    for chunk in chunks:
        if held:
            yield held
        sent.update(chunk)
        held = chunk
    stored, offset = hashlib.sha256(), 0
    for chunk in verified(ref, whole, damaged):
        stored.update(chunk[max(0, part.start - offset) : max(0, part.stop - offset)])
        offset += len(chunk)
    if sent.digest() != stored.digest():
        message = f"The stored bytes of {ref.digest} changed while they were read. Download all of it again."
        raise Damaged("OBJECT_DAMAGED", message, ref=ref.to_json(), fault="wrong-hash")
    yield held
