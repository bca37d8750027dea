"""The backend for a server. Every operation that the SDK sends is safe to repeat, so failed requests are retried."""

import json
import os
import random
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from cas import framing, limits
from cas.blobs import Blob, checked
from cas.errors import Error, Invalid, Unavailable
from cas.references import Ref
from sciencediscovery import config
from sciencediscovery.protocol import Operation, Result, parse, problems, result_type
from sciencediscovery.protocol.objects import CheckObject, Download, WhoAmI
from versioning.records import jsontext

_RETRIED_STATUSES = (429, 502, 503, 504)
# How long to retry an address that has never answered. It is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 3.0


class RemoteBackend:
    def __init__(self, url: str, token: str | None, project: str | None, retry_seconds: float) -> None:
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url, re.IGNORECASE):
            raise Invalid(
                "INVALID_URL", "A server's address looks like http://HOST:PORT, with no login or query in it."
            )
        if token and not re.fullmatch(r"[!-~]+", token):
            raise Invalid("INVALID_TOKEN", "The token holds a space or a character that no token has. Copy it again.")
        self.url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._given_project = project
        self._retry_seconds = retry_seconds
        self._has_answered = False
        self._clients: dict[int, httpx.Client] = {}

    def call(self, operation: Operation[Result], blobs: Iterable[Blob] = ()) -> Result:
        fields = msgspec.to_builtins(parse(type(operation), msgspec.structs.asdict(operation)))
        method, route = operation.route.split()
        # The fields that the route names go in the path. The others go in the query or the body.
        path = self._path(re.sub(r"{(\w+)}", lambda name: quote(str(fields.pop(name[1])), safe=""), route))
        if method == "GET":
            query = {key: value for key, value in fields.items() if value is not None}
            response = self._send(method, path, params=query)
        else:
            response = self._send(method, path, body=jsontext.dump(fields), blobs=list(blobs))
        result: Result = msgspec.convert(json.loads(response.content or "null"), result_type(type(operation)))
        return result

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        """If a download breaks between objects, ask for the rest again. Give up if one object fails four times."""
        done = failures = 0
        while done < len(refs):
            wanted = list(refs[done : done + limits.BATCH_OBJECTS])
            response = self._send(
                "POST", self._path("batch/download"), body=msgspec.json.encode(Download(wanted)), stream=True
            )
            with closing(response):
                frames = framing.read_frames(framing.as_stream(_chunks_until_disconnect(response)))
                for ref in wanted:
                    try:
                        blob = checked(ref, self._content(ref, next(frames)))
                    except (StopIteration, Invalid):
                        failures += 1
                        if failures > 3:
                            raise self._broken_download(ref) from None
                        self.call(CheckObject(ref))  # Raises if the server stopped because the object is damaged.
                        break
                    done, failures = done + 1, 0
                    yield blob
                else:
                    next(frames, None)  # Read to the end, so that the connection can be reused.

    def _content(self, ref: Ref, frame: Blob) -> Iterator[bytes]:
        try:
            yield from frame.chunks()
        except Invalid:
            raise self._broken_download(ref) from None

    def _broken_download(self, ref: Ref) -> Error:
        """A server that finds damage during a download can only disconnect. So ask it, which raises if that was why."""
        self.call(CheckObject(ref))
        return Unavailable("DOWNLOAD_INCOMPLETE", f"The connection to {self.url} broke while reading {ref.digest}.")

    @cached_property
    def project(self) -> str:
        return self._given_project or self.call(WhoAmI()).project or config.DEFAULT_PROJECT

    def _path(self, route: str) -> str:
        if route.startswith("/"):
            return f"/api/v1{route}"
        return f"/api/v1/projects/{quote(self.project, safe='')}/{route}"

    def _send(
        self,
        method: str,
        path: str,
        *,
        params: Any = None,
        body: bytes = b"",
        blobs: Sequence[Blob] = (),
        stream: bool = False,
    ) -> httpx.Response:
        headers = {**self._headers, "Content-Type": framing.MEDIA_TYPE if blobs else "application/json"}
        if blobs:
            headers["Content-Length"] = str(len(body) + 1 + framing.framed_size(blobs))
        first_failure, pause = None, 0.05
        while True:
            client = self._client()
            content = framing.write_frames(blobs, body + b"\n") if blobs else body
            try:
                response = client.send(
                    client.build_request(method, self.url + path, params=params, content=content, headers=headers),
                    stream=stream,
                )
                self._has_answered = True
                if response.is_success:
                    return response
                response.read()
                error = self._refusal(response)
                if response.status_code not in _RETRIED_STATUSES:
                    raise error
            except httpx.TransportError as cause:
                error = Unavailable(
                    "SERVER_UNREACHABLE", f"{self.url} did not answer: {cause or type(cause).__name__}."
                )
            first_failure = first_failure or time.monotonic()
            patience = self._retry_seconds if self._has_answered else min(self._retry_seconds, _FIRST_CONTACT_SECONDS)
            if time.monotonic() + pause > first_failure + patience:
                raise error
            time.sleep(pause * random.uniform(0.5, 1))  # noqa: S311
            pause = min(pause * 2, 3)

    def _refusal(self, response: httpx.Response) -> Error:
        if response.headers.get("Content-Type") == problems.MEDIA_TYPE:
            return problems.from_problem(response.json())
        message = (
            f"{self.url} answered {response.status_code} {response.reason_phrase}, and not as ScienceDiscovery does."
        )
        return Unavailable("UNEXPECTED_RESPONSE", message, http_status=response.status_code)

    def _client(self) -> httpx.Client:
        """Each process has its own client, because a forked child must not use its parent's connections."""
        pid = os.getpid()
        if pid not in self._clients:
            self._clients[pid] = httpx.Client(timeout=httpx.Timeout(600, connect=10))
        return self._clients[pid]


def _chunks_until_disconnect(response: httpx.Response) -> Iterator[bytes]:
    try:
        yield from response.iter_bytes()
    except httpx.TransportError:
        return
