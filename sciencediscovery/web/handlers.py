"""Which function performs which operation.

An app lists its handlers in `apps.py`. `handlers = {"runs": "versioning.api.runs"}` says that this module performs
operations of `sciencediscovery.protocol.runs`. It is imported when the first of them is called, so that a short
command does not load every app's API.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, get_type_hints

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured

from sciencediscovery.protocol import Operation, subject_of

Handler = TypeVar("Handler", bound=Callable[..., Any])

_handlers: dict[type, Callable[..., Any]] = {}


def handles(function: Handler) -> Handler:
    """Register `function(op, caller)` for the operation that its `op` parameter is annotated with."""
    _handlers[get_type_hints(function)["op"]] = function
    return function


def handler_of(kind: type[Operation[Any]]) -> Callable[..., Any]:
    if kind not in _handlers:
        for app in apps.get_app_configs():
            if module := getattr(app, "handlers", {}).get(subject_of(kind)):
                import_module(module)
    if kind not in _handlers:
        raise ImproperlyConfigured(f"No app's `handlers` has a function for the operation {kind.__name__}.")
    return _handlers[kind]
