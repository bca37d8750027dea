"""Home, the list of runs, a run's timeline and its turns."""

import html
import re
import tarfile
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.browsing import PIXEL, logged_in, text_of
from tests.support.helpers import chat_turn, flip_byte, object_path, shared, stored_files


def listed(page):
    return re.findall(r'name="run" value="([^"]*)"', page)


def user(text):
    return {"role": "user", "content": text}


def one_turn(local, request, reply="ok", results=()):
    with local.start_run(agent="a") as run, run.turn(request) as turn:
        turn.model_result(reply)
        for call, content, is_error in results:
            turn.tool_result(call, content, is_error=is_error)
    return f"runs/{run.id}/turns/0/"


def test_an_empty_store_shows_lines_that_record_a_first_run(visit, local, monkeypatch):
    sample = re.search(r'<pre class="code">(.*?)</pre>', visit("/admin/"), re.DOTALL)[1]
    monkeypatch.setattr("sciencediscovery.connect", lambda *_, **__: local)
    exec(html.unescape(re.sub(r"<[^>]*>", "", sample)), {"TOKEN": ""})
    assert re.search(r"Recent runs.*completed analyst", text_of(visit("/admin/")))


def test_runs_are_filtered_and_sorted_also_by_a_score(visit, local):
    for name, agent, turns, score in [("one", "x", 2, 0.5), ("two", "y", 1, None), ("three", "x", 3, 0.25)]:
        with local.start_run(agent=agent, run_id=name, behavior={"model": f"m-{agent}"}) as run:
            for _ in range(turns):
                chat_turn(run, [user("hi")])
        if score:
            local.evaluate(name, "accuracy", score, evaluator="checker")
    assert listed(visit("runs/")) == listed(visit("runs/", sort="nonsense", page="x")) == ["three", "two", "one"]
    assert listed(visit("runs/", agent="x", sort="turns")) == ["one", "three"]
    assert listed(visit("runs/", model="m-y")) == listed(visit("runs/", q="TW")) == ["two"]
    assert listed(visit("runs/", sort="-tokens")) == ["three", "one", "two"]
    assert listed(visit("runs/", sort="-score:accuracy")) == ["one", "three", "two"]
    assert listed(visit("runs/", sort="score:accuracy")) == ["three", "one", "two"]
    assert listed(visit("runs/?status=failed")) == []
    assert "INVALID_REQUEST" in visit("runs/", 400, q="a\0")


def test_runs_are_sorted_by_duration(visit, local, orm):
    for name, seconds in [("middle", 61), ("long", 90_000), ("short", 0.5)]:
        local.start_run(agent="a", run_id=name).finish()
        start = datetime(2026, 1, 1, tzinfo=UTC)
        orm.run_set.filter(name=name).update(started_at=start, updated_at=start + timedelta(seconds=seconds))
    page = visit("runs/", sort="duration")
    assert listed(page) == ["short", "middle", "long"]
    assert re.search("500 ms.*1 min 1 s.*25 h 0 min", text_of(page))


def test_the_timeline_marks_what_happened_and_shows_an_uncommitted_last_turn(visit, local, work):
    messages = [user("go")]
    with pytest.raises(TimeoutError), local.start_run(agent="a", run_id="r", workspace=work) as run:  # noqa: PT012
        chat_turn(run, messages, "first words", result="fine")
        with run.turn({"messages": messages[1:]}) as turn:
            turn.retry(error=ConnectionError("rate limited"))
            turn.model_result("second words")
            turn.tool_result({"id": "c", "name": "fit", "args": {}}, "no convergence", is_error=True)
            (work / "out.txt").write_text("x")
            with run.subagent("checker") as child:
                chat_turn(child, [user("check")])
        with run.turn({"messages": [user("never answered")]}):
            raise TimeoutError("the model hung")
    local.evaluate("r", "novelty", 0.75, evaluator="judge", turn=1)
    timeline = text_of(visit("runs/r/"))
    assert "fit 1 tool error retried: 2 attempts compacted: 1 dropped 1 subagent novelty 0.75 1 added" in timeline
    assert "TimeoutError: the model hung failed attemptnot committed" in timeline
    assert "first words" not in text_of(visit("runs/r/", only="errors"))
    assert "ConnectionError: rate limited" in text_of(visit("runs/r/turns/1/", attempt=0))
    assert "no convergence" in text_of(visit("runs/r/turns/1/", attempt=1))
    assert re.search("the model hung.*never answered", text_of(visit("runs/r/turns/2/")))
    assert "TURN_NOT_FOUND" in visit("runs/r/turns/3/", 404)


