"""'Last verified' is true of all that it stands for, and the schedule counts only what was completed."""

import re
from datetime import timedelta

import pytest

import sciencediscovery as sd
from tests.support.browsing import logged_in, text_of
from tests.support.helpers import flip_byte, object_path

WEEK = timedelta(days=7)


def tile(visit, client):
    return text_of("<main>" + re.search(r"Last verified(.*?)</a>", visit("/admin/", client=client))[1])


def last(*names):
    from cas.models import Project
    from sciencediscovery.maintenance import last_verify

    return last_verify.of(Project.objects.filter(name__in=names) if names else None)


def new_project(data_dir, name):
    from sciencediscovery.access import accounts

    accounts.create_project(name)
    return sd.connect(data_dir, project=name)


def test_a_verify_of_one_project_does_not_stand_for_a_maintainers_others(visit, local, data_dir):
    from django.contrib.auth.models import User

    from sciencediscovery.access import accounts

    lab, client = new_project(data_dir, "lab"), logged_in("maintainer")
    accounts.set_role(User.objects.latest("pk").username, accounts.get_project("lab"), "maintainer")
    local.start_run("a")
    local.verify()
    assert (tile(visit, client), tile(visit, visit.client)) == ("Never", "Never")
    lab.verify()
    assert tile(visit, client) != "Never"
    assert (last("default", "lab").began_at, last()) == (local.jobs()[-1].started_at, None)


def test_only_a_completed_full_verify_counts_and_only_for_what_was_there(local, orm, data_dir):
    from sciencediscovery.server import metrics

    run = local.start_run("a")
    local.verify(run=run.id)
    local.verify(everything=True, quick=True)
    local.cancel_job(local.start_verify(everything=True).id)
    assert (last(), last("default")) == (None, None)
    local.verify(everything=True)
    began_at = local.jobs()[0].started_at
    assert last() == last("default") == (began_at, False)
    exported = re.search(r"(?m)^sciencediscovery_last_verify_timestamp_seconds (\S+)", metrics.exposition().decode())
    assert float(exported[1]) == began_at.timestamp()
    new_project(data_dir, "later")
    assert last("later") is None


def test_a_verify_that_found_damage_says_so_to_those_whom_it_hit(visit, local, data_dir):
    lab = new_project(data_dir, "lab")
    flip_byte(object_path(data_dir, lab.put("content")))
    local.verify(everything=True)
    assert "found damage" in tile(visit, visit.client)
    assert "which found damage" in visit("/admin/maintenance/jobs/")
    assert [last(name).found_damage for name in ("default", "lab")] == [False, True]


@pytest.mark.local_files
def test_a_backup_does_not_inherit_the_verifies_of_its_source(cli, local, tmp_path):
    local.verify(everything=True)
    cli("backup", tmp_path / "copy")
    copy = sd.connect(tmp_path / "copy")
    assert copy.backend.store.run(last) is None
    copy.verify(everything=True)
    assert copy.backend.store.run(last) is not None


@pytest.mark.parametrize(
    ("status", "days_ago", "is_due"),
    [
        ("succeeded", 2, False),
        ("succeeded", 8, True),
        ("cancelled", 0.5, False),
        ("cancelled", 2, True),
        ("failed", 2, True),
    ],
)
def test_a_verify_that_did_not_finish_puts_the_next_off_by_only_a_day(local, orm, status, days_ago, is_due):
    from django.utils import timezone

    from cas.models import Job, Project
    from sciencediscovery.maintenance import last_verify

    Project.objects.update(created_at=timezone.now() - 2 * WEEK)
    local.start_verify(everything=True)
    then = timezone.now() - timedelta(days=days_ago)
    Job.objects.update(status=status, created_at=then, started_at=then)
    for _worker in range(2):
        last_verify.schedule(WEEK)
    assert Job.objects.filter(status="queued").count() == is_due
