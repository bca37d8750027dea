"""Failed logins, and where our own secrets must never appear."""

import re
import subprocess
import sys
from datetime import timedelta

import httpx
import pytest
from django.test import Client

import sciencediscovery as sd
from cas import limits
from tests.support.harness import Server, environment
from tests.support.helpers import chat_turn

PUBLIC_URL = "https://runs.example.org"


def log_in(server, name, password, forwarded):
    """As the proxy passes a browser's form on, with a new connection each time."""
    token = "a" * 32
    headers = {"Host": "runs.example.org", "Origin": PUBLIC_URL, "Cookie": f"sciencediscovery_csrf={token}"}
    headers |= {"X-Forwarded-Proto": "https", "X-Forwarded-For": forwarded}
    form = {"username": name, "password": password, "csrfmiddlewaretoken": token}
    return httpx.post(f"{server.url}/admin/login/", data=form, headers=headers, timeout=60)


def test_failed_logins_lock_one_name_at_one_address_on_every_server(data_dir):
    from sciencediscovery.access import accounts

    with Server(data_dir, public_url=PUBLIC_URL) as one, Server(data_dir, public_url=PUBLIC_URL) as other:
        password = one.store.run(lambda: accounts.create_user("user"))
        statuses = [
            log_in((one, other)[number % 2], "user", "wrong", f"198.51.100.{number}, 192.0.2.1").status_code
            for number in range(limits.FAILED_LOGINS)
        ]
        assert statuses == [200] * (limits.FAILED_LOGINS - 1) + [429]
        refusal = log_in(one, "user", password, "192.0.2.1")
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "900")
        assert "TOO_MANY_LOGINS" in refusal.text
        assert "Secure" in log_in(other, "user", password, "192.0.2.2").headers["Set-Cookie"]
        password = one.store.run(lambda: accounts.reset_password("user"))
        assert log_in(other, "user", password, "192.0.2.1").status_code == 302


def test_a_lock_ends_by_itself_ignores_forged_addresses_and_keeps_nothing_that_was_typed(orm, settings):
    from axes.models import AccessAttempt
    from django.db.models import F

    from sciencediscovery.access import accounts

    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    password, client = accounts.create_user("user"), Client(headers={"host": "localhost"})

    def attempt(name, word, **headers):
        return client.post("/admin/login/", {"username": name, "password": word}, headers=headers).status_code

    assert [attempt(name, "swapped") for name in (password, "\0", "x" * 9_000)] == [200] * 3
    for number in range(limits.FAILED_LOGINS):
        attempt("user", "wrong", x_forwarded_for=f"192.0.2.{number}")
    assert attempt(" user", password) == 429
    kept = str(list(AccessAttempt.objects.values()))
    assert password not in kept and "swapped" not in kept
    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=limits.LOCKOUT_MINUTES))
    assert attempt("user", password) == 302


def test_tokens_and_the_embedded_sdk_pay_nothing_for_it(orm, data_dir):
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    from tests.access.test_every_route import with_token

    client = with_token("default", "reader")
    with CaptureQueriesContext(connection) as queries:
        assert client.get("/api/v1/projects/default/runs").status_code == 200
    assert len(queries) == 2
    code = "import sys, sciencediscovery as sd; sd.connect().put(b''); sys.exit('axes' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], env=environment(data_dir=data_dir), check=True)