def test_a_fork_shows_its_family_and_the_turns_that_it_inherits(visit, local):
    with local.start_run(agent="a", run_id="trunk") as run:
        for said in ("alpha", "beta"):
            chat_turn(run, [user("go")], said)
    with local.fork("trunk", 0) as fork:
        chat_turn(fork, fork.messages, "delta")
    timeline = text_of(visit(f"runs/{fork.id}/"))
    assert re.search(f"alpha inherited.*delta.*Forks trunk.*└ {fork.id}after turn 0", timeline)
    assert "beta" not in timeline
    assert "forked from trunk after turn 0" in text_of(visit("runs/"))
    assert "inherited from trunk" in text_of(visit(f"runs/{fork.id}/turns/0/"))


@pytest.mark.parametrize("clock", ["equal", "missing", "backward"])
def test_order_follows_the_parent_chain_whatever_the_timestamps(visit, local, monkeypatch, clock):
    moments = (f"2026-01-01T00:00:{second:02}+00:00" for second in range(59, 0, -1))
    now = {"equal": lambda: "2026-01-01T00:00:00+00:00", "missing": lambda: None, "backward": lambda: next(moments)}
    monkeypatch.setattr("sciencediscovery.recording.recorder.now", now[clock])
    with local.start_run(agent="a", run_id="r") as run:
        for said in ("said-c", "said-a", "said-b"):
            chat_turn(run, [user("go")], said)
    page = visit("runs/r/")
    assert re.findall("said-.", page) == ["said-c", "said-a", "said-b"]
    assert not re.search(r"-\d[\d.]* m?s|v--", page)
    assert re.findall(r'turns/(\d)/" rel="(prev|next)"', visit("runs/r/turns/1/")) == [("0", "prev"), ("2", "next")]


CALL = {"id": "c1", "name": "measure", "args": {"well": "A3"}}
ARGUMENTS = {"name": "measure", "arguments": '{"well": "A3"}'}
DIALECTS = {
    "chat": (
        {"messages": [user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}])]},
        {
            "choices": [
                {
                    "message": {
                        "role": "assistant",
                        "reasoning_content": "pondering",
                        "content": "Measuring.",
                        "tool_calls": [{"id": "c1", "type": "function", "function": ARGUMENTS}],
                    }
                }
            ]
        },
    ),
    "responses": (
        {"input": [user([{"type": "input_image", "image_url": f"data:image/png;base64,{PIXEL}"}])]},
        {
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "pondering"}]},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Measuring."}]},
                {"type": "function_call", "call_id": "c1", **ARGUMENTS},
            ]
        },
    ),
    "anthropic": (
        {
            "messages": [
                user([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}])
            ]
        },
        {
            "stop_reason": "tool_use",
            "content": [
                {"type": "thinking", "thinking": "pondering"},
                {"type": "text", "text": "Measuring."},
                {"type": "tool_use", "id": "c1", "name": "measure", "input": {"well": "A3"}},
            ],
        },
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_reads_as_the_same_conversation(visit, local, dialect):
    page = visit(one_turn(local, *DIALECTS[dialect], [(CALL, "0.42 OD", False)]))
    assert f'<img class="picture" src="data:image/png;base64,{PIXEL}"' in page
    assert 'Reasoning ponderingMeasuring. measure c1well"A3"Result 0.42 OD' in text_of(page)


