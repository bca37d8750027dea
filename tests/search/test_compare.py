"""Comparing runs, turns and objects, through every interface."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.browsing import logged_in
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, write_files
from tests.support.scripted_runs import fresh, record
from tests.support.sources import Memory
from versioning.diffs.lists import Lists
from versioning.payloads.reader import PayloadReader
from versioning.payloads.writer import PayloadWriter


def changed(found):
    parts = ("behavior", "model_input", "reply", "tool_results", "state")
    return {part: [change.label for change in getattr(found, part)] for part in parts if getattr(found, part)}


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_separate_runs_equal_through_turn_3_open_at_turn_4(project, dialect):
    found = project.diff(record(project, "a", dialect=dialect), record(project, "b", dialect=dialect, result="other"))
    assert (found.divergence, found.a.target, found.b.target) == (4, "a@4", "b@4")
    assert changed(found) == {"tool_results": ["[0].content"]}
    assert project.diff("a", record(project, "again", dialect=dialect)).divergence is None


def test_a_fork_opens_where_it_differs_and_not_where_it_left(project):
    messages = [{"role": "user", "content": "go"}]
    with project.start_run("analyst", run_id="origin", behavior={"model": "m"}) as run:
        for number in range(6):
            chat_turn(run, messages, f"step {number}")
    with project.fork("origin", 1, fork_id="fork", behavior={"model": "n"}) as fork:
        messages = fork.messages
        for said in ("step 2", "step 3", "other"):
            chat_turn(fork, messages, said)
    found = project.diff("origin", "fork")
    assert (found.divergence, changed(found)) == (4, {"behavior": ["model"], "reply": ["content"]})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"said": "no"}, {"reply": ["content"]}),
        ({"state": 4.0}, {"state": ["n"]}),
        ({"temperature": 1}, {"model_input": ["temperature"]}),
        ({"args": {"id": 9}}, {"reply": ["tool_calls[0].function.arguments.id"], "tool_results": ["[0].args.id"]}),
        ({"edit": lambda messages: messages[0].update(content="Plot.")}, {"model_input": ["messages[0].content"]}),
        ({"edit": lambda messages: messages.append({"content": "Hurry."})}, {"model_input": ["messages[9]"]}),
        ({"edit": lambda messages: messages.pop(3)}, {"model_input": ["messages[3]"]}),
    ],
)
def test_any_one_part_is_a_divergence_with_or_without_the_index(local, change, expected):
    record(local, "a"), record(local, "b", **change), record(local, "c", **change)
    cold = local.diff("a", "b")
    local.search("step")
    for found in (cold, local.diff("a", "c")):
        assert (found.divergence, changed(found)) == (4, expected)


def test_turns_are_compared_as_named_and_a_shorter_run_diverges_where_it_ends(local):
    record(local, "a"), record(local, "b", said="no"), record(local, "short", turns=3), record(local, "none", turns=0)
    later = local.diff("a@5", "b@5")
    assert (later.divergence, changed(later)) == (4, {"model_input": ["messages[9].content"]})
    assert changed(local.diff("a@2", "b@2")) == {}
    assert changed(local.diff("a@1", "a@2"))["model_input"] == ["messages[3]", "messages[4]"]
    short = local.diff("short", "a")
    assert (short.divergence, short.a.turn, short.b.turn, changed(short)) == (3, None, 3, {"state": ["n"]})
    assert short.verdict == "The runs are equal through turn 2. Run short has no turn 3."
    assert local.diff("none", "a").divergence == 0
    assert local.diff("a", "a").verdict == "No differences."


def test_files_scores_and_odd_values_come_through_exactly(project, tmp_path):
    record(project, "a", workspace=tmp_path / "a")
    record(project, "b", workspace=tmp_path / "b", file=b"a\n\xff\n", state=["\0\ud800", 2**64 + 1, float("inf")])
    project.evaluate("a", "accuracy", 0.5), project.evaluate("b", "accuracy", 0.75)
    project.evaluate("b", "style", 1, turn=4), project.evaluate("b", "style", 2, turn=5)
    found = project.diff("a", "b")
    [file] = found.files
    assert [line.sign + line.text for line in file.text.hunks[0]] == [" a\n", "-4\n", "+\udcff\n"]
    assert (file.path, found.files_at_end) == ("out/fit.txt", [])
    assert found.state[0].new == ["\0\ud800", 2**64 + 1, float("inf")]
    assert [(s.name, s.of, s.a, s.b) for s in found.scores] == [
        ("accuracy", "run", 0.5, 0.75),
        ("style", "turn", None, 1),
    ]
    assert [len(project.diff("a", "b", path=path).files) for path in ("out/", "./out/fit.txt", "ou")] == [1, 1, 0]


def test_snapshots_records_and_bytes_can_be_compared(project, work):
    trees = [project.snapshot(write_files(work, {"f": text})) for text in ("1\n", "2\n")]
    assert [(change.path, change.text.added) for change in project.diff(*trees).files] == [("f", 1)]
    notes = [project.put_record("Note", {"n": number}) for number in (1, 2)]
    assert [change.label for change in project.diff(*notes).record] == ["value.n"]
    assert project.diff(project.put("x\n"), project.put("y\nz\n")).content.text.added == 2
    with refused("NOT_COMPARABLE"):
        project.diff(notes[0], project.put("x\n"))
    with refused("TARGET_NOT_FOUND", "nowhere"):
        project.diff(trees[0], "nowhere")


def test_another_projects_run_is_as_absent_as_none(remote, server, http):
    record(server.connect(fresh()), "theirs", turns=1), record(remote, "ours", turns=1)
    assert http.get("diff", params={"a": "ours", "b": "theirs"}).json()["code"] == "TARGET_NOT_FOUND"
    assert http.get("diff", params={"a": "ours", "b": "ours@0"}).json()["divergence"] is None


def test_the_command_prints_a_diff_and_exits_1_only_for_damage(local, cli, tmp_path):
    record(local, "a", workspace=tmp_path / "a"), record(local, "b", workspace=tmp_path / "b", file="a\n\x1b[2J\n")
    text = cli("diff", "a", "b").stdout
    assert "first differ at turn 4" in text and "changed out/fit.txt\n@@ -1,2 +1,2 @@\n a\n-4\n+\\x1b[2J" in text
    assert cli.json("diff", "a", "b")["divergence"] == 4
    flip_byte(object_path(local.data_dir, local.diff("a", "b").files[0].new.content))
    assert "OBJECT_DAMAGED" in cli("diff", "a", "b", status=1).stderr


def test_the_page_opens_at_the_divergence_with_images_and_text_kept_as_text(local, visit, tmp_path):
    for name, change in (("a", {}), ("b", {"said": "<script>x</script>\0", "file": "a\n<b>4\n"})):
        record(local, name, workspace=tmp_path / name, **change)
    for query in ({"a": "a", "b": "b"}, {"run": ["a", "b"]}):
        page = visit("compare/", **query)
        assert "Compare turn 4" in page and "&lt;script&gt;x&lt;/script&gt;\\u0000" in page and "<script>x" not in page
        assert '<td class="added">' in page and "<b>4" not in page
    trees = [local.snapshot(write_files(tmp_path / "w", {"f.png": b"\x89PNG\0" + end})) for end in (b"1", b"2")]
    assert visit("compare/", a=trees[0].digest, b=trees[1].digest).count("<figure") == 2
    assert "TARGET_NOT_FOUND" in visit("compare/", status=404, a="a", b="nowhere")
    assert "tick two" in visit("compare/")
    from cas.models import Project

    visit("compare/", status=404, client=logged_in("reader", Project.objects.create(name="other").name), a="a", b="b")


def test_a_damaged_part_shows_in_place_and_the_rest_is_compared(local, visit):
    record(local, "a"), record(local, "b", result="long " * 1000, state="other")
    flip_byte(object_path(local.data_dir, local.resolve(local.read_turn("b", 4).tool_actions[0].result.content)))
    found = local.diff("a", "b")
    assert (found.divergence, changed(found)) == (4, {"state": ["n"]})
    assert [(fault.part, fault.code) for fault in found.faults] == [("tool_results", "OBJECT_DAMAGED")]
    page = visit("compare/", a="a", b="b")
    assert "OBJECT_DAMAGED" in page and 'id="state"' in page


@given(
    st.lists(st.integers(0, 30), max_size=60), st.lists(st.integers(0, 30), max_size=9), st.integers(0, 60), st.data()
)
def test_stretches_turn_one_stored_list_into_the_other(old, added, start, data):
    old, added = ([str(n) * (n % 3 * 200 + 1) for n in side] for side in (old, added))
    new = old[:start] + added + old[start + data.draw(st.integers(0, 9)) :]
    source = Memory()
    writer, reader, lists = PayloadWriter(source.add), PayloadReader(source), Lists(source)
    slots = [writer.track_list(side, name).root for name, side in (("old", old), ("new", new))]
    for at, removed, items in reversed(lists.stretches(*slots)):
        old[at : at + removed] = reader.load_many(items)
    assert old == new
    assert reader.load_many(lists.items(slots[1], start)) == new[start:]
    assert reader.load_many(lists.items(slots[1], start, start + len(added))) == new[start : start + len(added)]


def test_the_end_of_a_long_list_is_compared_without_reading_the_rest():
    source, messages = Memory(), [f"{n} " * 200 for n in range(4_000)]
    writer = PayloadWriter(source.add)
    old, new = (writer.track_list(messages[:end], "history").root for end in (-2, None))
    [(start, removed, added)] = Lists(source).stretches(old, new)
    assert (start, removed, len(added)) == (3_998, 0, 2)
    assert len(source.read) < 40
