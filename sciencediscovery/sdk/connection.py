"""Requests to a server. Every request that the SDK sends is safe to repeat, so failed ones are retried."""

import os
import random
import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import httpx
from socksio import SOCKSError

from cas import framing
from cas.blobs import Blob
from cas.errors import Error, Invalid, Unavailable
from sciencediscovery.protocol import problems
from sciencediscovery.sdk import network

JSON = "application/json"

_RETRIED_STATUSES = (429, 502, 503, 504)
# How long to retry an address that has never answered. It is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 3.0


class Backoff:
    """Growing pauses between tries, counted from the first failure."""

    def __init__(self) -> None:
        self._first_failure: float | None = None
        self._pause = 0.05

    def wait(self, patience: float) -> bool:
        """Pause before the next try. Returns False if that would be more than `patience` seconds after the first."""
        self._first_failure = self._first_failure or time.monotonic()
        if time.monotonic() + self._pause > self._first_failure + patience:
            return False
        time.sleep(self._pause * random.uniform(0.5, 1))  # noqa: S311
        self._pause = min(self._pause * 2, 3)
        return True


class Connection:
    def __init__(self, url: str, token: str | None, retry_seconds: float) -> None:
        self._address = _parse_address(url)
        if token and not re.fullmatch(r"[!-~]+", token):
            raise Invalid("INVALID_TOKEN", "The token holds a space or a character that no token has. Copy it again.")
        self.url = url.rstrip("/")
        self.retry_seconds = retry_seconds
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._proxy = network.proxy_for(self._address)
        self._has_answered = False
        self._clients: dict[int, httpx.Client] = {}

    def send(
        self,
        method: str,
        path: str,
        *,
        params: Any = None,
        headers: dict[str, str] | None = None,
        body: bytes = b"",
        blobs: Sequence[Blob] = (),
        expect: str = JSON,
    ) -> httpx.Response:
        """A successful response of the media type `expect`. Unless that is JSON, the caller must read and close it."""
        headers = self._headers | {"Content-Type": framing.MEDIA_TYPE if blobs else JSON} | (headers or {})
        if blobs:
            headers["Content-Length"] = str(len(body) + 1 + framing.framed_size(blobs))
        backoff = Backoff()
        while True:
            client = self._client()
            content = framing.write_frames(blobs, body + b"\n") if blobs else body
            request = client.build_request(method, self.url + path, params=params, content=content, headers=headers)
            try:
                response = client.send(request, stream=True)
                self._has_answered = True
                if response.is_success and (_media_type(response) == expect or response.status_code == 204):
                    if expect == JSON:
                        response.read()
                    return response
                with closing(response):
                    error = self._refusal(response)
                if response.status_code not in _RETRIED_STATUSES:
                    raise error
            except (httpx.RequestError, SOCKSError) as cause:
                error = self._unreachable(cause)
            patience = self.retry_seconds if self._has_answered else min(self.retry_seconds, _FIRST_CONTACT_SECONDS)
            if not backoff.wait(patience):
                raise error

    def unexpected(self, response: httpx.Response) -> Error:
        """The error for an answer that is not our server's. It quotes no body and no query, which may hold secrets."""
        answer = f"{response.status_code} {response.reason_phrase}".strip()
        advice = (
            "Check the address. If a sign-in gateway stands before the server, it must let requests "
            "to /api/ through with their Authorization header."
        )
        if response.has_redirect_location:
            answer += f" and points to {re.split('[?#;]', response.headers['Location'])[0][:200]}"
        elif _media_type(response) == "text/html":
            answer += " with a web page"
        if response.status_code == 407:
            advice = "The proxy wants a login. Put it in the proxy's address, as http://USER:PASSWORD@HOST:PORT."
        elif response.status_code == 413:
            advice = "A proxy before the server limits the size of requests. Lift that limit."
        elif response.is_server_error:
            advice = "The server may be down, behind a proxy that answers for it."
        message = f"{self._route()} answered {answer}, and not as ScienceDiscovery does. {advice}"
        return Unavailable("UNEXPECTED_RESPONSE", message, http_status=response.status_code)

    def _refusal(self, response: httpx.Response) -> Error:
        if _media_type(response) == problems.MEDIA_TYPE:
            response.read()
            with suppress(ValueError, KeyError, AttributeError):  # A gateway's problem document has other fields.
                return problems.from_problem(response.json())
        return self.unexpected(response)

    def _unreachable(self, cause: Exception) -> Error:
        reason = str(cause).rstrip(".") or type(cause).__name__
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            message = (
                f"The certificate of {self._route()} is not trusted: {reason}. If your own authority signed it, "
                "set SSL_CERT_FILE to that authority's certificate. Check SSL_CERT_DIR too, if it is set."
            )
        else:
            message = f"{self._route()} did not answer: {reason}."
        return Unavailable("SERVER_UNREACHABLE", message)

    def _route(self) -> str:
        return f"{self.url} (through the proxy {self._proxy.url})" if self._proxy else self.url

    def _client(self) -> httpx.Client:
        """Each process has its own client, because a forked child must not use its parent's connections."""
        pid = os.getpid()
        if pid not in self._clients:
            self._clients[pid] = network.client_for(self._address, self._proxy)
        return self._clients[pid]


def _parse_address(url: str) -> httpx.URL:
    if re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url, re.IGNORECASE):
        with suppress(httpx.InvalidURL):
            return httpx.URL(url)
    raise Invalid("INVALID_URL", "A server's address looks like http://HOST:PORT, with no login or query in it.")


def _media_type(response: httpx.Response) -> str:
    return str(response.headers.get("Content-Type", "")).partition(";")[0].strip().lower()