@pytest.mark.local_files
def test_a_token_in_the_wrong_place_reaches_no_log_answer_row_or_object(data_dir):
    from cas.models import Installation

    with Server(data_dir) as server, server.http() as http:
        own, other = http.headers["Authorization"].split()[1], server.token(role="operator")
        key, answers = server.store.run(lambda: Installation.objects.get().secret_key), []
        project = sd.connect(server.url, token=own)
        for token in (own, other):
            text = f"curl -H 'Authorization: Bearer {token}' failed"
            with pytest.raises(RuntimeError), project.start_run("a", behavior={"note": text}) as run:  # noqa: PT012
                chat_turn(run, [{"role": "user", "content": text * 50}], said=text, result=text)
                raise RuntimeError(text)
            name = http.post("runs", json={"agent": token, "session": token, "state": {"a": text}}).json()["id"]
            for route, body in {
                f"runs/{name}/turns": {"request": [text], "reply": text},
                f"runs/{name}/evaluations": {"name": "n", "score": 1, "rationale": text},
                f"runs/{name}/finish": {"status": "failed", "error": text},
                "artifacts": {"path": "a.txt", "content": "a", "description": text},
                "audit-records": {"kind": "web-fetch", "fields": {"url": f"/?t={token}", "snapshot": text}},
            }.items():
                answers.append(http.post(route, json=body).raise_for_status())
            answers += [http.get(route) for route in (f"runs/{token}", f"../{token}/runs", f"runs?{token}=1")]
            answers += [http.get("runs", headers={name: token}) for name in ("Authorization", "Host")]
            server.token(name=token)
            for misplaced in ({"project": token}, {"token": token[:-1]}, {"token": f"{token}\n{token}"}):
                with pytest.raises(sd.Error) as caught:
                    sd.connect(server.url, **{"token": own} | misplaced).runs()
                assert token[13:-1] not in f"{caught.value} {caught.value.facts}"
        seen = "".join([server.output, *(f"{answer.headers} {answer.text}" for answer in answers)])
        assert not re.search("sdt_.{8}_[0-9a-f]{60}", seen) and key not in seen
    files = [path for path in data_dir.rglob("*") if path.is_file()]
    assert [path for path in files if re.search(b"sdt_.{8}_[0-9a-f]{60}", path.read_bytes())] == []


@pytest.mark.parametrize(
    ("forwarded", "expected"),
    [
        ("192.0.2.1:4711", "192.0.2.1"),
        ("198.51.100.7:80,203.0.113.9 ,\t192.0.2.1:65535 ", "192.0.2.1"),
        ("garbage, [::1, 192.0.2.1", "192.0.2.1"),
        ("[2001:db8:0:1::5]:4711", "2001:db8:0:1::"),
        ("[2001:db8:0:1::5]", "2001:db8:0:1::"),
        ("2001:DB8:0:1::5", "2001:db8:0:1::"),
        ("2001:db8:0:1::5:50000", "2001:db8:0:1::"),
        ("2001:db8:0:1:2:3:4:5:443", "2001:db8:0:1::"),
        ("[fe80::1%eth0]:4711", "fe80::"),
        ("[::ffff:192.0.2.1]:4711", "192.0.2.1"),
        ("::ffff:192.0.2.1:4711", "192.0.2.1"),
        # What the proxy wrote is no address. What stands before it came from the client, so we use the proxy's own.
        *((f"192.0.2.1,{last}", "127.0.0.9") for last in ("", "unknown", "unix:", ":80", "[]:80", "\xff", "9" * 5_000)),
    ],
    ids=lambda text: ascii(text[:40]),
)
def test_the_client_is_the_last_forwarded_address_without_its_port(rf, settings, forwarded, expected):
    from sciencediscovery.access import logins

    request = rf.get("/", headers={"x-forwarded-for": forwarded}, REMOTE_ADDR="127.0.0.9")
    assert logins.address(request) == "127.0.0.9"
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    assert logins.address(request) == expected


@pytest.mark.parametrize(("one", "other"), [("192.0.2.1", "192.0.2.2"), ("[2001:db8:1::1]", "[2001:db8:2::1]")])
def test_behind_a_proxy_that_adds_ports_a_lock_holds_on_every_port_and_spares_others(accounts, settings, one, other):
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    password = accounts.create_user("user")

    def attempt(word, forwarded):
        client = Client(headers={"host": "localhost", "x-forwarded-for": forwarded})
        return client.post("/admin/login/", {"username": "user", "password": word}).status_code

    for number in range(limits.FAILED_LOGINS):
        attempt("wrong", f"{other}:1, {one}:{50_000 + number}")
    assert [attempt(password, client) for client in (f"{one}:1", f"{other}:50000", one)] == [429, 302, 429]
