"""Imports into a project that already has something related."""

import pytest

from tests.support.exports import everything, record
from tests.support.helpers import chat_turn, write_files


@pytest.fixture
def carry(local, elsewhere, tmp_path):
    def carry(*runs):
        for run in runs:
            if not (tmp_path / run).exists():
                local.export_run(run, tmp_path / run)
            elsewhere.import_path(tmp_path / run)
        return elsewhere

    return carry


def test_a_fork_is_linked_when_its_origin_comes_later_and_after_each_deletion(local, work, carry):
    origin, stranger = record(local, work), record(local, work)
    with local.fork(origin, 1) as branch:
        chat_turn(branch, branch.messages, "own")
    far = carry(branch.id, stranger)
    assert far.get_run(branch.id).forked_from is None
    assert len(far.search("said")) == 5
    for _ in range(2):
        carry(origin)
        assert everything(far, branch.id) == everything(local, branch.id)
        assert len(far.search("said")) == 6
        assert len(far.read_attempts(branch.id, 0)) == 1
        assert far.delete_run(origin).held_by == [branch.id]
        assert far.log(branch.id) == local.log(branch.id)


def test_a_subagent_is_linked_when_its_parent_comes_later(local, carry):
    with local.start_run("lead") as run, run.subagent("aide") as child:
        chat_turn(child, [])
    assert carry(child.id).get_run(child.id).parent is None
    assert carry(run.id).get_run(child.id).parent == run.id


def test_an_artifact_whose_name_is_taken_arrives_under_another(local, work, carry):
    with local.start_run("a", workspace=work) as run, run.turn({"messages": []}) as turn:
        write_files(work, {"report.md": "theirs"})
        theirs = turn.declare_artifact("report.md")
    carry().artifacts.declare("report.md", content="ours")
    far, renamed = carry(run.id, run.id), f"imported-{theirs.artifact_id[:8]}/report.md"
    assert {one.name: far.artifacts.read(one.name) for one in far.artifacts.list()} == {
        "report.md": b"ours",
        renamed: b"theirs",
    }
    assert [one.version_id for one in far.artifacts.log(run=run.id)] == [theirs.version_id]
