"""The command line, on a data directory and over REST."""

import json
import re
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest

import sciencediscovery as sd
from tests.support.harness import Cli, Server, environment
from tests.support.helpers import chat_turn, listing, write_files


@pytest.fixture
def client(project, request):
    """The command, aimed where `project` is."""
    if project.data_dir:
        return Cli(data_dir=project.data_dir)
    return Cli(url=request.getfixturevalue("server").url, token=project.secrets["SCIENCEDISCOVERY_TOKEN"])


def test_objects_and_snapshots(client, work, tmp_path):
    write_files(work, {"a.bin": b"\0\xff\r\n", "skip.log": "x"})
    ref = client.json("put", work / "a.bin")
    assert (ref["pool"], ref["size"]) == ("agent-state", 4)
    assert client("cat", ref["digest"][7:19].upper(), text=False).stdout == b"\0\xff\r\n"
    assert client.json("unpin", ref["digest"]) == client.json("pin", ref["digest"]) == ref
    tree = client.json("snapshot", work, "--exclude", "*.log", "--trust-stat")["tree"]
    [name] = client.json("refs")
    assert client.json("closure", tree["digest"])["count"] == 2
    client("restore", name, tmp_path / "back")
    assert list(listing(tmp_path / "back")) == [b"a.bin"]


def test_runs_turns_and_forks(client, project, work, tmp_path):
    with project.start_run(agent="analyst", workspace=work, run_id="trial-1") as run:
        for number in range(2):
            write_files(work, {"n": str(number)})
            chat_turn(run, [], f"\x1b[2Jstep {number}", "a\0b\ud800")
    assert [(info["id"], info["agent"], info["status"], info["turns"]) for info in client.json("runs")] == [
        ("trial-1", "analyst", "completed", 2)
    ]
    assert "\\x1b[2Jstep 1" in client("log", "tri").stdout
    assert "a\\x00b\\ud800" in client("show", "tri@0").stdout
    assert client.json("show", "trial-1")["tool_results"][0]["content"] == "a\0b\ud800"
    branch = client.json("fork", "trial-1@0", tmp_path / "branch")["run"]
    assert (tmp_path / "branch/n").read_text() == "0"
    assert client.json("show", branch)["kind"] == "TrajectoryStart"


def test_a_refusal_exits_with_1_and_a_usage_error_with_2(cli, local):
    for name in ("twin-a", "twin-b"):
        local.start_run("a", run_id=name)
    for arguments, code in [
        (["show", "absent"], "TARGET_NOT_FOUND"),
        (["log", "twin"], "AMBIGUOUS_TARGET"),
        (["show", "twin-a@5"], "TURN_NOT_FOUND"),
    ]:
        done = cli(*arguments, status=1)
        assert (done.stdout, code in done.stderr) == ("", True)
    assert "PROJECT_NOT_FOUND" in cli("runs", "--project", "absent", status=1).stderr
    cli("snapshot", status=2)


def test_serve_sets_up_a_store_that_a_new_token_can_use(tmp_path):
    with Server(tmp_path / "new") as server, httpx.Client(base_url=server.url) as browser:
        password = server.wait_for(r"password (\S+) ")[1]
        browser.get("/admin/login/")
        form = {
            "username": "admin",
            "password": password,
            "csrfmiddlewaretoken": browser.cookies["sciencediscovery_csrf"],
        }
        assert browser.post("/admin/login/", data=form).status_code == 302
        assert "DEBUG" not in browser.get("/absent").text
        assert browser.get("/api/docs/").status_code == browser.get("/api/schema/").status_code == 200
        assert browser.get("/admin/login/", headers={"Host": "elsewhere.example"}).status_code == 400

        cli = Cli(data_dir=tmp_path / "new")
        cli("project", "create", "lab")
        assert "PROJECT_EXISTS" in cli("project", "create", "lab", status=1).stderr
        token = cli.json("token", "create", "--project", "lab", "--role", "reader")["token"]
        assert sd.connect(server.url, token=token).runs() == []
        assert "ROLE_REQUIRED" in Cli(url=server.url, token=token)("put", __file__, status=1).stderr
        cli("token", "revoke", token)
        assert "TOKEN_REVOKED" in Cli(url=server.url, token=token)("runs", status=1).stderr
        assert len(cli.json("user", "create", "second")["password"]) >= 20
        assert "CANNOT_LISTEN" in cli("serve", "--bind", urlsplit(server.url).netloc, status=1).stderr
    with Server(tmp_path / "new") as again:
        assert not re.search(r"password \S+ \(shown", again.output)
    assert not [path for path in (tmp_path / "new").rglob("*") if path.stat().st_mode & 0o077]


def test_help_and_remote_verbs_never_import_django(server, project_name):
    variables = environment(url=server.url, token=server.token(project_name))
    for arguments in (["--help"], ["runs"]):
        command = [sys.executable, "-X", "importtime", "-m", "sciencediscovery", *arguments]
        imported = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stderr
        assert re.search(r"\| +click$", imported, re.MULTILINE)
        assert not re.search(r"\| +(django|artifacts)$", imported, re.MULTILINE)


@pytest.mark.local_files
def test_a_mistyped_store_does_not_verify(cli, tmp_path):
    assert "STORE_NOT_FOUND" in cli("verify", "--data-dir", tmp_path / "typo", status=1).stderr
    assert not (tmp_path / "typo").exists()


def test_an_export_named_json_is_json(cli, local, tmp_path):
    with local.start_run("a") as run:
        chat_turn(run, [{"role": "user", "content": "Hello."}])
    cli("export", run.id, tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["steps"]


def test_the_command_resumes_a_run_for_a_runner_in_any_language(remote, server, project_name, http, work, tmp_path):
    with remote.start_run("a", workspace=write_files(work, {"data.csv": "1"})) as run:
        chat_turn(run, [])
    cli = Cli(url=server.url, token=server.token(project_name))
    cli("resume", f"{run.id}@0", tmp_path / "again", status=2)
    resumed = cli.json("resume", run.id[:6], tmp_path / "again")
    assert listing(tmp_path / "again") == listing(work)
    turn = {"request": "Go on.", "reply": "Done.", "turn": resumed["turn"]}
    assert http.post(f"runs/{run.id}/turns", json=turn).json()["code"] == "STALE_RUNNER"
    assert http.post(f"runs/{run.id}/turns", json=turn | {"epoch": resumed["epoch"]}).json()["turn"] == 1
