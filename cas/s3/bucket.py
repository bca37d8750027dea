"""The few S3 requests that a store needs. Every failure but an absent key is `Unavailable`."""

import base64
import hashlib
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.handlers import add_expect_header
from urllib3.exceptions import HTTPError

from cas.batching import batches, equal_parts
from cas.blobs import CHUNK
from cas.errors import Invalid, Unavailable
from cas.limits import MIB
from cas.system.addresses import is_loopback

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

Item = TypeVar("Item")
Result = TypeVar("Result")

PART_BYTES = 8 * MIB  # S3 wants at least 5 MiB in each part but the last.
_MOST_PARTS = 10_000  # S3's limit for one object.
_MOST_DELETED = 1_000  # S3's limit for one request.
LARGEST_OBJECT = 1 << 40  # Our own limit: parts grow with their object, and a few are in memory at a time.
_REQUESTS_AT_ONCE, _PARTS_AT_ONCE = 16, 4
_NOT_ALLOWED = ("AccessDenied", "Forbidden", "MethodNotAllowed", "NotImplemented")


class NoSuchKey(Exception):
    """The bucket is there, and says that the key is not."""


class NotAllowed(Exception):
    """The bucket is there, but does not permit or support a request about versions. The argument is its reason."""


class Version(NamedTuple):
    """One version of a key. Deleting a key in a bucket with versioning only adds a version that is a delete marker."""

    key: str
    id: str
    size: int
    is_marker: bool
    is_latest: bool


@dataclass(frozen=True)
class Bucket:
    name: str
    prefix: str

    @classmethod
    def at(cls, url: str) -> "Bucket":
        found = re.fullmatch(r"s3://([\w.-]+)((?:/[\w=-][\w.=-]*)*)/?", url, re.ASCII)
        if not found:
            message = "The bucket's URL must look like s3://BUCKET/PREFIX. Endpoint and login go in AWS_* variables."
            raise Invalid("INVALID_SETTING", message)
        return cls(found[1], f"{found[2]}/".removeprefix("/"))

    def url(self, key: str = "") -> str:
        return f"s3://{self.name}/{self.prefix}{key}"

    def get(self, key: str, start: int = 0) -> Iterator[bytes]:
        """The bytes from offset `start` on. There are none if the key has fewer."""
        wanted: Any = self._location(key) | ({"Range": f"bytes={start}-"} if start else {})
        with _requests() as s3:
            try:
                body = s3.get_object(**wanted)["Body"]
            except ClientError as error:
                if _code(error) == "InvalidRange":
                    return
                raise
            with closing(body):
                yield from body.iter_chunks(CHUNK)

    def size(self, key: str) -> int | None:
        """None for any refusal: the answer to a HEAD has no body, and so cannot tell a lost key from a lost bucket."""
        with _requests() as s3, suppress(ClientError):
            return s3.head_object(**self._location(key))["ContentLength"]
        return None

    def put(self, key: str, content: bytes) -> None:
        with _requests() as s3:
            s3.put_object(**self._location(key), Body=content)

    def put_unless_there(self, key: str, content: bytes) -> None:
        with _requests() as s3:
            try:
                s3.put_object(**self._location(key), Body=content, IfNoneMatch="*")
            except ClientError as error:
                if _code(error) not in ("PreconditionFailed", "ConditionalRequestConflict"):
                    raise

    def put_stream(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        """The key appears only if `chunks` ends without an error."""
        if size <= PART_BYTES:
            self.put(key, b"".join(chunks))
            return
        with _requests() as s3:
            upload: Any = self._location(key) | {
                "UploadId": s3.create_multipart_upload(**self._location(key))["UploadId"]
            }

            def send(part: tuple[int, bytes]) -> Any:
                number, content = part
                answer = s3.upload_part(**upload, PartNumber=number, Body=content)
                return {"PartNumber": number, "ETag": answer["ETag"]}

            part_size = max(PART_BYTES, math.ceil(size / _MOST_PARTS))
            parts = equal_parts(chunks, part_size)  # Some S3 servers insist on equal sizes.
            sent = list(concurrently(send, enumerate(parts, 1), _PARTS_AT_ONCE))
            s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})

    def abort_parts(self, key: str) -> None:
        """Discard the parts of unfinished uploads. They appear in no listing of keys, but are billed all the same."""
        with _requests() as s3:
            for page in s3.get_paginator("list_multipart_uploads").paginate(Bucket=self.name, Prefix=self.prefix + key):
                for upload in page.get("Uploads", []):
                    with suppress(s3.exceptions.NoSuchUpload):
                        s3.abort_multipart_upload(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])

    def keys(self, prefix: str) -> list[str]:
        with _requests() as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=self.prefix + prefix)
            return [self._key_in(item) for page in pages for item in page.get("Contents", [])]

    def delete(self, keys: Sequence[str]) -> list[str]:
        """Returns the keys that only got a delete marker, so that their bytes are still there."""
        hidden = []
        for answer in self._delete_objects([{"Key": self.prefix + key} for key in keys]):
            if failures := answer.get("Errors"):
                raise _unavailable(failures[0]["Code"])
            hidden += [self._key_in(item) for item in answer.get("Deleted", []) if item.get("DeleteMarker")]
        return hidden

    def has_versioning(self) -> bool:
        """Whether versioning is on, or once was."""
        with _version_requests() as s3:
            return bool(s3.get_bucket_versioning(Bucket=self.name).get("Status"))

    def versions(self, prefix: str) -> Iterator[Version]:
        """If the latest version of a key is a delete marker, it comes before the key's other versions."""
        with _version_requests() as s3:
            pages: Any = s3.get_paginator("list_object_versions").paginate(
                Bucket=self.name, Prefix=self.prefix + prefix
            )
            for page in pages:
                for kind in ("DeleteMarkers", "Versions"):
                    for item in page.get(kind, []):
                        size, is_marker = item.get("Size", 0), kind == "DeleteMarkers"
                        yield Version(self._key_in(item), item["VersionId"], size, is_marker, item["IsLatest"])

    def delete_versions(self, versions: Sequence[Version]) -> dict[str, str]:
        """Returns the bucket's reason for each key of which it kept a version."""
        answers = self._delete_objects([{"Key": self.prefix + item.key, "VersionId": item.id} for item in versions])
        return {self._key_in(failure): failure["Code"] for answer in answers for failure in answer.get("Errors", [])}

    def _delete_objects(self, objects: Sequence[Any]) -> Iterator[Any]:
        """S3 answers 200 even if some keys were not deleted, so callers must look at each answer's `Errors`."""
        for batch in batches(objects, _MOST_DELETED):
            with _version_requests() if "VersionId" in batch[0] else _requests() as s3:
                yield s3.delete_objects(Bucket=self.name, Delete={"Objects": batch})

    def _key_in(self, item: Any) -> str:
        return str(item["Key"]).removeprefix(self.prefix)

    def _location(self, key: str) -> dict[str, Any]:
        return {"Bucket": self.name, "Key": self.prefix + key}


