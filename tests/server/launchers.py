"""The application and its commands, started as any Django project's are."""

import subprocess
import sys

from tests.support.harness import ROOT, Server, environment

MANAGE = [sys.executable, "-u", ROOT / "manage.py"]


class Gunicorn(Server):
    url_pattern = r"Listening at: (\S+)"

    def command(self, bind, options):
        fixed = ["--workers=3", "--no-control-socket", f"--bind={bind}"]
        return [sys.executable, "-m", "gunicorn", "sciencediscovery.wsgi", *fixed, *options]


class Runserver(Server):
    url_pattern = r"Starting development server at (\S+)/"

    def command(self, bind, options):
        return [*MANAGE, "runserver", bind, *options]


def manage(data_dir, *arguments, status=0, typed="", **variables):
    """Run `manage.py` with no terminal, so that it reads passwords from `typed` too."""
    done = subprocess.run(
        [*MANAGE, *arguments],
        env=environment(data_dir=data_dir, **variables),
        input=typed,
        capture_output=True,
        text=True,
        check=False,
        start_new_session=True,
        timeout=120,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
