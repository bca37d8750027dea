"""Names and contents that are easy to lose on the way."""

import os

from tests.support.browsing import text_of
from tests.support.helpers import listing, write_files

NAMES = [b"caf\xe9", "caf\u00e9".encode(), "cafe\u0301".encode()]


def with_odd_names(work):
    for name in NAMES:
        write_files(work, {os.fsdecode(b"dir " + name + b"/" + name): name})
        os.symlink(b"to " + name, os.fsencode(work) + b"/link " + name)
    return work


def test_names_and_link_targets_that_are_not_utf_8_or_are_unicode_twins_come_back(project, work, tmp_path):
    project.restore(project.snapshot(with_odd_names(work)), tmp_path / "back")
    assert listing(tmp_path / "back") == listing(work) and len(listing(work)) == 9


def test_such_links_can_be_browsed(local, work, visit):
    page = text_of(visit(f"files/{local.snapshot(with_odd_names(work)).digest}/"))
    assert all(f"to {name.decode(errors='backslashreplace')}" in page for name in NAMES)


def test_one_nul_does_not_make_a_table_binary(local, work, visit):
    tree = local.snapshot(write_files(work, {"a.csv": "sample,note\nA1,fine\0\nA2,also fine\n"}))
    assert r"<td>fine\u0000</td>" in visit(f"files/{tree.digest}/a.csv")
