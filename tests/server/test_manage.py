"""Django's own commands."""

import re
import subprocess
import sys

import pytest

import sciencediscovery as sd
from tests.server.launchers import manage
from tests.support.harness import SHARED_STORES, environment
from tests.support.helpers import program

PUBLIC_URL = "https://runs.example.org"


@pytest.mark.parametrize("command", ["check --deploy --fail-level WARNING", "spectacular --validate --fail-on-warn"])
def test_django_and_the_schema_have_no_warnings_behind_the_tls_proxy(data_dir, command):
    done = manage(data_dir, *command.split(), public_url=PUBLIC_URL)
    assert done.stderr == ""
    assert "silenced)" not in done.stdout.replace("(0 silenced)", "")


def test_the_deployment_check_needs_no_store_and_warns_of_plain_http(fresh_dir):
    assert manage(fresh_dir, "check", "--deploy", public_url=PUBLIC_URL).stderr == ""
    warnings = re.findall(r"security\.(W\d+)", manage(fresh_dir, "check", "--deploy").stderr)
    assert warnings == ["W004", "W008", "W012", "W016"]
    assert "[X]" not in manage(fresh_dir, "showmigrations").stdout


@pytest.mark.parametrize("command", ["--help", "help migrate", "check"])
def test_help_and_checks_create_nothing(tmp_path, command):
    manage(tmp_path / "store", *command.split())
    assert list(tmp_path.iterdir()) == []


def test_migrate_creates_the_store_and_only_when_asked_to(fresh_dir):
    assert manage(fresh_dir, "makemigrations", "--check").stderr == ""
    assert "cas.0001_initial" in manage(fresh_dir, "migrate", "--plan").stdout
    manage(fresh_dir, "migrate", "--check", status=1)
    assert "Applying cas.0001_initial... OK" in manage(fresh_dir, "migrate").stdout
    assert "[ ]" not in manage(fresh_dir, "showmigrations").stdout
    assert manage(fresh_dir, "shell", "-v0", "-c", "print(Project.objects.get())").stdout == "default\n"
    project = sd.connect(fresh_dir)
    assert project.read(project.put("stored")) == b"stored"


def test_dbshell_opens_the_stores_database(fresh_dir):
    program("psql" if fresh_dir in SHARED_STORES else "sqlite3")
    sd.connect(fresh_dir).runs()
    assert "default" in manage(fresh_dir, "dbshell", typed="SELECT name FROM cas_project;").stdout


def test_migrate_refuses_a_store_of_a_later_release(orm, data_dir):
    from django.db import connection
    from django.db.migrations.recorder import MigrationRecorder

    MigrationRecorder(connection).record_applied("cas", "9999_future")
    done = manage(data_dir, "migrate", status=1)
    assert ("STORE_TOO_NEW" in done.stderr, done.stdout) == (True, "")


def test_collectstatic_copies_to_the_folder_that_is_named(tmp_path):
    assert "SCIENCEDISCOVERY_STATIC_ROOT" in manage(tmp_path / "store", "collectstatic", status=1).stderr
    manage(tmp_path / "store", "collectstatic", "--noinput", static_root=tmp_path / "static")
    assert list(tmp_path.glob("static/browser/*.css"))


def test_django_admin_needs_only_the_settings_module(tmp_path):
    variables = environment(data_dir=tmp_path / "store") | {"DJANGO_SETTINGS_MODULE": "sciencediscovery.settings"}
    subprocess.run([sys.executable, "-m", "django", "migrate"], env=variables, cwd=tmp_path, check=True)
    assert (tmp_path / "store/versioning/store-id").exists()
