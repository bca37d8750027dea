"""Our parsers read good input. Given it with one thing changed, they return a result or one of our errors.

The importers' fuzzers are in `tests/exchange/test_fuzzing.py`.
"""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import strategies as st

import sciencediscovery as sd
from cas import framing
from cas.blobs import blob_of
from cas.references import RECORD
from sciencediscovery.web.rendering import previews
from tests.support.fuzzing import fuzz, one_change, spliced
from tests.support.mutations import Original, changed
from versioning import records
from versioning.payloads.reader import PayloadReader
from versioning.records import canonical
from versioning.trees.reader import TreeReader


@pytest.fixture(scope="module")
def original(tmp_path_factory, empty_store):
    folder = tmp_path_factory.mktemp("fuzzing")
    return Original(sd.connect(shutil.copytree(empty_store, folder / "store")), folder / "work")


def test_frames(scale):
    def framed(contents):
        return b"".join(framing.write_frames([blob_of(content, "data") for content in contents]))

    def read(stream):
        return [(blob.ref, blob.read()) for blob in framing.read_frames(framing.as_stream([stream]))]

    def check_valid(contents):
        assert read(framed(contents)) == [(blob_of(content, "data").ref, content) for content in contents]

    def check_spoilt(stream):
        with suppress(sd.Error):
            assert all(len(content) == ref.size for ref, content in read(stream))

    fuzz(st.lists(st.binary()), check_valid, scale(50, 1_000))
    stream = b"".join(framing.write_frames([blob_of(b"one"), blob_of(b"", "data"), blob_of(b"\n")]))
    fuzz(spliced(stream), check_spoilt, scale(200, 4_000))


def test_records(original, scale):
    def decode(content):
        return records.decode(blob_of(content, media_type=RECORD))

    def check(content):
        try:
            record = decode(content)
        except sd.Error:
            return
        assert canonical.canonicalize(json.loads(content)) == record.content

    for ref, blob in original.blobs.items():
        if ref.is_record:
            assert decode(blob.content).value == json.loads(blob.content)["value"]
    content = original.blobs[original.start].content
    envelopes = one_change(json.loads(content)).map(
        lambda value: json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    )
    fuzz(spliced(content) | envelopes, check, scale(300, 6_000))


def test_trees_and_payloads(original, scale):
    blobs = dict(original.blobs)

    class Source:
        def fetch(self, refs):
            return (blobs[ref] for ref in refs)

    def read(record):
        """The paths in a tree, or the value of a payload."""
        if record.kind != "WorkspaceTree":
            return PayloadReader(Source()).load(record.ref)
        paths = [path for path, _entry in TreeReader(Source()).walk(record.ref)]
        assert all({b"", b".", b".."}.isdisjoint(path.split(b"/")) for path in paths)
        return paths

    def check(case):
        (ref, path), new = case
        with suppress(sd.Error):
            record = records.encode(blobs[ref].kind, changed(blobs[ref].value, path, new))
            blobs[record.ref] = record
            read(record)
            if record.kind != "WorkspaceTree":
                PayloadReader(Source()).items(record.ref)

    nodes = [place for place in original.places if blobs[place[0]].kind.startswith(("Payload", "Workspace"))]
    unchanged = [read(blobs[ref]) for ref, path in nodes if not path]
    assert [b"data.csv", b"link", b"src", b"src/a.py"] in unchanged
    assert [{"role": "user", "content": f"{number} " * 900} for number in range(6)] in unchanged
    fuzz(st.tuples(st.sampled_from(nodes), st.sampled_from(original.values)), check, scale(300, 6_000))


def test_previews(orm, local, scale):
    """A preview is never refused: what cannot be rendered is shown as text or bytes."""
    notebook = {"metadata": {"language_info": {"name": "python"}}, "cells": [{"source": ["a"], "outputs": [{}]}]}
    notebook["cells"][0]["outputs"] = [{"data": {"image/png": "", "text/plain": "a"}}, {"output_type": "error"}]
    texts = [b'sep=;\r\nTitle\r\na;"b\r\nc"\r\n1,5;2\r\n', "a\tb\n1\t2\n".encode("utf-16"), b'{"a": [1, {}]} ![a](b)']

    def check(content):
        ref = local.put(content)
        for name in ("a.csv", "a.json", "a.md", "a.ipynb"):
            shown = previews.preview(orm, ref, name)
            assert shown.startswith('<div class="preview">')
            assert "fault" not in shown

    assert "<table" in previews.preview(orm, local.put(texts[1]), "a.csv")
    notebooks = one_change(notebook).map(lambda value: json.dumps(value).encode())
    fuzz(st.one_of(*map(spliced, texts), notebooks), check, scale(30, 600))
