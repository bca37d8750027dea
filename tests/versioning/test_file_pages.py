"""Folders, previews, downloads and a file's history."""

import html
import json
import os
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas.blobs import blob_of
from sciencediscovery.web.rendering.tables import read_table
from tests.support.browsing import PIXEL, text_of
from tests.support.helpers import chat_turn, flip_byte, object_path, write_files
from versioning.trees.nodes import Directory, File, encode_name, encode_tree


@pytest.fixture
def opened(visit, local, work):
    def open_file(name, content, **query):
        return visit(f"files/{local.snapshot(write_files(work, {name: content})).digest}/{name}", **query)

    return open_file


def entries(page):
    return [(url, html.unescape(name)) for url, name in re.findall(r'href="([^"]*)" data-row>([^<]*)<', page)]


def cells(page):
    return [
        re.findall(r"<t[hd]>(.*?)</t[hd]>", row, re.DOTALL) for row in re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    ]


def test_every_name_can_be_opened_and_downloaded(visit, local, work):
    names = [b"caf\xe9", "caf\u00e9".encode(), "cafe\u0301".encode(), b"<b>x", b"%E9", b"a?b#c", b"line\nbreak", b'"\\']
    for number, name in enumerate(names):
        (work / "in" / os.fsdecode(name)).parent.mkdir(exist_ok=True)
        (work / "in" / os.fsdecode(name)).write_text(f"content {number}")
    (work / "link").symlink_to(os.fsdecode(b"\xff-target"))
    root = f"files/{local.snapshot(work).digest}/"
    assert r"A symbolic link to \xff-target" in text_of(visit(root + "link"))
    found = []
    for url, _name in entries(listing := visit(root + "in")):
        download = re.search(r'href="([^"]*/download[^"]*)"', page := visit(url))[1]
        response = visit.client.get(html.unescape(download))
        assert response["Content-Disposition"].startswith("attachment") and "<b>x" not in page + listing
        found.append(response.getvalue().decode())
        assert found[-1] in page
    assert sorted(found) == [f"content {number}" for number in range(len(names))]
    assert "PATH_NOT_FOUND" in visit(root + "in/absent", 404)


def test_a_huge_folder_is_paged_and_can_be_entered_by_name(visit, local, orm, scale):
    from versioning.admission import writing

    count, content = scale(2_000, 100_000), local.put(b"same", pool="data")
    tree = encode_tree({(name := b"f%06d" % number): File(encode_name(name), content, 0) for number in range(count)})
    with writing(orm, [tree]):
        pass
    url = f"files/{tree.ref.digest}/"
    assert [name for _, name in entries(visit(url))] == [f"f{number:06}" for number in range(50)]
    assert entries(visit(url, page=count))[-1][1] == f"f{count - 1:06}"
    assert "f001234" in dict(entries(visit(url, **{"from": "f001234"}))).values()
    assert "same" in visit(url + "f001234")


_TREES = st.recursive(
    st.sampled_from([b"x", b"y", {}]), lambda inner: st.dictionaries(st.sampled_from([b"a", b"b", b"c"]), inner)
)


@given(_TREES, _TREES)
def test_wide_trees_differ_as_narrow_ones_do(old, new):
    from unittest.mock import patch

    from versioning.diffs.files import diff_trees

    stored = {}

    def entry(name, value):
        if isinstance(value, bytes):
            return File(encode_name(name), blob_of(value, "data").ref, 0)
        tree = encode_tree({inner: entry(inner, item) for inner, item in value.items()})
        stored[tree.ref] = tree
        return Directory(encode_name(name), tree.ref)

    source = SimpleNamespace(fetch=lambda refs: map(stored.get, refs))
    roots = [entry(b"root", {b"in": tree, b"same": b"x"}).tree for tree in (old, new)]
    with patch("versioning.trees.reader._WIDE_BYTES", len(encode_tree({}).read())):
        as_wide = diff_trees(source, *roots)
    assert as_wide == diff_trees(source, *roots)


