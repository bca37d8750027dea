"""Proxies, certificates and gateways between the SDK and its server."""

import os
import ssl
import subprocess

import httpx
import pytest

import sciencediscovery as sd
from cas.blobs import blob_of
from cas.s3 import bucket
from sciencediscovery.sdk.network import proxy_for
from tests.support.helpers import program, refused
from tests.support.relays import answering, relay

REMOTE = "http://runs.lab.invalid:8000"  # Only ever reached through a proxy of these tests.
HTML = {"Content-Type": "text/html; charset=utf-8"}


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "Http_Proxy", "all_proxy", "ALL_PROXY"])
def test_only_a_remote_servers_token_goes_to_the_proxy(server, monkeypatch, variable):
    with answering(403, HTML) as proxy:
        monkeypatch.setenv(variable, proxy.url)
        for host in ("127.0.0.1", "localhost"):
            sd.connect(server.url.replace("127.0.0.1", host), token=server.token()).runs()
        assert proxy.asked == []
        with refused("UNEXPECTED_RESPONSE", f"through the proxy {proxy.url}"):
            sd.connect(REMOTE, token="secret").runs()
        assert [target.startswith(REMOTE) for target in proxy.asked] == [True]


@pytest.mark.parametrize(
    "host", ["LOCALHOST.", "a.localhost", "127.9.9.9", "127.1", "0.0.0.0", "[::1]", "[::]", "[::ffff:127.0.0.1]"]
)
def test_every_spelling_of_loopback_skips_the_proxy(monkeypatch, host):
    monkeypatch.setenv("all_proxy", "socks4://unusable.invalid")
    assert proxy_for(httpx.URL(f"https://{host}:8000")) is None


def test_a_bucket_on_loopback_skips_the_proxy(monkeypatch):
    with answering(403, HTML) as proxy, answering(200, {}, b"stored") as endpoint:
        variables = {"AWS_ENDPOINT_URL": endpoint.url, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        for name, value in (variables | {"http_proxy": proxy.url, "AWS_EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(bucket, "_client", bucket._client.__wrapped__)  # Without its cache.
        assert list(bucket.Bucket.at("s3://lab").get("key")) == [b"stored"]
        assert proxy.asked == []


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_exempt"),
    [
        ("[::1]", "runs.lab.invalid", False),
        ("[::1], .LAB.invalid", "runs.lab.invalid", True),
        ("*.lab.invalid", "runs.lab.invalid", True),
        ("ab.invalid,,:,[,a:b", "runs.lab.invalid", False),
        ("localhost,*", "runs.lab.invalid", True),
        ("lab.invalid:8000", "runs.lab.invalid", True),
        ("lab.invalid:9,https://lab.invalid", "runs.lab.invalid", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/30,2001:db8::/32", "192.0.2.7", False),
        ("[2001:db8::1]", "[2001:db8::1]", True),
        ("2001:db8::1", "[2001:db8::1]", True),
    ],
)
def test_no_proxy_is_read_as_people_write_it(monkeypatch, no_proxy, host, is_exempt):
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(httpx.URL(f"http://{host}:8000")) is None) == is_exempt


def test_a_socks_proxy_is_used(server, monkeypatch):
    def greet(client):
        client.recv(99)
        client.sendall(b"\x05\x00")  # No login is needed.
        assert b"runs.localdomain.invalid" in client.recv(999)
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))  # Connected.

    def as_localhost(chunks):
        return (chunk.replace(b"runs.localdomain.invalid", b"localhost") for chunk in chunks)

    with relay(server, lambda chunks: chunks, requests=as_localhost, greet=greet) as url:
        monkeypatch.setenv("ALL_PROXY", url.replace("http", "socks5h"))
        assert sd.connect("http://runs.localdomain.invalid", token=server.token()).put(b"x").size == 1


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://ada:hunter2@127.0.0.1:1")
    with refused("INVALID_SETTING", "ALL_PROXY") as first:
        sd.connect(REMOTE).runs()
    with relay(server, lambda chunks: chunks, greet=lambda client: client.sendall(b"not SOCKS")) as url:
        monkeypatch.setenv("ALL_PROXY", url.replace("http://", "socks5://ada:hunter2@"))
        with refused("SERVER_UNREACHABLE", "through the proxy socks5://127.0.0.1") as second:
            sd.connect(REMOTE, retry_seconds=0).runs()
    assert "hunter2" not in first.value.message + second.value.message


@pytest.mark.parametrize("content", [None, "no certificate"])
def test_a_stale_certificate_file_is_named_and_matters_only_to_https(server, monkeypatch, tmp_path, content):
    if content:
        (tmp_path / "ca.pem").write_text(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    sd.connect(server.url, token=server.token()).runs()
    with refused("INVALID_SETTING", f"SSL_CERT_FILE names {tmp_path}/ca.pem"):
        sd.connect(server.url.replace("http", "https")).runs()


def test_an_untrusted_certificate_is_named_and_the_advice_works(monkeypatch, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out own.pem"
    subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *f"{request} {subject}".split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "own.pem", tmp_path / "key.pem")
    with answering(200, HTML, tls=tls) as site:
        with refused("SERVER_UNREACHABLE", "is not trusted") as untrusted:
            sd.connect(site.url, token="secret", retry_seconds=0).runs()
        assert "set SSL_CERT_FILE" in untrusted.value.message
        assert site.asked == []
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
        with refused("UNEXPECTED_RESPONSE", "200 OK"):
            sd.connect(site.url, token="secret", retry_seconds=0).runs()


@pytest.mark.parametrize(
    ("status", "headers", "body", "naming"),
    [
        (200, HTML, b"<html>Sign in</html>\n", "200 OK with a web page"),
        (200, HTML, b"", "sign-in gateway"),
        (401, HTML, b"<html>Sign in</html>", "sign-in gateway"),
        (302, {"Location": "https://sso.invalid/in?state=private"}, b"", "points to https://sso.invalid/in,"),
        (200, {"Content-Type": "application/json"}, b'{"login": true}', "sign-in gateway"),
        (200, {"Content-Type": "application/json"}, b"<html>", "sign-in gateway"),
        (403, {"Content-Type": "application/problem+json"}, b'{"title": "Sign in"}', "sign-in gateway"),
        (407, HTML, b"", "proxy wants a login"),
        (502, HTML, b"", "may be down"),
    ],
)
def test_a_gateways_answer_is_never_taken_for_ours(status, headers, body, naming):
    with answering(status, headers, body) as gateway:
        project = sd.connect(gateway.url, project="default", retry_seconds=0)
        for action in (
            project.runs,
            lambda: project.put(b"x"),
            lambda: list(project.backend.fetch([blob_of(b"").ref])),
        ):
            with refused("UNEXPECTED_RESPONSE", naming):
                action()
