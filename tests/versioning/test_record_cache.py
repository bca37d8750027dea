"""The cache of parsed records never gives a project a record that the project does not hold."""

import shutil

import pytest

import sciencediscovery as sd
from sciencediscovery.protocol.runs import CommitStep
from tests.support.helpers import chat_turn, flip_byte, object_path, refused


@pytest.fixture
def step(local):
    """The only step of the run `r`. Committing it has put its record in this process's cache."""
    with local.start_run(agent="a", run_id="r") as run:
        chat_turn(run, [])
    return local.get_run("r").head


def assert_not_held(project, step):
    with refused("MISSING_DEPENDENCY", step.digest) as caught:
        project.backend.call(CommitStep("r", 0, step))
    assert len(caught.value.facts["missing"]) == 1  # Nothing that the record depends on is revealed.


@pytest.mark.local_files
def test_another_store_is_not_served_the_record(step, empty_store, tmp_path):
    assert_not_held(sd.connect(shutil.copytree(empty_store, tmp_path / "other")), step)


def test_a_project_that_comes_back_under_its_old_id_is_not_served_the_record(local, step):
    local.delete_project("default")
    assert_not_held(local, step)


def test_a_collected_record_is_not_served(local, step):
    local.delete_run("r")
    local.gc(ignore_leases=True)
    assert_not_held(local, step)


def test_a_quarantined_record_is_not_served(local, step):
    flip_byte(object_path(local.data_dir, step))
    local.quarantine(step.digest)
    assert_not_held(local, step)
