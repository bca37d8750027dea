"""What a first user does without thinking, and must not be punished for."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sciencediscovery.langgraph import Checkpointer
from tests.graphs import agent, say, thread
from tests.harness import COMMAND, Cli
from tests.helpers import chat_turn, listing, write_files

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


@pytest.mark.local_files
def test_a_mistyped_store_does_not_verify(cli, tmp_path):
    assert "STORE_NOT_FOUND" in cli("verify", "--data-dir", tmp_path / "typo", status=1).stderr
    assert not (tmp_path / "typo").exists()


def test_an_export_named_json_is_json(cli, local, tmp_path):
    with local.start_run("a") as run:
        chat_turn(run, [{"role": "user", "content": "Hello."}])
    cli("export", run.id, tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["steps"]


def test_a_busy_file_costs_a_checkpoint_only_itself(local, work, tmp_path):
    write_files(work, {"result.csv": "1", "job 1.log": "still"})
    log = work / "job [1].log"
    with open(log, "wb") as file:
        file.truncate(30 << 20)  # Too long to hash between two writes.
    script = (
        "import sys\nwith open(sys.argv[1], 'r+b', 0) as f:\n print(flush=True)\n while True: f.seek(0); f.write(b'x')"
    )
    saver = Checkpointer(local, workspace=work)
    with subprocess.Popen([sys.executable, "-c", script, log], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            say(agent(saver), "What is in A3?")
        finally:
            writer.kill()
    assert saver.restore_workspace(thread("t"), tmp_path / "back") == [r"/job\ \[1\].log"]
    assert set(listing(tmp_path / "back")) == {b"result.csv", b"job 1.log"}
    assert any("job [1].log" in note.detail for note in local.read_turn("t", 3).fidelity)


def test_a_timeout_stops_the_commands_children(local, work):
    os.mkfifo(held := work.parent / "held")
    with open(os.open(held, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        done = local.execute(f"(echo started; sleep 20; echo late) > {held}; true", workspace=work, timeout=1)
        os.set_blocking(reader.fileno(), True)
        assert (done.fields.status, reader.read()) == ("cancelled", b"started\n")


def test_a_tool_may_wait_for_subagents_that_share_its_workspace(local, work):
    def help_out(name):
        with run.subagent(name, workspace=work) as child:
            chat_turn(child, [])
        return child.turns

    with local.start_run("a", workspace=work) as run, run.turn("Share it out.") as turn, ThreadPoolExecutor() as pool:
        call = {"id": "1", "name": "delegate", "args": {}}
        assert turn.run_tool(call, lambda: list(pool.map(help_out, "bc", timeout=30))) == [1, 1]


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
