"""A server behind nginx, with the configuration that the docs give."""

import os
import re
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack

import httpx
import pytest

import sciencediscovery as sd
from cas import limits
from cas.references import sha256
from tests.support.browsing import chromium_tab, log_in
from tests.support.forms import fields_of
from tests.support.harness import ROOT, Server
from tests.support.helpers import chat_turn, program

# What a system's nginx.conf puts around a site, with every path inside the test's folder.
MAIN_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include site.conf;
}
"""


def documented_site(replacements):
    [site] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)
    for documented, ours in replacements.items():
        assert documented in site
        site = site.replace(documented, ours)
    return site


def wait_until_listening(process, port):
    while True:
        assert process.poll() is None, "nginx has stopped."
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)


@pytest.fixture
def proxied(data_dir, tmp_path, monkeypatch):
    """A `Server`, whose `public_url` is nginx's. Clients in this process trust its certificate."""
    nginx, openssl, folder = program("nginx", "/usr/sbin"), program("openssl"), tmp_path / "nginx"
    folder.mkdir()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout privkey.pem -out fullchain.pem"
    subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *request.split(), *subject.split()], cwd=folder, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "fullchain.pem"))
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
            server = stack.enter_context(Server(data_dir, public_url=f"https://127.0.0.1:{port}"))
        server.public_url = f"https://127.0.0.1:{port}"
        site = documented_site(
            {
                "listen 443": f"listen 127.0.0.1:{port}",
                "/etc/ssl/runs.example.org": str(folder),
                "http://127.0.0.1:8000": server.url,
            }
        )
        (folder / "site.conf").write_text(site)
        (folder / "nginx.conf").write_text(MAIN_CONFIGURATION)
        process = stack.enter_context(subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]))
        stack.callback(process.terminate)
        wait_until_listening(process, port)
        yield server


def client_at(server, address):
    transport = httpx.HTTPTransport(local_address=address, verify=ssl.create_default_context())
    return httpx.Client(base_url=server.public_url, transport=transport, timeout=120)


def test_a_browser_logs_in_and_sends_forms_and_one_address_locks_out_only_itself(proxied):
    from django.contrib.auth.hashers import PBKDF2SHA1PasswordHasher
    from django.contrib.auth.models import User

    password = "quick to check"
    stored = PBKDF2SHA1PasswordHasher().encode(password, "salt", iterations=1)
    proxied.store.run(lambda: User.objects.filter(username="admin").update(password=stored))

    def attempt(address, word, origin=proxied.public_url, **headers):
        """On a new connection, and so from a new port."""
        with client_at(proxied, address) as client:
            form = fields_of(client.get("/admin/login/").text, username="admin", password=word)
            return client.post("/admin/login/", data=form, headers={"Origin": origin, **headers}).status_code

    assert attempt("127.0.0.2", password, origin="https://elsewhere.example.org") == 403
    forged = ("X-Forwarded-For", "X_Forwarded_For", "X-Real-IP", "Forwarded")
    statuses = [
        attempt("127.0.0.2", "wrong", **{forged[number % len(forged)]: "127.0.0.1"})
        for number in range(limits.FAILED_LOGINS)
    ]
    assert statuses == [200] * (limits.FAILED_LOGINS - 1) + [429]
    assert attempt("127.0.0.2", password, **{"X-Forwarded-For": "192.0.2.1"}) == 429

    with chromium_tab(proxied.public_url, ignore_https_errors=True) as tab:
        log_in(tab, "admin", password)
        assert [cookie["secure"] for cookie in tab.context.cookies()] == [True, True]
        tab.get_by_role("link", name="Access").first.click()
        tab.get_by_role("button", name="Create token").click()
        token = tab.locator(".command code").inner_text()
        assert tab.url.startswith(proxied.public_url) and tab.complaints == []
    assert sd.connect(proxied.public_url, token=token).runs() == []


def test_a_runner_records_and_large_files_go_both_ways(proxied, work, tmp_path, scale):
    content, token = os.urandom(scale(20, 600) * 2**20), proxied.token()
    (work / "large.bin").write_bytes(content)
    project = sd.connect(proxied.public_url, token=token)
    with project.start_run("agent", workspace=work, run_id="proxied") as run:
        chat_turn(run, [])
    with project.fork("proxied", 0, workspace=tmp_path / "fork"):
        assert (tmp_path / "fork/large.bin").read_bytes() == content
    other = content[::-1]
    url = f"/api/v1/projects/default/blobs/data/sha256:{sha256(other)}"
    with client_at(proxied, "127.0.0.1") as client:
        # These are refused while nginx is still sending. If the server hung up at once, most would become a 502.
        refusals = [client.put(url, content=other, headers={"Connection": "close"}) for _ in range(5)]
        assert {refusal.status_code for refusal in refusals} == {401}
        client.headers["Authorization"] = f"Bearer {token}"
        client.put(url, content=other).raise_for_status()
        assert client.get(url).content == other
