"""A step is committed only if its records fit together and follow the head."""

import os

import pytest
from msgspec.structs import replace

from sciencediscovery.protocol.runs import CommitStep
from tests.support.helpers import chat_turn, refused, stored_files, write_files
from versioning import records
from versioning.records import kinds


class Draft:
    """A run with one turn, and the records of a second that was held back."""

    def __init__(self, project, monkeypatch):
        self.project, self.blobs = project, []
        self.run, self.other = project.start_run(agent="a"), project.start_run(agent="b")
        self.first, self.foreign = (
            project.read_turn(run.id, chat_turn(run, [], result="r").index) for run in (self.run, self.other)
        )
        call = project.backend.call
        with monkeypatch.context() as patch:
            patch.setattr(
                project.backend,
                "call",
                lambda op, blobs=(): self.blobs.extend(blobs) if isinstance(op, CommitStep) else call(op, blobs),
            )
            chat_turn(self.run, [{"role": "user", "content": "more"}], result="r")
        self.step = self.blobs.pop().value

    def add(self, value):
        self.blobs.append(record := records.encode_kind(value))
        return record.ref

    def after(self, **changes):
        state = next(blob.value for blob in self.blobs if blob.ref == self.step.after)
        return {"after": self.add(replace(state, **changes))}

    def segment(self, **changes):
        return {"event_segments": [replace(self.step.event_segments[0], **changes)]}

    def commit(self, **changes):
        ref = self.add(replace(self.step, **changes))
        self.project.backend.call(CommitStep(self.run.id, 0, ref), self.blobs)
        return ref


FAULTS = {
    "negative turn": lambda d: {"turn": -1},
    "no agent": lambda d: {"agent_id": ""},
    "another agent": lambda d: {"agent_id": "b"},
    "another run": lambda d: {"trajectory_id": d.other.id},
    "a later turn": lambda d: {"turn": 2},
    "another revision": lambda d: {"revision": d.foreign.step.revision},
    "context of the wrong kind": lambda d: {"context": d.step.model_context},
    "another turn's context": lambda d: {"context": d.first.step.context},
    "another turn's input": lambda d: {"model_context": d.first.step.model_context},
    "before as after": lambda d: {"after": d.step.before},
    "after of another turn": lambda d: d.after(turn=5),
    "after of another run": lambda d: d.after(trajectory_id="x"),
    "after with another predecessor": lambda d: d.after(predecessor=None),
    "after with another manifest": lambda d: d.after(manifest=d.step.revision),
    "workspace of the wrong kind": lambda d: d.after(workspace=d.step.revision),
    "another agent's parent": lambda d: {"parent": d.foreign.ref},
    "reply after results": lambda d: {"actions": d.step.actions[::-1]},
    "another turn's reply": lambda d: {"actions": d.first.step.actions},
    "action of the wrong kind": lambda d: {"actions": [d.step.revision]},
    "child of the wrong kind": lambda d: {"child_trajectories": [d.step.before]},
    "segment of another stream": lambda d: d.segment(stream="x"),
    "segment of another length": lambda d: d.segment(end=99),
    "segment after a gap": lambda d: d.segment(start=9, end=10, events=d.add(kinds.EventSegment("a", ["1"]))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_records_that_do_not_fit_are_refused(local, monkeypatch, fault):
    draft = Draft(local, monkeypatch)
    before = stored_files(local.data_dir)
    with pytest.raises(Exception, match=r"^(INVALID_STEP|WRONG_RECORD_KIND|INVALID_RECORD):"):
        draft.commit(**FAULTS[fault](draft))
    assert (local.get_run(draft.run.id).head, stored_files(local.data_dir)) == (draft.first.ref, before)


def test_a_repeated_commit_succeeds_and_adds_nothing(project, monkeypatch):
    draft = Draft(project, monkeypatch)
    head = draft.commit()
    draft.run.finish()
    assert draft.commit() == head
    assert project.ref_history(f"trajectories/{draft.run.id}/head") == [draft.first.ref, head]


def test_a_stale_head_publishes_nothing(project, store_dir, monkeypatch):
    draft = Draft(project, monkeypatch)
    head = draft.commit()
    before = stored_files(store_dir)
    with refused("STALE_HEAD"):
        draft.commit(finished_at="a little later")
    assert (project.get_run(draft.run.id).head, stored_files(store_dir)) == (head, before)


def test_a_persistence_error_fails_the_run(project, work):
    with project.start_run(agent="a", workspace=write_files(work, {"a": "a"})) as run:
        with refused("SPECIAL_FILE"), run.turn([]) as turn:
            turn.model_result("making a pipe")
            os.mkfifo(work / "pipe")
        (work / "pipe").unlink()
        with refused("RUN_FAILED", "SPECIAL_FILE"):
            chat_turn(run, [])
    info = project.get_run(run.id)
    assert (info.status, info.head) == ("failed", None)
    assert project.read_attempts(run.id, 0)[0].model_result == "making a pipe"
