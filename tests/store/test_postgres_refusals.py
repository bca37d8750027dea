"""A connection to PostgreSQL that cannot be made is refused in words that name the cause."""

import shutil
import subprocess

import pytest

import sciencediscovery as sd
from tests.support.helpers import program, refused
from tests.support.services import PASSWORD


@pytest.fixture(scope="module")
def certificates(services):
    """Turns on TLS with `server.crt`, which is for localhost. `other.crt` has signed nothing."""
    database = services.database
    for name in ("server", "other"):
        options = f"-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout {name}.key -out {name}.crt"
        command = [program("openssl"), "req", "-x509", "-subj", "/CN=localhost", *options.split()]
        subprocess.run(command, cwd=database.folder / "data", check=True, capture_output=True)
    if database.user:
        shutil.chown(database.folder / "data/server.key", database.user)

    def restart(ssl):
        database.query(f"ALTER SYSTEM SET ssl = {ssl}")
        database.stop()
        database.start()

    restart("on")
    yield database.folder / "data"
    restart("off")


@pytest.mark.parametrize(
    ("options", "naming"),
    [
        ("sslmode=verify-full&sslrootcert={}/absent.crt", "Add sslrootcert=FILE"),
        ("sslmode=verify-full&sslrootcert={}/PG_VERSION", "missing or unreadable"),
        ("sslmode=verify-full&sslrootcert={}/other.crt", "not trusted"),
        ("sslmode=verify-full&sslrootcert={}/server.crt", "for another host"),
        ("sslmode=require&sslcert={}/other.crt&sslkey=absent.key", "Check sslkey"),
    ],
)
def test_a_fault_of_a_certificate_is_named(certificates, shared_store, options, naming):
    shared_store.variables["database_url"] += "?" + options.format(certificates)
    with pytest.raises(sd.Error) as caught:
        sd.connect(shared_store.scratch).runs()
    assert caught.value.code == "DATABASE_UNAVAILABLE"
    assert naming in caught.value.message
    assert PASSWORD not in caught.value.message and "127.0.0.1" not in caught.value.message


def test_a_trusted_certificate_connects(certificates, shared_store):
    shared_store.variables["database_url"] += f"?sslmode=verify-ca&sslrootcert={certificates}/server.crt"
    assert sd.connect(shared_store.scratch).runs() == []


def test_postgresql_13_is_refused(shared_store, monkeypatch):
    monkeypatch.setattr("psycopg.ConnectionInfo.server_version", 13_00_22)
    with refused("POSTGRES_TOO_OLD", "PostgreSQL 13. Upgrade it to 14"):
        sd.connect(shared_store.scratch).runs()
