import re
from collections import defaultdict
from typing import Any

from django.urls import URLPattern, path, re_path
from django.views.decorators.csrf import csrf_exempt
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView

from sciencediscovery.api.base import no_route
from sciencediscovery.api.blobs import BlobView, DownloadView
from sciencediscovery.api.exchange import ExportView, ImportView
from sciencediscovery.api.transcripts import TranscriptView
from sciencediscovery.api.views import view_of
from sciencediscovery.operations import Operation, all_operations

_PROJECT = "v1/projects/<str:project>/"


def _operation_patterns() -> list[URLPattern]:
    by_route: dict[str, list[type[Operation[Any]]]] = defaultdict(list)
    for kind in all_operations():
        by_route[kind.route.split()[1]].append(kind)
    patterns = []
    # `objects/check` must come before `objects/{digest}`.
    for route, kinds in sorted(by_route.items(), key=lambda pair: pair[0].replace("{", "~")):
        pattern = re.sub(r"{(\w+)}", r"<str:\1>", route)
        patterns.append(path(f"v1{pattern}" if route.startswith("/") else _PROJECT + pattern, view_of(kinds)))
    return patterns


urlpatterns = [
    path(_PROJECT + "blobs/<str:pool>/<str:digest>", BlobView.as_view()),
    path(_PROJECT + "batch/download", DownloadView.as_view()),
    path(_PROJECT + "runs/<str:run>/oci", ExportView.as_view(), name="export-oci"),
    path(_PROJECT + "imports/oci", ImportView.as_view()),
    path(_PROJECT + "transcripts", TranscriptView.as_view()),
    *_operation_patterns(),
    path("schema/", SpectacularAPIView.as_view(), name="schema"),
    path("docs/", SpectacularSwaggerSplitView.as_view(url_name="schema"), name="api-docs"),
    re_path("", csrf_exempt(no_route)),
]
