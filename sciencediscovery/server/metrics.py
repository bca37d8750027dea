"""Prometheus metrics.

With `PROMETHEUS_MULTIPROC_DIR` set, each server process counts its requests in a file there, and a scrape adds the
files up. `serve` sets it. Without it, a scrape has the requests of the one process that answers.
"""

import os
import time
from collections.abc import Callable, Iterator

from django.db.models import Count
from django.http import HttpRequest
from django.http.response import HttpResponseBase
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from cas.models import Job
from sciencediscovery.maintenance import usage

View = Callable[[HttpRequest], HttpResponseBase]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE"}
_requests = Counter("sciencediscovery_requests", "Requests answered.", ["method", "route", "status"], registry=None)
_seconds = Histogram("sciencediscovery_request_seconds", "Time until the answer begins.", ["route"], registry=None)


def count_requests(get_response: View) -> View:
    """Middleware. It labels a request by its route pattern: paths hold users' names, and there are too many."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        start = time.perf_counter()
        response = get_response(request)
        route = request.resolver_match.route if request.resolver_match else "other"
        method = request.method if request.method in _METHODS else "other"
        _seconds.labels(route).observe(time.perf_counter() - start)
        _requests.labels(method, route, response.status_code).inc()
        return response

    return middleware


class _StoreCollector(Collector):
    """The store's figures. They are read from the database at each scrape, and so are the same on every server."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pools, health = usage.pools(), usage.health(None)
        verified_at = health.last_verify.began_at if health.last_verify else None
        jobs = dict.fromkeys(Job.Status.values, 0) | dict(Job.objects.values_list("status").annotate(Count("pk")))
        yield _gauge("objects", "Objects stored.", "pool", {pool.pool: pool.objects for pool in pools})
        yield _gauge("stored_bytes", "Bytes stored.", "pool", {pool.pool: pool.bytes for pool in pools})
        yield _gauge("jobs", "Jobs, past and present.", "status", jobs)
        yield GaugeMetricFamily("sciencediscovery_damaged_objects", "Unresolved corruption reports.", health.damaged)
        yield GaugeMetricFamily(
            "sciencediscovery_last_verify_timestamp_seconds",
            "When the last completed full verify of the whole store began, or 0.",
            verified_at.timestamp() if verified_at else 0,
        )


def _gauge(name: str, text: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"sciencediscovery_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def exposition() -> bytes:
    registry = CollectorRegistry()
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    else:
        registry.register(_requests)
        registry.register(_seconds)
    registry.register(_StoreCollector())
    return generate_latest(registry)
