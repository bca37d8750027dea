"""The OpenAPI description of the routes that carry bytes."""

from collections.abc import Callable
from typing import Any

from drf_spectacular.utils import OpenApiParameter, extend_schema

from cas import framing
from cas.references import BYTES, POOLS, RECORD, Ref
from sciencediscovery.protocol.objects import Download
from sciencediscovery.web.rest.schema import BINARY, ERRORS, schema_of


def _blob_route(name: str, request: Any, responses: dict[Any, Any], *more: OpenApiParameter) -> Callable[[Any], Any]:
    address = [
        OpenApiParameter("pool", str, "path", enum=POOLS),
        OpenApiParameter("digest", str, "path", pattern="^sha256:[0-9a-f]{64}$"),
        *more,
    ]
    return extend_schema(
        operation_id=name, tags=["objects"], parameters=address, request=request, responses=responses | ERRORS
    )


put_blob = _blob_route(
    "PutBlob", {BYTES: BINARY, RECORD: BINARY}, {(status, "application/json"): schema_of(Ref) for status in (200, 201)}
)


get_blob = _blob_route(
    "GetBlob",
    None,
    {(200, BYTES): BINARY, (206, BYTES): BINARY},
    OpenApiParameter("Range", str, "header", description="One range, such as `bytes=1000-`. Past the end, it is 416."),
    OpenApiParameter("If-Range", str, "header", description="The `ETag`, which is the digest in quotes."),
    OpenApiParameter(
        "verify", bool, description="With `false` a range is sent unchecked, and you must hash the whole object."
    ),
)


head_blob = _blob_route("HasBlob", None, {200: None})


download = extend_schema(
    operation_id="Download",
    tags=["objects"],
    request={"application/json": schema_of(Download)},
    responses={(200, framing.MEDIA_TYPE): BINARY, **ERRORS},
)
