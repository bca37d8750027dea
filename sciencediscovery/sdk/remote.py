"""The backend for a server."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from io import BufferedReader
from urllib.parse import quote

import httpx
import msgspec

from cas import framing, limits
from cas.batching import equal_parts
from cas.blobs import CHUNK, Blob, verified
from cas.errors import Error, Invalid, TooLarge, Unavailable
from cas.references import BYTES, Ref
from sciencediscovery import config
from sciencediscovery.protocol import Operation, Result, parse, result_type
from sciencediscovery.protocol.objects import CheckObject, Download, WhoAmI
from sciencediscovery.sdk.connection import Backoff, Connection
from versioning.records import jsontext


class RemoteBackend:
    def __init__(self, url: str, token: str | None, project: str | None, retry_seconds: float) -> None:
        self._connection = Connection(url, token, retry_seconds)
        self.url = self._connection.url
        self._given_project = project

    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        fields = msgspec.to_builtins(parse(type(operation), msgspec.structs.asdict(operation)))
        method, route = operation.route.split()
        # The fields that the route names go in the path. The others go in the query or the body.
        path = self._path(re.sub(r"{(\w+)}", lambda name: quote(str(fields.pop(name[1])), safe=""), route))
        if method == "GET":
            query = {key: value for key, value in fields.items() if value is not None}
            response = self._connection.send(method, path, params=query)
        else:
            response = self._connection.send(method, path, body=jsontext.dump(fields), blobs=list(blobs))
        try:
            result: Result = msgspec.convert(json.loads(response.content or "null"), result_type(type(operation)))
        except (ValueError, msgspec.ValidationError) as cause:
            raise self._connection.unexpected(response) from cause
        return result

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        """Ask for the objects in batches. If one breaks off, the object that it broke in is finished by itself."""
        done, count = 0, limits.BATCH_OBJECTS
        while done < len(refs):
            wanted, start = list(refs[done : done + count]), done
            body = msgspec.json.encode(Download(wanted))
            response = self._connection.send("POST", self._path("batch/download"), body=body, expect=framing.MEDIA_TYPE)
            with closing(response):
                frames = _Frames(framing.as_stream(_chunks_until_disconnect(response)))
                for ref in wanted:
                    frame = frames.content_of(ref)
                    # An export's bytes depend on the sizes of the chunks, so a break must not change those.
                    content = verified(ref, equal_parts(self._completed(ref, frame, frames), CHUNK), self._mismatch)
                    yield Blob(ref, b"".join(content) if ref.size <= CHUNK else content)
                    done += 1
                    for _unread in frame:
                        pass
                    if frames.has_broken:
                        break
                else:
                    frames.finish()
            # On a link that keeps breaking, do not send a long list again for every few objects that come through.
            count = min(4 * (done - start), limits.BATCH_OBJECTS)

    def _completed(self, ref: Ref, frame: Iterator[bytes], frames: "_Frames") -> Iterator[bytes]:
        """The bytes of `frame`, and then whatever it lacks. This gives up after `retry_seconds` without a new byte."""
        received = 0
        for chunk in frame:
            received += len(chunk)
            yield chunk
        if not frames.has_broken:
            return
        backoff = Backoff()
        while True:
            for chunk in self._read_from(ref, received):
                received += len(chunk)
                backoff = Backoff()
                yield chunk
            if received >= ref.size:
                return
            if not backoff.wait(self._connection.retry_seconds):
                raise self._broken_download(ref, f"broke after {received:,} of the {ref.size:,} bytes of")

    def _read_from(self, ref: Ref, start: int) -> Iterator[bytes]:
        """An object's bytes from `start` on, as far as one connection lasts. We hash them, so the server need not."""
        path = self._path(f"blobs/{ref.pool}/{ref.digest}")
        headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"} if ref.size else {}
        response = self._connection.send("GET", path, params={"verify": False}, headers=headers, expect=BYTES)
        with closing(response):
            repeated = 0 if response.status_code == 206 else start  # A proxy may ignore the range.
            for chunk in _chunks_until_disconnect(response):
                if new := chunk[repeated:]:
                    yield new
                repeated = max(0, repeated - len(chunk))

    def _mismatch(self, ref: Ref, _digest: str, _size: int) -> Error:
        return self._broken_download(ref, "delivered wrong bytes for")

    def _broken_download(self, ref: Ref, how: str) -> Error:
        """First ask the server to check the object, which raises if the cause is damage and not the connection."""
        self.call(CheckObject(ref))
        return Unavailable("DOWNLOAD_INCOMPLETE", f"The connection to {self.url} {how} {ref.digest}. Try again.")

    @cached_property
    def project(self) -> str:
        return self._given_project or self.call(WhoAmI()).project or config.DEFAULT_PROJECT

    def _path(self, route: str) -> str:
        if route.startswith("/"):
            return f"/api/v1{route}"
        return f"/api/v1/projects/{quote(self.project, safe='')}/{route}"


class _Frames:
    """The frames of a download, which may break off anywhere. A server that meets damage also just stops."""

    def __init__(self, stream: BufferedReader) -> None:
        self._stream = stream
        self.has_broken = False

    def content_of(self, ref: Ref) -> Iterator[bytes]:
        """As much of the next frame's content as arrives."""
        with suppress(Invalid, TooLarge):
            if framing.read_first_line(self._stream):
                yield from framing.read_exactly(self._stream, ref.size)
                return
        self.has_broken = True

    def finish(self) -> None:
        """Read to the end, so that the connection can be reused."""
        self._stream.read(1)


def _chunks_until_disconnect(response: httpx.Response) -> Iterator[bytes]:
    with suppress(httpx.RequestError):
        yield from response.iter_bytes()
