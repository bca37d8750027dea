"""Differences between texts, values, message lists and trees."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import flip_byte, object_path, write_files
from tests.support.sources import Memory
from versioning.diffs.alignment import Gap, gaps
from versioning.diffs.files import add_lines, diff_trees
from versioning.diffs.lines import diff_text
from versioning.diffs.messages import message_gaps
from versioning.diffs.values import diff_values
from versioning.payloads.reader import PayloadReader
from versioning.payloads.writer import JSON, PayloadWriter


def patched(old, new):
    result = list(old)
    for gap in reversed(gaps(old, new)):
        result[gap.old.start : gap.old.stop] = new[gap.new.start : gap.new.stop]
    return result


@given(st.lists(st.integers(0, 6), max_size=40), st.lists(st.integers(0, 6), max_size=40))
def test_gaps_turn_one_sequence_into_the_other(old, new):
    assert patched(old, new) == new


def test_a_few_edits_among_repeated_lines_stay_a_few():
    old = random.Random(1).choices("abc", k=20_000)
    new = [*old[:50], "c", *old[50:9_000], *old[9_001:19_000], "a", *old[19_000:]]
    assert sum(len(gap.old) + len(gap.new) for gap in gaps(old, new)) == 3


def test_comparisons_grow_with_the_length_even_for_unrelated_repetitive_text(scale):
    class Counted(int):
        compared = 0
        __hash__ = int.__hash__

        def __eq__(self, other):
            Counted.compared += 1
            return int.__eq__(self, other)

    size = scale(10_000, 200_000)
    old, new = ([*map(Counted, random.Random(seed).choices(range(4), k=size))] for seed in (1, 2))
    result = patched(old, new)
    assert Counted.compared < 60 * size
    assert result == new


def test_a_line_diff_has_numbers_context_and_line_endings():
    old = "".join(f"{n}\n" for n in range(1, 31))
    found = diff_text(old, old.replace("\n5\n", "\n5\r\nx\n").removesuffix("\n"))
    assert (found.added, found.removed, found.truncated) == (3, 2, False)
    assert [(line.sign, line.old, line.new, line.text) for line in found.hunks[0][2:7]] == [
        (" ", 4, 4, "4\n"),
        ("-", 5, None, "5\n"),
        ("+", None, 5, "5\r\n"),
        ("+", None, 6, "x\n"),
        (" ", 6, 7, "6\n"),
    ]
    assert [line.text for line in found.hunks[1]] == ["27\n", "28\n", "29\n", "30\n", "30"]


def test_a_long_diff_shows_both_sides_and_says_that_it_was_cut():
    found = diff_text("a\n" * 500, "b\n" * 600, limit=10)
    assert (found.added, found.removed, found.truncated) == (600, 500, True)
    assert "".join(line.sign for line in found.hunks[0]) == "-----+++++"


def test_a_very_long_line_shows_where_it_differs():
    [[removed, added]] = diff_text("x" * 50_000 + "old" + "y" * 50_000, "x" * 50_000 + "new" + "y" * 50_000).hunks
    assert "xoldy" in removed.text and "xnewy" in added.text and len(added.text) < 2_100


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (1, True), (0.0, -0.0), (2**53, 2**53 + 1), (None, 0), ([], {})])
def test_values_that_python_calls_equal_or_rounds_still_differ(old, new):
    [change] = diff_values({"a": [0, {"b c": old}]}, {"a": [0, {"b c": new}]})
    assert (change.label, change.kind, repr(change.old), repr(change.new)) == (
        'a[1]["b c"]',
        "changed",
        repr(old),
        repr(new),
    )


def test_value_changes_name_only_what_changed():
    old = {"p": float("nan"), "steps": ["a", "b", "c"], "gone": None, "order": {"x": 1, "y": 2}}
    new = {"p": float("nan"), "steps": ["z", "a", "b", "c"], "order": {"y": 2, "x": 1}, "fresh": None}
    assert [(change.label, change.kind) for change in diff_values(old, new)] == [
        ("steps[0]", "added"),
        ("gone", "removed"),
        ("order", "reordered"),
        ("fresh", "added"),
    ]


@pytest.mark.parametrize("inline", [False, True])
def test_equal_messages_are_not_read(inline):
    source = Memory()
    writer = PayloadWriter(source.add)
    messages = [{"content": f"{n} " * 200, "role": "user"} for n in range(101)]
    old = messages[:100] if inline else writer.track_list(messages[:100], "old").root
    found = message_gaps(PayloadReader(source), old, writer.track_list(messages[1:], "new").root)
    assert found == [Gap(old=range(1), new=range(0)), Gap(old=range(100, 100), new=range(99, 100))]
    assert not any(ref.media_type == JSON for ref in source.read)


def test_a_tree_diff_has_lines_for_text_and_notes_for_the_rest(local, work):
    old = local.snapshot(write_files(work, {"a/t.txt": "1\n2\n", "bin": b"\0a", "gone": "x\n", "hurt": "1", "s": "s"}))
    (work / "gone").unlink()
    (work / "link").symlink_to("s")
    (work / "s").chmod(0o755)
    new = local.snapshot(write_files(work, {"a/t.txt": "1\n3\n", "bin": b"\0b", "hurt": "2"}))
    found = {change.path: change for change in diff_trees(local.backend, old, new)}
    flip_byte(object_path(local.data_dir, found["hurt"].new.content))
    add_lines(local.backend, found.values())
    assert list(found) == ["a/t.txt", "bin", "gone", "hurt", "link", "s"]
    assert [line.sign + line.text for line in found["a/t.txt"].text.hunks[0]] == [" 1\n", "-2\n", "+3\n"]
    assert (found["bin"].note, found["gone"].kind, found["link"].new.target) == ("Binary.", "removed", "s")
    assert found["hurt"].new.content.digest in found["hurt"].note
    assert found["s"].new.executable and not found["s"].old.executable