CLEAN = 'site,µg/L,note\ninlet,2.5,"a, b"\noutlet,3.0,\n'
SAVED = {
    "clean": CLEAN.encode(),
    "marked": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode(),
    "mac": CLEAN.replace("\n", "\r").encode(),
    "unicode text": "site\tµg/L\tnote\r\ninlet\t2.5\ta, b\r\noutlet\t3.0\t\r\n".encode("utf-16"),
    "semicolons": "site;µg/L;note\ninlet;2.5;a, b\noutlet;3.0;\n".encode(),
    "declared": "sep=|\r\nsite|µg/L|note\ninlet|2.5|a, b\noutlet|3.0|".encode(),
    "empty rows": ("\n,,\n" + CLEAN.replace("\n", "\n\n") + ",,\n").encode(),
    "titled": ("Lake survey,,\n\n" + CLEAN).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_looks_the_same_however_it_was_saved(opened, way):
    assert cells(opened("T.CSV", SAVED[way])) == [
        ["site", "µg/L", "note"],
        ["inlet", "2.5", "a, b"],
        ["outlet", "3.0", ""],
    ]


def test_decimal_commas_stay_in_their_cells():
    assert read_table("a;b\n1,5;2,5\n3,5;4,5\n", 10)[1:3] == (["a", "b"], [["1,5", "2,5"], ["3,5", "4,5"]])
    assert read_table("depth\n1,5\n2,5\n", 10)[1:3] == (["depth"], [["1,5"], ["2,5"]])


def test_text_code_json_and_binary_are_shown_as_they_are(opened):
    assert '<span class="k">def</span>' in opened("a.py", "def f():\r\n    pass\r\n")
    assert r"5 \xb5g" in opened("latin.txt", b"5 \xb5g")
    assert '"a": [ 1.10, 1e999, NaN, 18446744073709551617 ]' in text_of(
        opened("v.json", '{"a":[1.10,1e999,NaN,18446744073709551617]}')
    )
    assert "{broken" in text_of(opened("b.json", "{broken"))
    assert "00 01 02" in opened("data.bin", bytes(range(256)))


def test_a_large_file_previews_its_beginning(opened):
    page = opened("big.log", "".join(f"line {number}\n" for number in range(300_000)))
    assert "line 1999" in page and "line 2000" not in page and "only the beginning" in page


def test_a_report_shows_the_figures_beside_it_and_fetches_nothing_else(visit, opened, work):
    write_files(work, {"figures/a b.png": b"picture"})
    page = opened(
        "doc/r.md", "# Title\n![fig](../figures/a%20b.png) ![far](https://example.org/x.png) <script>1</script>"
    )
    [source] = re.findall(r'<img src="([^"]*)" alt="f', page)
    response = visit.client.get(source, follow=True)
    assert (response.getvalue(), response["Content-Type"]) == (b"picture", "image/png")
    assert "<h1>Title</h1>" in page and "<script>1" not in page and "[image: far" in page


def test_a_notebook_shows_its_cells_and_outputs(opened):
    outputs = [
        {"output_type": "stream", "text": ["mean 2.5\n"]},
        {"output_type": "display_data", "data": {"image/png": PIXEL}},
        {"output_type": "execute_result", "data": {"text/html": "<script>1</script>", "text/plain": "a frame"}},
        {"output_type": "error", "traceback": ["\x1b[31mValueError\x1b[0m: bad"]},
    ]
    notebook = [
        {"cell_type": "markdown", "source": ["# Study"]},
        {"cell_type": "code", "source": "x = 1", "outputs": outputs},
    ]
    page = opened("n.ipynb", json.dumps({"cells": notebook}))
    assert "Study x = 1 mean 2.5 a frame ValueError: bad" in text_of(page) and PIXEL in page


@pytest.mark.parametrize("name", ["a.txt", "a.png", "a.html"])
def test_a_damaged_file_says_so_in_its_place(visit, local, work, data_dir, name):
    url = f"files/{local.snapshot(write_files(work, {name: 'bytes'})).digest}/"
    flip_byte(object_path(data_dir, blob_of(b"bytes", "data").ref))
    assert re.search(f"{name}.*Download.*OBJECT_DAMAGED", text_of(visit(url + name)))


def test_a_files_history_has_each_change_also_one_that_was_undone(visit, local, work):
    contents = {1: "a", 2: "b", 3: "a", 44: None}
    with local.start_run(agent="a", run_id="r", workspace=work) as run:
        for number in range(46):
            if number in contents:  # Between turns, where no turn's own counts see it.
                (work / "f").write_text(text) if (text := contents[number]) else (work / "f").unlink()
            chat_turn(run, [])
    first = visit("history/r@2/f")
    older = visit("history/r@2/f" + re.search(r'href="([^"]*)" data-further', first)[1])
    changes = re.findall(r"Turn (\d+) (added|changed|removed)", text_of(first) + text_of(older))
    assert changes == [("44", "removed"), ("3", "changed"), ("2", "changed"), ("1", "added")]
    assert "not there when the run started" in older
