"""The wheel, in an environment that has only what it declares and cannot see the checkout."""

import re
import subprocess
import sys
import venv

import httpx

from tests.support import harness
from tests.support.harness import ROOT, Server


def test_the_wheel_serves_the_demo_with_its_templates_and_static_files(tmp_path, monkeypatch):
    venv.create(tmp_path / "env", symlinks=True, with_pip=True)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", wheel], check=True)
    [installed] = tmp_path.glob("env/lib/*/site-packages")
    for package in ("sciencediscovery", "cas", "versioning", "artifacts"):
        assert (installed / package / "py.typed").exists()

    monkeypatch.setattr(harness, "COMMAND", [tmp_path / "env/bin/sciencediscovery"])
    monkeypatch.setattr(harness, "ROOT", tmp_path / "no-checkout")
    monkeypatch.chdir(tmp_path)
    with Server(tmp_path / "store", "--demo") as server, httpx.Client(base_url=server.url, timeout=60) as browser:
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
