"""Django's own commands."""

import subprocess
import sys

import pytest

from tests.support.harness import ROOT, environment

PUBLIC_URL = "https://runs.example.org"


@pytest.mark.parametrize("command", ["check --deploy --fail-level WARNING", "spectacular --validate --fail-on-warn"])
def test_django_and_the_schema_have_no_warnings_behind_the_tls_proxy(data_dir, command):
    variables = environment(data_dir=data_dir, public_url=PUBLIC_URL)
    done = subprocess.run(
        [sys.executable, ROOT / "manage.py", *command.split()],
        env=variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "silenced)" not in done.stdout.replace("(0 silenced)", "")
