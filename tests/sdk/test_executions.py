import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support.harness import COMMAND, ROOT, Cli
from tests.support.helpers import refused, stored_files, write_files

SECRET = "sk-0123456789abcdefghij"


def test_an_execution_records_output_status_and_changes(project, work):
    write_files(work, {"touched": "same", "gone": "x", "left": "y"})
    line = "echo out; echo err >&2; touch -d 2001-01-01 touched; rm gone; printf same > new; echo > a.tmp; exit 3"
    done = project.execute(line, workspace=work, session="s", exclude=["*.tmp"], echo=False)
    assert (done.exit_code, done.stdout, done.stderr) == (3, "out\n", "err\n")
    fields = project.audit.get(done.id).fields
    new, touched = fields.derivations
    assert (new.path, new.change, touched.path, touched.change) == ("new", "created", "touched", "modified")
    assert new.content == touched.content
    assert (fields.status, fields.deleted, project.read(fields.code).decode()) == ("failed", ["gone"], line)
    assert [one.id for one in project.audit.list("execution", session="s")] == [done.id]
    assert project.artifacts.list() == []


def test_secrets_reach_neither_output_nor_environment(local, work, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", SECRET)
    across_a_cut = f"head -c {2**20 - 5} /dev/zero; echo {SECRET}; env"
    done = local.execute(across_a_cut, workspace=work, env={"DB_PASSWORD": "short", "MAX_TOKENS": "9"}, echo=False)
    variables = json.loads(local.read(done.fields.environment))
    assert (variables["DB_PASSWORD"], variables["MAX_TOKENS"]) == ("[REDACTED:DB_PASSWORD]", "9")
    assert "\0[REDACTED:LAB_API_KEY]\n" in done.stdout
    assert not any(SECRET.encode() in path.read_bytes() for path in stored_files(local.data_dir))


def test_odd_endings_are_recorded(local, work):
    assert local.execute(["no-such-program"], workspace=work, echo=False).exit_code == 127
    assert local.execute(["sleep", "30"], workspace=work, timeout=0.1).fields.status == "cancelled"
    assert len(local.audit.list()) == 2


def test_a_command_may_declare_and_snapshot_its_own_workspace(cli, work):
    sd = shlex.join(COMMAND)
    cli(
        "exec",
        "--",
        "sh",
        "-c",
        f"echo 1 > f.png; {sd} snapshot . && {sd} artifact declare f.png && exit 7",
        cwd=work,
        status=7,
        timeout=90,
    )
    assert cli.json("artifact", "log", "f.png")[0]["execution_id"] == cli.json("audit", "list")[0]["id"]


def test_output_is_live_and_a_stopped_command_is_recorded(cli, work):
    command = [*COMMAND, "exec", "--", sys.executable, "-c", "import time; print('begun'); time.sleep(60)"]
    with subprocess.Popen(command, cwd=work, env=cli.environment, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"begun\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 143
    assert cli.json("audit", "list")[0]["status"] == "cancelled"


def test_every_kind_of_audit_record_holds_its_contents_by_reference(project, work):
    pdf = write_files(work, {"p.pdf": b"%PDF"}) / "p.pdf"
    for kind, fields in {
        "prompt-manifest": {"model": "m", "inputs": [{"pool": "A3", "digest": "trypsin"}]},
        "mcp-call": {"source_id": "s", "tool_id": "t", "request": {"api_key": SECRET}},
        "web-search": {"query": "q", "snapshot": [1]},
        "web-fetch": {"url": "u", "snapshot": "<p>"},
        "paper": {"title": "t", "pdf": pdf},
        "paper-vision": {"paper_id": "p", "model": "m", "request": b"r"},
        "environment-mirror": {"environment_id": "e", "snapshot": project.put(b"s")},
    }.items():
        added = project.audit.record(kind, **fields)
        [content] = project.read_record(added.record).dependencies
        assert project.audit.get(added.id).kind == kind
        assert SECRET.encode() not in project.read(content)
    with refused("INVALID_AUDIT_RECORD", "pdf"):
        project.audit.record("paper", title="t")


def test_a_tools_command_may_snapshot_the_workspace(local, work):
    command = [*COMMAND, "snapshot", str(work), "--data-dir", str(local.data_dir)]
    with local.start_run("a", workspace=work) as run, run.turn({}) as turn:
        call = {"id": "1", "name": "shell", "args": {}}
        options = {"timeout": 60, "echo": False, "env": {"PYTHONPATH": str(ROOT)}}
        assert turn.run_tool(call, lambda: turn.execute(command, **options).exit_code) == 0


DECLARE = ["sh", "-c", f"echo 1 > f.png && {shlex.join(COMMAND)} artifact declare ./f.png"]


@pytest.mark.local_files
def test_a_command_under_exec_uses_the_store_of_the_options(local, remote, server, project_name, work, tmp_path):
    elsewhere = Cli(data_dir=tmp_path / "elsewhere")
    elsewhere("exec", "--data-dir", local.data_dir, "--", *DECLARE, cwd=work)
    elsewhere("exec", "--url", server.url, "--token", server.token(project_name), "--", *DECLARE, cwd=work)
    for project in (local, remote):
        assert "execution" in [node.type for node in project.artifacts.lineage("f.png").nodes]
    assert not (tmp_path / "elsewhere").exists()


def test_a_command_gets_neither_a_token_from_code_nor_another_servers(remote, server, work, monkeypatch):
    monkeypatch.setenv("SCIENCEDISCOVERY_TOKEN", "of-another-server")
    done = remote.execute('echo "$SCIENCEDISCOVERY_URL [$SCIENCEDISCOVERY_TOKEN]"', workspace=work, echo=False)
    assert done.stdout == f"{server.url} []\n"


def test_a_timeout_stops_the_commands_children(local, work):
    os.mkfifo(held := work.parent / "held")
    with open(os.open(held, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        done = local.execute(f"(echo started; sleep 20; echo late) > {held}; true", workspace=work, timeout=1)
        os.set_blocking(reader.fileno(), True)
        assert (done.fields.status, reader.read()) == ("cancelled", b"started\n")
