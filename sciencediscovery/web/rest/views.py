"""The view of a route, made from the operations that are declared for it."""

from collections.abc import Callable
from typing import Any

import msgspec
from django.http import HttpResponse
from rest_framework.request import Request

from sciencediscovery.protocol import Operation, parse
from sciencediscovery.web.handlers import handler_of
from sciencediscovery.web.rest import schema
from sciencediscovery.web.rest.base import Endpoint, json_response
from sciencediscovery.web.rest.bodies import read_body
from versioning.records.jsontext import too_deep


def view_of(kinds: list[type[Operation[Any]]]) -> Callable[..., Any]:
    methods = {kind.route.split()[0].lower(): schema.describe(kind)(_method(kind)) for kind in kinds}
    view: type[Endpoint] = type(f"{kinds[0].__name__}View", (Endpoint,), methods)
    return view.as_view()


def _method(kind: type[Operation[Any]]) -> Callable[..., HttpResponse]:
    handler_of(kind)  # Import it now: a server should fail at its start if one is missing.
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}

    def perform(view: Endpoint, request: Request, project: str | None = None, **in_path: Any) -> HttpResponse:
        view.caller.require(kind.role)  # Before reading what may be a very large body.
        if request.method in ("GET", "HEAD"):
            result = view.caller.call(parse(kind, request.query_params.dict() | in_path, strict=False))
        else:
            fields, blobs = read_body(request, with_objects=kind.carries_objects)
            fields |= {name: parse(types[name], text, strict=False) for name, text in in_path.items()}
            result = view.caller.call(parse(kind, fields), blobs)
        try:
            return HttpResponse(status=204) if result is None else json_response(msgspec.to_builtins(result))
        except RecursionError:
            raise too_deep("The answer") from None

    return perform
