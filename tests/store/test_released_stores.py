"""What users stored with any release opens, whole, in this one."""

import tarfile

import pytest

import sciencediscovery as sd
from sciencediscovery.langgraph import Checkpointer
from tests.released.story import THREAD, VALUES, graph
from tests.support.browsing import logged_in
from tests.support.harness import ROOT
from tests.support.helpers import chat_turn

ARCHIVES = sorted((ROOT / "tests" / "released").glob("*.tar.xz"))


def test_this_version_has_its_store():
    assert f"{sd.__version__}.tar.xz" in [path.name for path in ARCHIVES]


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.name)
def test_a_released_store_opens_verifies_browses_and_goes_on(path, tmp_path):
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path, filter="data")
    project = sd.connect(tmp_path / "store")
    project.gc(ignore_leases=True)
    verified = project.verify(everything=True)
    assert (verified.checked > 100, verified.damaged) == (True, [])

    assert {run.id: run.turns for run in project.runs()} == {"main": 6, "child": 1, "fork": 3, "thread": 1}
    assert repr(project.read_turn("main", 5).state) == repr({"values": VALUES})
    assert project.read_turn("main", 3).tool_results[0].content == "result 3 " * 500
    assert project.read_attempts("main", 5)[0].error["message"] == "timed out"
    assert project.diff("main", "fork").divergence == 2
    assert project.read(project.read_record("notes/latest").value["about"]) == b"pinned"
    assert "data/samples.csv" in [node.name for node in project.artifacts.lineage("count.txt").nodes]
    assert [score.score for score in project.evaluations("main")] == [0.5]
    assert {record.kind for record in project.audit.list()} == {"execution", "mcp-call"}
    assert graph(Checkpointer(project)).invoke({"notes": []}, THREAD)["notes"] == ["first", "seen", "seen"]
    with project.resume("main", workspace=tmp_path / "work") as run:
        assert (tmp_path / "work/link").read_text().startswith("site,value")
        assert chat_turn(run, run.messages).index == 6

    with project.backend.store.connected():
        from django.contrib.auth.models import User

        from sciencediscovery.web.pages import links

        (browser := logged_in()).force_login(User.objects.get(username="reader"))
        for url, shown in {
            links.run("default", "fork"): "another way",
            links.turn("default", "main", 5): "Counting.",
            links.file("default", "main@5", "data/samples.csv"): "inlet",
            links.to("artifacts", "default"): "count.txt",
            links.to("search", q="nitrate"): "Count the",
        }.items():
            assert shown in browser.get(url).text, url
