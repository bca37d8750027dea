"""The documented installs, each in an environment that has only what we declare and cannot see the checkout."""

import re
import shlex
import shutil
import subprocess
import sys

import httpx
import pytest

import sciencediscovery as sd
from tests.support import harness
from tests.support.harness import ROOT, Server, environment
from tests.support.helpers import listing, program, write_files

PACKAGES = ("sciencediscovery", "cas", "versioning", "artifacts")


def from_git_url(folder):
    """The tests' own Python with the pip that it ships, and the requirement that the docs give."""
    clone = folder / "clone"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, clone / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    git = [program("git"), "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add everything"]):
        subprocess.run([*git, *command], check=True)
    documented = re.search(r"A git URL \| `pip install (.+)`", (ROOT / "docs/installation.md").read_text())[1]
    [requirement] = shlex.split(documented)
    return sys.executable, requirement.replace("/path/to/clone", str(clone))


def wheel_on_conda(folder):
    """conda-forge builds Python for old systems, so its `os` lacks some of Linux's names."""
    python = ROOT / ".venv-services/bin/python"
    if not python.exists():
        pytest.skip("conda-forge's Python is not installed")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    return python, wheel


@pytest.fixture(params=[from_git_url, wheel_on_conda])
def installed(request, tmp_path, monkeypatch):
    """A new virtual environment with ScienceDiscovery in it. The harness then runs that one's command."""
    python, requirement = request.param(tmp_path)
    subprocess.run([python, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", requirement], check=True)
    monkeypatch.setattr(harness, "COMMAND", [tmp_path / "env/bin/sciencediscovery"])
    monkeypatch.setattr(harness, "ROOT", tmp_path / "no-checkout")
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "env"


def test_an_install_runs_the_readmes_example_and_serves_the_demo(installed, tmp_path):
    [site_packages] = installed.glob("lib/*/site-packages")
    assert all((site_packages / package / "py.typed").exists() for package in PACKAGES)

    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    write_files("work", {f"samples/{number}.csv": f"{number}\n" for number in range(1000)})
    variables = environment(data_dir=tmp_path / "store")
    subprocess.run([installed / "bin/python", "-c", example], env=variables, check=True)
    assert len(sd.connect(tmp_path / "store").runs()) == 2
    assert listing("work-b") == listing("work")

    with Server(tmp_path / "demo", "--demo") as server, httpx.Client(base_url=server.url, timeout=60) as browser:
        run = server.wait_for(r"run (\w+) and its fork")[1]
        form = {"username": "admin", "password": server.wait_for(r"password (\S+)")[1]}
        form["csrfmiddlewaretoken"] = browser.get("/admin/login/").cookies["sciencediscovery_csrf"]
        assert browser.post("/admin/login/", data=form).is_redirect
        turn = browser.get(f"/admin/p/default/runs/{run}/turns/1/").text
        assert "KeyError" in turn
        static = re.findall(r'"(/static/[^"]+)"', turn + browser.get("/api/docs/").text)
        assert {"css", "js"} <= {path.rpartition(".")[2] for path in static}
        assert {browser.get(path).status_code for path in static} == {200}
        assert "Traceback" not in server.output
        assert "Warning" not in server.output
