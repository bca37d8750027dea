"""The OpenAPI description of each route, from the same structs that validate it."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import msgspec
from django.core.exceptions import ImproperlyConfigured
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.utils import OpenApiParameter, extend_schema

from cas import framing
from sciencediscovery.protocol import Operation, problems, result_type, subject_of

BINARY = {"type": "string", "format": "binary"}
_components: dict[str, Any] = {}


class Problem(msgspec.Struct):
    """An RFC 9457 problem. Further members give the facts of the case."""

    title: str
    status: int
    detail: str
    code: str


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = "sciencediscovery.web.rest.base.BearerAuthentication"
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, Any]:
        return {"type": "http", "scheme": "bearer"}


def add_components(result: dict[str, Any], **_context: Any) -> dict[str, Any]:
    """A drf-spectacular postprocessing hook."""
    result["components"].setdefault("schemas", {}).update(sorted(_components.items()))
    return result


def schema_of(kind: Any) -> dict[str, Any]:
    [found], components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    for name, component in components.items():
        if _components.setdefault(name, component) != component:
            raise ImproperlyConfigured(f"Two structs are named {name}, and the schema has room for only one.")
    return found


ERRORS = {(status, problems.MEDIA_TYPE): schema_of(Problem) for status in ("4XX", "5XX")}


def describe(kind: type[Operation[Any]]) -> Callable[[Any], Any]:
    method, route = kind.route.split()
    schema_of(kind)
    body = _components.pop(kind.__name__)
    in_path, required = re.findall(r"{(\w+)}", route), body.get("required", [])
    fields = {name: field for name, field in body["properties"].items() if name not in in_path}
    parameters = [OpenApiParameter(name, body["properties"][name], "path") for name in in_path]
    request: dict[str, Any] = {}
    if method == "GET":
        parameters += [
            OpenApiParameter(name, _not_null(field), "query", required=name in required)
            for name, field in fields.items()
        ]
    elif fields:
        request["application/json"] = {
            **body,
            "properties": fields,
            "required": [name for name in required if name in fields],
        }
    if kind.carries_objects:
        request[framing.MEDIA_TYPE] = {
            **BINARY,
            "description": "The JSON on one line, then a frame for each object: " + str(framing.__doc__),
        }
    result = result_type(kind)
    summary = inspect.cleandoc(kind.__doc__ or "")
    return extend_schema(
        operation_id=kind.__name__,
        summary=summary.split(". ")[0].removesuffix("."),
        description=summary + (f"\n\nNeeds the {kind.role} role." if kind.role else ""),
        tags=[subject_of(kind)],
        parameters=parameters,
        request=request or None,
        responses={
            **({204: None} if result is type(None) else {(200, "application/json"): schema_of(result)}),
            **ERRORS,
        },
    )


def _not_null(field: dict[str, Any]) -> dict[str, Any]:
    """A query says null by leaving the parameter out."""
    options = [option for option in field.get("anyOf", []) if option != {"type": "null"}]
    return options[0] if len(options) == 1 else field
