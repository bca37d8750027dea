import os
import signal
import subprocess
import sys

import pytest

import sciencediscovery as sd
from tests.support.harness import Cli, Server, environment
from tests.support.helpers import chat_turn, refused, stored_files, write_files


def record(project, work, said="ABC"):
    with project.start_run("a", workspace=work, session="s", behavior={"model": "m"}) as run:
        messages = [{"role": "user", "content": "go"}]
        for letter in said:
            write_files(work, {"latest": letter, letter: letter})
            run.state["letter"] = letter
            chat_turn(run, messages, letter, result=letter.lower())
    return run.id


def said(project, run_id):
    return "".join(turn.said for turn in project.log(run_id))


def contents(messages):
    return [message["content"] for message in messages]


def test_a_fork_at_a_with_d_is_a_d_after_a_restart_and_the_original_has_not_moved(data_dir, work, tmp_path):
    with Server(data_dir, "--workers", "1") as server:
        project = server.connect()
        origin = project.get_run(record(project, work))
        with project.fork(origin.id, 0, workspace=tmp_path / "branch") as branch:
            chat_turn(branch, branch.messages, "D")
    with Server(data_dir, "--workers", "1") as server:
        project = server.connect()
        assert (said(project, branch.id), said(project, origin.id)) == ("AD", "ABC")
        assert project.get_run(origin.id) == origin
        assert contents(project.read_turn(branch.id, -1).transcript) == ["go", "A", "a", "D"]
        info = project.get_run(branch.id)
        assert (info.forked_from, info.first_turn, info.session) == (origin.id, 1, "s")


def test_a_fork_has_that_turns_state_and_files_and_says_what_it_lacks(project, work, tmp_path):
    branch = project.fork(record(project, work), 1, workspace=tmp_path / "branch", behavior={"model": "other"})
    assert branch.state == {"letter": "B"}
    assert (contents(branch.history), contents(branch.transcript)) == (["go", "A", "a"], ["go", "A", "a", "B", "b"])
    assert {path.name: path.read_text() for path in branch.workspace.iterdir()} == {"A": "A", "B": "B", "latest": "B"}
    assert {note.fidelity for note in branch.not_restored} == {"reference-only", "external-side-effect"}
    assert project.get_run(branch.id).model == "other"


@pytest.mark.local_files
def test_a_fork_copies_no_objects(local, data_dir, work, tmp_path):
    origin = record(local, write_files(work, {"big": os.urandom(500_000)}))
    before = stored_files(data_dir)
    local.fork(origin, 2, workspace=tmp_path / "branch")
    new = {path: size for path, size in stored_files(data_dir).items() if path not in before}
    assert 0 < sum(new.values()) < 10_000
    assert not [path for path in new if path.parts[-4] == "data"]


def test_forks_of_forks_inherit_the_right_turns(project, work):
    with project.fork(record(project, work), 1) as first:
        chat_turn(first, first.messages, "D")
    for turn, expected in [(0, "AE"), (1, "ABE"), (-1, "ABDE")]:
        with project.fork(first.id, turn) as second:
            chat_turn(second, second.messages, "E")
        assert said(project, second.id) == expected
    with refused("TURN_NOT_FOUND"):
        project.fork(first.id, 3)


@pytest.mark.parametrize("verb", ["fork", "resume"])
def test_a_folder_with_an_unrecorded_file_is_refused_and_nothing_changes(project, work, tmp_path, verb):
    origin = project.get_run(record(project, work))
    folder = write_files(tmp_path / "used", {"thesis.tex": "mine"})
    with pytest.raises(sd.Error, match=r"thesis\.tex"):
        getattr(project, verb)(origin.id, *[0] * (verb == "fork"), workspace=folder)
    assert os.listdir(folder) == ["thesis.tex"]
    assert project.runs() == [origin]


def test_a_stale_runner_can_neither_commit_nor_end_the_run(project, work, tmp_path):
    stale = project.start_run("a", workspace=work)
    chat_turn(stale, messages := [], "A")
    with refused("STALE_RUNNER"), stale, stale.turn({"messages": messages}) as turn:
        fresh = project.resume(stale.id, workspace=tmp_path / "elsewhere")
        turn.model_result({"role": "assistant", "content": "lost"})
    chat_turn(fresh, fresh.messages, "B")
    assert (said(project, stale.id), project.get_run(stale.id).status) == ("AB", "running")
    assert len(project.read_attempts(stale.id, 1)) == 2


_KILLED = """
import os, signal, sys
import sciencediscovery as sd
from tests.support.helpers import chat_turn, write_files

run = sd.connect().start_run("a", workspace=sys.argv[1], run_id="killed")
write_files(sys.argv[1], {"kept": "A"})
chat_turn(run, messages := [], "A", result="a")
with run.turn({"messages": messages}):
    write_files(sys.argv[1], {"half-done": "B"})
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_runner_is_resumed_from_its_last_whole_turn(local, data_dir, work, tmp_path):
    died = subprocess.run([sys.executable, "-c", _KILLED, work], env=environment(data_dir=data_dir), check=False)
    assert died.returncode == -signal.SIGKILL
    with local.resume("killed", workspace=tmp_path / "elsewhere") as run:
        chat_turn(run, run.messages, "B")
    assert os.listdir(tmp_path / "elsewhere") == ["kept"]
    assert contents(local.read_turn("killed", 1).transcript) == ["A", "a", "B"]
    assert [turn.attempts for turn in local.log("killed")] == [1, 2]


def test_a_fork_from_the_command_line_is_taken_up_by_resume(local, data_dir, work, tmp_path):
    origin = record(local, work)
    options = ("--behavior", '{"model": "other"}')
    branch = Cli(data_dir=data_dir).json("fork", f"{origin}@0", tmp_path / "branch", *options)["run"]
    with local.resume(branch, workspace=tmp_path / "branch") as run:
        chat_turn(run, run.messages, "D")
    assert (said(local, branch), local.get_run(branch).model) == ("AD", "other")
    assert contents(local.read_turn(branch, 1).transcript) == ["go", "A", "a", "D"]