def test_scientific_values_and_odd_characters_are_shown_exactly(visit, local):
    values = {"p": float("nan"), "lr": float("inf"), "z": -0.0, "one": 1.0, "big": [2**53, 2**53 + 1, 2**64 + 1]}
    results = [(CALL, values, False), (CALL | {"id": "c2"}, "a\0b \u202e", False)]
    url = one_turn(local, {"messages": [user("half \ud83d pair") | {"odd_field": 7}]}, "reply\0", results)
    shown = text_of(visit(url))
    assert '"p": NaN, "lr": Infinity, "z": -0.0, "one": 1.0' in shown
    assert "[9007199254740992, 9007199254740993, 18446744073709551617]" in shown
    assert all(escape in shown for escape in (r"a\u0000b \u202e", r"half \ud83d pair", r"reply\u0000"))
    assert '"odd_field": 7' in text_of(visit(url + "input/"))


def test_long_text_is_cut_until_all_is_asked_for(visit, local):
    url = one_turn(local, "a plain prompt", results=[(CALL, "x" * 30_000 + "the end", False)])
    assert "the end" not in visit(url) and "only the beginning" in visit(url) and "a plain prompt" in visit(url)
    assert "the end" in visit(url, whole="")


_KEYS = st.sampled_from(
    [
        "role",
        "content",
        "type",
        "text",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "id",
        "call_id",
        "output",
        "input",
        "image_url",
        "source",
        "url",
        "data",
        "summary",
        "thinking",
        "messages",
        "tools",
        "choices",
        "message",
        "parts",
    ]
)
_LEAVES = st.sampled_from(
    [None, 1, True, "", "<i>", "user", "tool", "image", "image_url", "tool_use", "tool_result", "reasoning", "thinking"]
)
_SHAPES = st.recursive(_LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=5))


@settings(max_examples=150)
@given(_SHAPES, _SHAPES)
def test_a_message_of_any_shape_renders_as_text(shape, content):
    from sciencediscovery.web.rendering.conversation import Conversation

    for message in (shape, {"role": "assistant", "content": [shape, content], "tool_calls": [shape]}):
        assert "<i>" not in Conversation("default").message(message) + Conversation("default").exchange([message], [])


def marks(page):
    return [(mark, html.unescape(gist)) for mark, gist in re.findall(r'is-(\w+)".*?class="gist">(.*?)<', page)]


def test_the_input_shows_what_was_added_and_dropped_in_place(visit, local):
    old = [user(f"m{number}") for number in range(50)]
    with local.start_run(agent="a", run_id="r") as run:
        for temperature, messages in enumerate([old, [old[0], user("summary"), *old[3:], user("new")]]):
            with run.turn({"messages": messages, "temperature": temperature}):
                pass
    first = visit("runs/r/turns/1/input/", page=1)
    assert marks(first)[:5] == [
        ("kept", "m0"),
        ("dropped", "m1"),
        ("dropped", "m2"),
        ("added", "summary"),
        ("kept", "m3"),
    ]
    assert re.search("request changed.*temperature.*50 messages 2 added 2 dropped", text_of(first))
    assert marks(visit("runs/r/turns/1/input/"))[-2:] == [("kept", "m49"), ("added", "new")]
    assert 'id="m25"' in visit("runs/r/turns/1/input/", at=25)


def test_a_late_turn_costs_no_more_queries_and_few_more_reads_than_an_early_one(visit, local, monkeypatch, scale):
    from cas.local.store import LocalStore

    count = scale(600, 4_000)
    messages = [user(f"{number} " + "x" * 300) for number in range(count)]
    with local.start_run(agent="a", run_id="r") as run:
        for length in (6, 8, count - 2, count, count):
            with run.turn({"messages": messages[:length]}):
                pass
    reads, fetch = [], LocalStore.fetch
    monkeypatch.setattr(LocalStore, "fetch", lambda store, refs: reads.extend(refs) or fetch(store, refs))
    costs = []
    for number in (1, 3):
        reads.clear()
        with CaptureQueriesContext(connection) as queries:
            assert "2 added" in visit(f"runs/r/turns/{number}/")
        costs.append((len(queries), len(reads)))
    assert costs[1][0] == costs[0][0] and 0 < costs[1][1] < costs[0][1] + 50


