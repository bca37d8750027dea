"""Prometheus metrics. Each server process counts its requests in a file, and a scrape adds the files up."""

import os
import time
from collections.abc import Iterator

from django.core.handlers.wsgi import WSGIHandler
from django.db.models import Count
from django.http import HttpRequest
from django.http.response import HttpResponseBase
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from cas.models import Job
from sciencediscovery.maintenance import usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE"}
_requests = Counter("sciencediscovery_requests", "Requests answered.", ["method", "route", "status"], registry=None)
_seconds = Histogram("sciencediscovery_request_seconds", "Time until the answer begins.", ["route"], registry=None)


class MeasuredHandler(WSGIHandler):
    """Labels are route patterns, never paths: those hold users' names, and have no bound."""

    def get_response(self, request: HttpRequest) -> HttpResponseBase:
        start = time.perf_counter()
        response = super().get_response(request)
        route = request.resolver_match.route if request.resolver_match else "other"
        _seconds.labels(route).observe(time.perf_counter() - start)
        _requests.labels(request.method if request.method in _METHODS else "other", route, response.status_code).inc()
        return response


class _Store(Collector):
    """Read from the database at each scrape, and so the same on every server."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pools, health = usage.pools(), usage.health(None)
        verified = health.last_verify and health.last_verify.finished_at
        jobs = dict(Job.objects.values_list("status").annotate(Count("pk")))
        yield _gauge("objects", "Objects stored.", "pool", {pool.pool: pool.objects for pool in pools})
        yield _gauge("stored_bytes", "Bytes stored.", "pool", {pool.pool: pool.bytes for pool in pools})
        yield _gauge(
            "jobs", "Jobs, past and present.", "status", {name: jobs.get(name, 0) for name in Job.Status.values}
        )
        yield GaugeMetricFamily("sciencediscovery_damaged_objects", "Unresolved corruption reports.", health.damaged)
        yield GaugeMetricFamily(
            "sciencediscovery_last_verify_timestamp_seconds",
            "When the last full verify of the whole store ended, or 0.",
            verified.timestamp() if verified else 0,
        )


def _gauge(name: str, text: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"sciencediscovery_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def exposition() -> bytes:
    registry = CollectorRegistry()
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # Not under another WSGI server.
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    registry.register(_Store())
    return generate_latest(registry)
