"""No turn can stop the index: it is passed over, the turns around it are indexed, and search says so."""

import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from cas.errors import Unavailable
from sciencediscovery.protocol.inspection import Search
from sciencediscovery.search import passages, progress
from sciencediscovery.search.models import IndexPosition, Unread
from tests.search.test_search import talk, where
from tests.support.harness import environment
from tests.support.helpers import chat_turn, refused

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)

_KILLED_BY_POISON = """
import os, signal
import sciencediscovery as sd

project = sd.connect()
project.runs()
from sciencediscovery.search import passages

readable = passages._readable
passages._readable = lambda value: os.kill(os.getpid(), signal.SIGKILL) if value == "poison" else readable(value)
project.search("anything")
"""


@pytest.fixture
def runs(local):
    with local.start_run("analyst", run_id="r") as run:
        chat_turn(run, [], "before")
        chat_turn(run, [], result="poison")
        chat_turn(run, [], "after")
    talk(local, "s", "elsewhere")


def fail_on_poison(monkeypatch, error):
    readable = passages._readable

    def failing(value):
        if value == "poison":
            raise error
        return readable(value)

    monkeypatch.setattr(passages, "_readable", failing)


def assert_passed_over(project):
    assert [where(project, word) for word in ("before", "after", "elsewhere")] == [
        [("message", "r", 0)],
        [("message", "r", 2)],
        [("message", "s", 0)],
    ]
    found = project.backend.call(Search("poison"))
    assert (found.results, found.pending, found.unreadable_reasons) == ([], 0, {"failed": 1})


@pytest.mark.parametrize("error", [MemoryError(), ZeroDivisionError()])
def test_a_turn_that_raises_is_passed_over_and_tried_again_later(local, orm, runs, visit, monkeypatch, error):
    with monkeypatch.context() as patch:
        fail_on_poison(patch, error)
        assert_passed_over(local)
        assert "1 turn was not searched: reading failed" in visit("search/", q="poison")
    Unread.objects.update(tried_at=LONG_AGO)
    assert where(local, "poison") == [("result", "r", 1)] and not Unread.objects.exists()


def test_a_turn_that_kills_the_process_is_passed_over(local, orm, runs, data_dir):
    def search():
        IndexPosition.objects.exclude(claimed_at=None).update(claimed_at=LONG_AGO)
        command = [sys.executable, "-c", _KILLED_BY_POISON]
        return subprocess.run(command, env=environment(data_dir=data_dir), check=False).returncode

    assert [search() for _ in range(3)] == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert_passed_over(local)


def test_an_outage_is_held_against_no_turn(local, orm, runs, monkeypatch):
    with monkeypatch.context() as patch:
        fail_on_poison(patch, Unavailable("STORE_UNAVAILABLE", "The bucket does not answer."))
        for _ in range(3):
            with refused("STORE_UNAVAILABLE"):
                local.search("poison")
    assert where(local, "poison") == [("result", "r", 1)]


def test_turns_that_another_indexer_has_claimed_are_pending_until_its_claim_is_old(local, orm, runs, monkeypatch):
    monkeypatch.setattr(progress, "CLAIM_LASTS", timedelta(hours=1))
    assert len(progress.claim(orm, newest=2**40)) == 4
    assert local.backend.call(Search("poison")).pending == 4
    IndexPosition.objects.update(claimed_at=LONG_AGO)
    assert where(local, "poison") == [("result", "r", 1)] and not Unread.objects.exists()