def concurrently(
    work: Callable[[Item], Result], items: Iterable[Item], width: int = _REQUESTS_AT_ONCE
) -> Iterator[Result]:
    """`map` in threads, with at most `width` items in progress. After a failure, nothing more is started."""
    if isinstance(items, Sequence) and len(items) <= 1:
        yield from map(work, items)
        return
    running = deque[Future[Result]]()
    with ThreadPoolExecutor(width) as threads:
        for item in items:
            if len(running) == width:
                yield running.popleft().result()
            running.append(threads.submit(work, item))
        while running:
            yield running.popleft().result()


@contextmanager
def _requests() -> Iterator["S3Client"]:
    """The client. Of a failure we pass on only the name: its message may hold the endpoint and the access key's id."""
    try:
        yield _client(os.getpid())
    except ClientError as error:
        if _code(error) == "NoSuchKey":
            raise NoSuchKey from None
        raise _unavailable(_code(error)) from None
    except (BotoCoreError, HTTPError) as error:
        raise _unavailable(type(error).__name__) from None


@contextmanager
def _version_requests() -> Iterator["S3Client"]:
    with _requests() as s3:
        try:
            yield s3
        except ClientError as error:
            if _code(error) in _NOT_ALLOWED:
                raise NotAllowed(_code(error)) from None
            raise


def _use_content_md5(request: Any, **_context: Any) -> None:
    """DeleteObjects needs a checksum. boto3 sends a CRC32, but many S3 servers know only Content-MD5."""
    for name in ("x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm", "Content-MD5"):
        del request.headers[name]
    checksum = hashlib.md5(request.data, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(checksum).decode()


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _unavailable(cause: str) -> Unavailable:
    return Unavailable("BUCKET_UNAVAILABLE", f"The bucket did not answer, or refused: {cause}.")


@cache
def _client(_pid: int) -> "S3Client":
    """Cached by process id, so that a forked child does not share its parent's connections."""
    config = Config(
        connect_timeout=3,
        read_timeout=8,
        retries={"mode": "standard", "total_max_attempts": 2},  # The SDK retries for longer.
        max_pool_connections=8 * _REQUESTS_AT_ONCE,
        # The signature covers each body's SHA-256. Unlike the newer checksums, every S3 server supports that.
        s3={"payload_signing_enabled": True},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        parameter_validation=False,
    )
    try:
        session = boto3.Session()
        client = session.client("s3", config=config)
        if is_loopback(urlsplit(client.meta.endpoint_url).hostname or ""):
            client = session.client("s3", config=config.merge(Config(proxies={})))
    except ValueError:
        raise Invalid("INVALID_SETTING", "AWS_ENDPOINT_URL must look like https://HOST:PORT.") from None
    client.meta.events.unregister("before-call.s3", add_expect_header)  # It costs each small PUT a round trip.
    client.meta.events.register("before-sign.s3.DeleteObjects", _use_content_md5)
    return client
