"""Metrics and logs."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families


def test_metrics_need_an_operator_and_add_up_all_processes(server):
    def scrape(token):
        return httpx.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {token}"} if token else {})

    def health_checks():
        samples = [sample for family in text_string_to_metric_families(scrape(token).text) for sample in family.samples]
        assert "sciencediscovery_damaged_objects" in {sample.name for sample in samples}
        return sum(
            s.value for s in samples if s.name == "sciencediscovery_requests_total" and s.labels["route"] == "healthz"
        )

    assert [scrape(token).status_code for token in (None, "wrong", server.token())] == [401, 401, 403]
    token = server.token(role="operator")
    before = health_checks()
    with httpx.Client(headers={"Connection": "close"}) as client, ThreadPoolExecutor(8) as threads:
        list(threads.map(client.get, [f"{server.url}/healthz"] * 60))
    assert [health_checks() for _ in range(3)] == [before + 60] * 3


def test_logs_hold_no_payload_and_no_token(capsys, monkeypatch):
    [handler] = logging.getLogger("django").handlers
    monkeypatch.setattr(handler, "stream", sys.stderr)
    payload, secret = "patient " + "4711", "sdt_0123abcd_" + "f" * 64
    try:
        try:
            {}[payload]
        except KeyError as error:
            raise ValueError(payload) from error
    except ValueError:
        logging.getLogger("django.request").exception(
            "GET /search?q=%s with %s and Bearer %s", "patient", secret, "other"
        )
    written = capsys.readouterr().err
    assert all(part in written for part in ("KeyError", "ValueError", "test_monitoring.py", "sdt_0123abcd", "/search"))
    assert not any(part in written for part in ("patient", "ffff", "other"))