def test_any_one_damaged_object_leaves_the_rest_of_the_turn(visit, local, work, data_dir):
    with local.start_run(agent="a", run_id="r", workspace=work) as run:
        chat_turn(run, messages := [user("q" * 300)], "s" * 300, result="r" * 300)
        with run.turn({"messages": messages}) as turn:
            turn.model_result("t" * 300)
            turn.state["plan"] = "p" * 300
            (work / "a.txt").write_text("file")
    hit = 0
    for path in stored_files(data_dir):
        flip_byte(path)
        page = visit("runs/r/turns/1/")
        visit("runs/r/turns/1/input/")
        hit += "OBJECT_DAMAGED" in page
        assert "sciencediscovery fork r@1" in page
        flip_byte(path)
    assert hit > 10


def test_a_missing_message_is_shown_in_its_place_and_reported(visit, local, data_dir):
    from cas.models import CorruptionReport

    url = one_turn(local, {"messages": [user("before"), user("lost " * 100), user("after")]})
    next(path for path in stored_files(data_dir) if b"lost lost" in path.read_bytes()).unlink()
    assert re.search("before.*OBJECT_MISSING.*after", text_of(visit(url + "input/")))
    assert CorruptionReport.objects.count() == 1
    assert "Known damage1 object" in text_of(visit("/admin/"))


def test_every_turn_of_the_original_system_renders(tmp_path):
    from sciencediscovery.store.opening import Store
    from tests.support.harness import Cli

    with tarfile.open(shared("vectors/store-small.tar.gz")) as archive:
        archive.extractall(tmp_path)
    data_dir = next(tmp_path.glob("**/versioning")).parent
    Cli(data_dir=data_dir)("adopt")
    with Store(data_dir).connected():
        from versioning.models import Turn

        client, shown = logged_in(), ""
        for run, number in Turn.objects.values_list("run__name", "turn"):
            for url in (f"runs/{run}/", f"runs/{run}/turns/{number}/", f"runs/{run}/turns/{number}/input/"):
                response = client.get(f"/admin/p/default/{url}")
                assert response.status_code == 200 and "fault" not in re.findall(r'class="[^"]*(fault)', response.text)
                shown += text_of(response.text)
    assert "It was not executable; fixing that." in shown and "25 input.csv" in shown and "dropped" in shown


def test_records_link_their_references_and_a_closure_counts_by_kind_and_pool(visit, local, data_dir):
    leaves = [local.put(b"%03d" % number, pool="data") for number in range(3)]
    inner = local.put_record("Inner", {"files": leaves})
    outer = local.put_record("<b>Outer", {"inner": inner, "digest": "trypsin"})
    url = f"objects/agent-state/{outer.digest}/"
    page = visit(url)
    assert f'href="/admin/p/default/objects/agent-state/{inner.digest}/"' in page and "<b>Outer" not in page
    assert '"digest": "trypsin"' in text_of(page) and '"schemaVersion":1' in text_of(visit(url, raw=""))
    closure = text_of(visit(url + "closure/"))
    assert "Pool data3 objects, 9 B" in closure and "Inneragent-state1" in closure
    flip_byte(object_path(data_dir, inner))
    assert re.search("OBJECT_DAMAGED.*Outeragent-state1", text_of(visit(url + "closure/")))
    assert "OBJECT_DAMAGED" in visit(f"objects/agent-state/{inner.digest}/")


def test_a_large_closure_is_counted_when_asked(visit, local, work):
    for number in range(500):
        (work / str(number)).write_text(str(number))
    url = f"objects/agent-state/{local.snapshot(work).digest}/closure/"
    assert "At least 399 objects" in text_of(visit(url))
    assert re.search("Pool data500 objects.*501 to 501 of 501", text_of(visit(url, all="", page=11)))


def test_a_ref_shows_its_history_newest_first(visit, local):
    with local.start_run(agent="a", run_id="50%") as run:
        steps = [chat_turn(run, [user("go")]).step.hex[:12] for _ in range(3)]
    [url] = re.findall(r'href="([^"]*head/)"', visit("refs/", prefix="trajectories/"))
    assert re.findall(r">([0-9a-f]{12})<", visit(url)) == steps[::-1]
    assert "REF_NOT_FOUND" in visit("refs/none/", 404)
