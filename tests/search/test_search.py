"""Searching a project, through every interface."""

import json
import os
import tarfile
import uuid
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sciencediscovery as sd
from cas.db import sql
from cas.models import Project
from sciencediscovery.search import finding, fulltext, indexing
from sciencediscovery.search.models import Text, Unread
from sciencediscovery.search.words import needed_words, terms_of, words_of
from tests.support.browsing import logged_in
from tests.support.harness import Cli
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, shared, write_files
from tests.support.scripted_runs import record
from versioning.models import Run


def talk(project, name, *exchanges, prompt="go", **options):
    """A run with a turn for each reply, or each pair of a reply and a tool's result."""
    messages = [{"role": "user", "content": prompt}]
    with project.start_run("analyst", run_id=name, **options) as run:
        for exchange in exchanges:
            chat_turn(run, messages, *([exchange] if isinstance(exchange, str) else exchange))


def where(project, query, **options):
    return [(hit.kind, hit.run, hit.turn) for hit in project.search(query, **options)]


def test_a_hit_is_the_turn_where_the_text_first_appeared(project):
    talk(project, "r", "start", ("the Nitrate is high", "sulfate"), "x", "the Nitrate is high", prompt="lake survey")
    assert where(project, "survey LAKE") == [("message", "r", 0)]
    assert where(project, "sulf") == [("result", "r", 1)]
    assert [(hit.turn, hit.label, hit.text) for hit in project.search("nitrate")] == [
        (1, "assistant", "the Nitrate is high")
    ]
    assert where(project, "nitrate sulfate") == []
    talk(project, "later", "a", "b", "the Nitrate is high")
    assert where(project, "nitrate") == [("message", "r", 1), ("message", "later", 2)]


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_each_message_is_indexed_once_in_every_dialect(local, orm, dialect):
    record(local, "a", dialect=dialect, said="unusual", result="remarkable", args={"column": "depth"})
    for query, kind in (("unusual", "message"), ("remarkable", "result"), ("fit depth", "tool")):
        assert where(local, query) == [(kind, "a", 4)]
    assert Text.objects.count() == 1 + 6 * 3
    record(local, "b", dialect=dialect, said="unusual", result="remarkable", args={"column": "depth"})
    assert len(local.search("unusual")) == 2 and Text.objects.count() == 1 + 6 * 3


def test_identifiers_other_scripts_and_symbols_are_found_literally(project):
    texts = [
        "mean nitrate_mg_l=0.93",
        "nitrate mg l 93 0",
        "测量硝酸盐浓度pH值",
        "Straße \uff21\uff22\uff23 cafe\u0301",
        "done ✅ a OR b",
        "NEAR(\"x* -y) % \\ it's",
        "ความเข้มข้นของไนเตรต",
    ]
    talk(project, "r", *texts, ("json", json.dumps({"单位": "毫克\nliter"})))
    found = {"nitrate_mg_l": 0, "0.93": 0, "硝酸": 2, "盐": 2, "浓度ph值": 2, "STRASSE abc café": 3, "✅": 4, "OR": 4}
    found |= {'NEAR("x*': 5, "-y)": 5, "%": 5, "\\": 5, "it's": 5, "ไนเตรต": 6, "毫克 liter": 7}
    for query, turn in found.items():
        assert [hit.turn for hit in project.search(query)] == [turn], query
    for query in ("nitrate OR done", "nit*", '"', "words:mean", "硝盐", "§p1", "' & !x"):
        assert [hit.turn for hit in project.search(query)] == ([5] if query == '"' else []), query
    assert project.search("".join(map(chr, range(0x20000, 0x20000 + 300)))) == []
    assert project.search(" ".join(f"{n:x}" for n in range(300))[:300]) == []
    with refused("INVALID_REQUEST", "300"):
        project.search("x" * 301)
    with refused("EMPTY_QUERY"):
        project.search(" \0")


def test_nul_and_half_a_surrogate_pair_survive(project):
    talk(project, "r", ("half \ud83d pair", "before\0after"), "next")
    assert [hit.text for hit in project.search("pair")] == ["half \\ud83d pair"]
    for query in ("after", "before\0after", "\ud83dbefore"):
        assert [hit.text for hit in project.search(query)] == ["before\\u0000after"]


@given(st.text("ab_ .-é硝酸ｶΣß²\u0301\0", min_size=1, max_size=12), st.text("x硝 _", max_size=3))
def test_the_index_has_the_words_that_a_search_for_any_part_needs(part, after):
    words = words_of(f"硝 {part}{after}", 1_000)
    whole, starts = needed_words(terms_of(part))
    assert set(whole) <= set(words)
    assert all(any(word.startswith(start) for word in words) for start in starts)


