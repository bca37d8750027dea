"""The route of every operation, and the schema. An app adds only the routes that carry bytes."""

import re
from collections import defaultdict
from typing import Any

from django.urls import URLPattern, path, re_path
from django.views.decorators.csrf import csrf_exempt
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView

from sciencediscovery.protocol import Operation, all_operations
from sciencediscovery.web.rest.base import no_route
from sciencediscovery.web.rest.views import view_of

_PROJECT = "v1/projects/<str:project>/"


def _operation_patterns() -> list[URLPattern]:
    by_route: dict[str, list[type[Operation[Any]]]] = defaultdict(list)
    for kind in all_operations():
        by_route[kind.route.split()[1]].append(kind)
    patterns = []
    # `~` sorts last, which puts a fixed route such as `objects/check` before `objects/{digest}`.
    for route, kinds in sorted(by_route.items(), key=lambda pair: pair[0].replace("{", "~")):
        pattern = re.sub(r"{(\w+)}", r"<str:\1>", route)
        patterns.append(path(f"v1{pattern}" if route.startswith("/") else _PROJECT + pattern, view_of(kinds)))
    return patterns


urlpatterns = [
    *_operation_patterns(),
    path("schema/", SpectacularAPIView.as_view(), name="schema"),
    path("docs/", SpectacularSwaggerSplitView.as_view(url_name="schema"), name="api-docs"),
    re_path("", csrf_exempt(no_route)),
]