def test_paths_artifacts_runs_and_digests_lead_to_their_turns(project, work):
    odd = os.fsdecode(b"caf\xe9.txt")
    write_files(work, {"data/lakes.csv": "1", odd: "odd"})
    with project.start_run("analyst", run_id="survey-1", workspace=work) as run:
        for number, content in enumerate([None, fresh := uuid.uuid4().hex, "second"]):
            with run.turn("go") as turn:
                if content:
                    write_files(work, {"out/trend.png": content})
                if number == 2:
                    turn.declare_artifact("out/trend.png")
    assert [(hit.turn, hit.text) for hit in project.search("data/lak")] == [(0, "data/lakes.csv")]
    assert [hit.text for hit in project.search("caf")] == [odd]
    assert where(project, "trend.png") == [("artifact", "survey-1", 2), ("path", "survey-1", 1)]
    assert where(project, "trend.png", kind="path") == [("path", "survey-1", 1)]
    assert where(project, "surv") == [("run", "survey-1", None)]
    turns, file = project.log("survey-1"), project.put(fresh, pool="data")
    for digits, turn in ((turns[2].step.hex[:10], 2), (turns[1].workspace.digest, 1), (file.hex[:12].upper(), 1)):
        assert where(project, digits) == [("digest", "survey-1", turn)]
    loose = project.put(uuid.uuid4().hex)
    assert [(hit.run, hit.ref.digest) for hit in project.search(loose.hex[:9])] == [(None, loose.digest)]


def test_system_prompts_are_searched_and_images_are_not(local):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJDREVG"}}
    with local.start_run("analyst", run_id="r") as run:
        for _ in range(2):
            content = [{"type": "text", "text": "caption"}, image, {"type": "image", "data": "Ab3/" * 99}]
            content += [{"type": "paper", "text": "GATTACA" * 99, "doi": "10.1000/xyz"}]
            with run.turn({"system": "Be rigorous.", "messages": [{"role": "user", "content": content}]}):
                pass
    assert where(local, "rigorous") == where(local, "caption") == [("message", "r", 0)]
    assert where(local, "gattaca 10.1000/xyz") == [("message", "r", 0)]
    assert where(local, "QUJDREVG") == where(local, "Ab3") == []


def test_words_far_apart_in_a_very_long_text_are_found_together(project):
    talk(project, "r", ("ok", "alpha " + " ".join(f"w{n}" for n in range(150_000)) + " omega"))
    assert where(project, "alpha omega w77777") == where(project, "w1") == [("result", "r", 0)]
    assert where(project, "alpha omega zeta") == []


def test_pages_give_every_hit_once(remote, http):
    for name in "abc":
        talk(remote, name, "shared fact", f"fact of {name}", ("x", f"fact {name}"))
    everything, paged, cursor = where(remote, "fact"), [], {}
    while cursor is not None:
        page = http.get("search", params={"q": "fact", "limit": 2, **cursor}).json()
        paged += [(hit["kind"], hit["run"], hit["turn"]) for hit in page["results"]]
        cursor = page["next"] and {"cursor": page["next"]}
    assert paged == everything and len(set(everything)) == 9
    assert where(remote, "fact", limit=4) == everything[:4]
    assert http.get("search", params={"q": "fact", "cursor": "x"}).json()["code"] == "INVALID_REQUEST"


def test_commits_index_nothing_and_a_search_says_how_far_behind_it_is(local, orm, visit, monkeypatch):
    talk(local, "r", *(f"finding {n}" for n in range(5)))
    assert not Text.objects.exists()
    monkeypatch.setattr(finding, "CATCH_UP_SECONDS", 0)
    assert "Still indexing: 4 turns to go" in visit("search/", q="finding")
    left = []
    assert len(local.search("finding", on_indexing=left.append)) == 5
    assert left == [3, 2, 1]
    talk(local, "s", "one", "two")
    assert [indexing.index_some(0), indexing.index_some(0)] == [True, False]


def test_deleting_a_run_removes_only_the_text_that_nothing_else_has(local, orm):
    talk(local, "r", "common ground", "inherited words", "private secret")
    talk(local, "other", "common ground")
    with local.fork("r", 1, fork_id="fork") as fork:
        chat_turn(fork, fork.messages, "own words")
    assert where(local, "inherited") == [("message", "r", 1)]
    local.delete_run("r")
    assert where(local, "inherited") == [("message", "fork", 1)]
    assert sorted(where(local, "common")) == [("message", "fork", 0), ("message", "other", 0)]
    assert where(local, "secret") == []
    assert not sql.query("SELECT 1 FROM search_words WHERE words LIKE %s", "%secret%")
    assert not fulltext.candidates([orm.pk], ["message"], ["secret"], [], up_to=fulltext.LAST_TEXT, limit=1)


def test_projects_share_nothing_and_deleting_one_leaves_none_of_its_text(local, orm, visit):
    theirs = Project.objects.create(name="theirs")
    other = sd.connect(local.data_dir, project="theirs")
    talk(local, "mine", "same words"), talk(other, "covert", "same words", "classified")
    assert where(other, "classified") == [("message", "covert", 1)]
    for query in ("classified", "covert", other.get_run("covert").head.hex[:12]):
        assert where(local, query) == []
    assert "covert@0" in visit("/admin/search/", q="same") and "covert@0" not in visit("search/", q="same")
    member = visit("/admin/search/", client=logged_in("reader"), q="same")
    assert "mine@0" in member and "covert" not in member
    assert "Nothing holds" in visit("/admin/search/", client=logged_in("operator"), q="same")
    other.delete_project("theirs")
    assert not fulltext.candidates([theirs.pk], ["message"], [], [], up_to=fulltext.LAST_TEXT, limit=1)
    assert where(local, "same") == [("message", "mine", 0)] and Text.objects.count() == 2


def test_a_run_that_is_deleted_while_it_is_being_indexed_leaves_nothing(local, orm, monkeypatch):
    talk(local, "r", "fleeting")
    read = indexing._read
    monkeypatch.setattr(indexing, "_read", lambda *given: (read(*given), Run.objects.all().delete())[0])
    assert where(local, "fleeting") == [] and not Text.objects.exists()


def test_a_damaged_turn_is_reported_and_indexed_once_it_is_mended(local, orm, cli):
    talk(local, "r", ("ok", "fragile " * 1000)), talk(local, "s", "sturdy")
    path = object_path(local.data_dir, local.resolve(local.read_turn("r", 0).tool_actions[0].result.content))
    flip_byte(path)
    done = cli("search", "sturdy")
    assert "s@0" in done.stdout and "1 turn was not searched: objects are damaged" in done.stderr
    flip_byte(path)
    Unread.objects.update(tried_at=datetime(2000, 1, 1, tzinfo=UTC))
    assert where(local, "fragile") == [("result", "r", 0)] and not Unread.objects.exists()


def test_the_command_and_the_page_keep_text_as_text(local, cli, visit):
    talk(local, "r", "one", "<img src=x> \x1b[2J needle\0")
    assert [(hit["run"], hit["turn"]) for hit in cli.json("search", "img", "needle")] == [("r", 1)]
    assert "\\x1b[2J needle\\u0000" in cli("search", "needle").stdout
    assert cli.json("search", "absent") == []
    page = visit("search/", q="<img needle")
    assert "<mark>&lt;img</mark> src=x&gt;" in page and "<mark>needle</mark>\\u0000" in page


def test_a_hit_opens_its_turn_and_compare_steps_by_keyboard(remote, tab, project_name):
    record(remote, "a"), record(remote, "b", result="overflow in exp")
    tab.goto("/admin/search/")
    tab.get_by_label("Words to find").fill("overflow")
    tab.keyboard.press("Enter")
    tab.get_by_role("link", name="b@4").click()
    assert "overflow in exp" in tab.inner_text("main")
    tab.goto(f"/admin/p/{project_name}/compare/?a=a&b=b")
    assert tab.inner_text("h1") == "Compare turn 4"
    tab.keyboard.press("j")
    tab.get_by_role("heading", name="Compare turn 5").wait_for()
    assert tab.complaints == []


def test_the_original_systems_runs_are_searched_and_compared_with_their_forks(tmp_path):
    with tarfile.open(shared("vectors/store-small.tar.gz")) as archive:
        archive.extractall(tmp_path / "original")
    Cli(data_dir=tmp_path / "original")("adopt")
    project = sd.connect(tmp_path / "original")
    assert ("result", "run-main-1", 1) in where(project, "permission denied")
    with project.fork("run-main-1", 1, fork_id="fork") as fork:
        chat_turn(fork, project.read_turn("run-main-1", 2).history, "another way")
    assert where(project, "another way") == [("message", "fork", 2)]
    assert "fork" not in [hit.run for hit in project.search("permission denied")]
    found = project.diff("run-main-1", "fork")
    assert found.divergence == 2 and found.reply[0].new == "another way"
    assert not [change for change in found.model_input if len(change.path) > 1 and type(change.path[1]) is int]


_KEYS = ["role", "type", "content", "text", "tool_calls", "function", "arguments", "name", "output", "choices", "id"]
_ANY_SHAPE = st.recursive(
    st.sampled_from([None, 1.5, True, "", "{", "[1]", "tool", "text", "tool_use", "tool_result", "function_call"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=4),
    max_leaves=12,
)


def test_no_shape_of_message_stops_the_index(local, orm, scale):
    calls = [{"function": {"name": "deep", "arguments": "[" * depth + "]" * depth}} for depth in range(850, 1_000, 3)]
    shapes = [{"role": "assistant", "tool_calls": calls}]
    given(_ANY_SHAPE)(lambda shape: shapes.append(shape))()  # noqa: PLW0108
    with local.start_run("analyst", run_id="r") as run:
        for shape in [*shapes[-scale(10, 100) :], "the end"]:
            with run.turn({"messages": shapes}) as turn:
                turn.model_result(shape)
                turn.tool_result({"id": "1", "name": "tool", "args": shape}, shape)
    assert len(local.search("the end")) == 3 and not Unread.objects.exists()
