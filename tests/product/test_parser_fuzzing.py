"""Our parsers, given good input with one thing changed, return a result or one of our errors."""

import itertools
import json
import shutil
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sciencediscovery as sd
from cas import framing
from cas.blobs import Blob, blob_of
from cas.references import RECORD, digest_of
from sciencediscovery.exchange.bundles import archives
from sciencediscovery.web.rendering import previews
from tests.exchange.test_oci import edit_contents, repack
from tests.support.browsing import PIXEL
from tests.support.mutations import ABSENT, PAYLOADS, RUN, Original, changed, places
from versioning import records
from versioning.payloads.reader import PayloadReader
from versioning.records import canonical
from versioning.trees.reader import TreeReader

IMAGE = f"data:image/png;base64,{PIXEL}"
CALL = {"id": "c", "type": "function", "function": {"name": "t", "arguments": "{}"}}
TRANSCRIPTS = [
    {
        "model": "m",
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}], "timestamp": 1},
            {"role": "assistant", "content": "a", "tool_calls": [CALL], "usage": {"prompt_tokens": 1}},
            {"role": "tool", "tool_call_id": "c", "content": "r"},
        ],
        "reward": 1,
    },
    [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "t", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]},
    ],
    {
        "responses_create_params": {"input": [{"role": "user", "content": "q"}], "tools": [{"name": "t"}]},
        "response": {"output": [{"type": "function_call", "call_id": "c", "name": "t", "arguments": "{}"}]},
    },
]


def one_change(value):
    odd = st.sampled_from([ABSENT, *PAYLOADS])
    return st.builds(changed, st.just(value), st.sampled_from(list(places(value))), odd)


def spliced(content):
    """A few bytes replaced, removed or added."""
    return st.builds(
        lambda at, cut, new: content[:at] + new + content[at + cut :],
        st.sampled_from(range(len(content))),
        st.integers(0, 4),
        st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"-1", b"\n", b'"', b"1e999", b"\\ud800"]),
    )


class World:
    def __init__(self, folder, empty_store):
        self.folder, self._numbers = folder, itertools.count()
        self.source, self.target = (sd.connect(shutil.copytree(empty_store, folder / name)) for name in "st")
        self.original = Original(self.source, folder / "work")
        self.source.artifacts.declare("a.csv", content="1,2", run=RUN)
        self.source.artifacts.declare("r.md", content="one", inputs=["a.csv"])
        self.source.export_bundle("r.md", folder / "bundle.zip", with_inputs=True)
        for name, form in (("oci", "oci"), ("oci.tar", "oci"), ("atif.json", "atif")):
            self.source.export_run(RUN, folder / name, format=form)

    def new_path(self, suffix=""):
        return self.folder / f"case{next(self._numbers)}{suffix}"

    def file(self, content, suffix):
        (path := self.new_path(suffix)).write_bytes(content)
        return path

    def take_in(self, path):
        """A refused import leaves no run, and an accepted one can be read and exported."""
        try:
            names = self.target.import_path(path).runs
        except sd.Error:
            assert self.target.runs() == []
            return
        for name in names:
            self.target.validate_closure(name)
            with suppress(sd.Error):
                self.target.export_run(name, self.new_path(".json"), format="atif")
        for run in self.target.runs():
            self.target.delete_run(run.id)


@pytest.fixture(scope="module")
def world(tmp_path_factory, empty_store):
    return World(tmp_path_factory.mktemp("fuzzing"), empty_store)


@pytest.fixture
def fuzz(scale):
    """`fuzz(strategy, check, count)` makes 20 times as many examples under `--stress`."""

    def run(strategy, check, count):
        @settings(max_examples=scale(count, 20 * count))
        @given(strategy)
        def attempt(value):
            with suppress(sd.Error):
                check(value)

        attempt()

    return run


def test_frames(fuzz):
    def check(content):
        blobs = [Blob(blob.ref, blob.read()) for blob in framing.read_frames(framing.as_stream([content]))]
        assert all(len(blob.content) == blob.ref.size for blob in blobs)

    fuzz(spliced(b"".join(framing.write_frames([blob_of(b"one"), blob_of(b"", "data"), blob_of(b"\n")]))), check, 200)


def test_records(world, fuzz):
    def check(content):
        record = records.decode(blob_of(content, media_type=RECORD))
        assert canonical.canonicalize(json.loads(content)) == record.content

    content = world.source.read(world.original.start)
    envelopes = one_change(json.loads(content)).map(
        lambda value: json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    )
    fuzz(spliced(content) | envelopes, check, 300)


def test_trees_and_payloads(world, fuzz):
    blobs = dict(world.original.blobs)

    class Source:
        def fetch(self, refs):
            return (blobs[ref] for ref in refs)

    def check(case):
        (ref, path), new = case
        record = records.encode(blobs[ref].kind, changed(blobs[ref].value, path, new))
        blobs[record.ref] = record
        if record.kind == "WorkspaceTree":
            assert all({b"", b".", b".."}.isdisjoint(p.split(b"/")) for p, _ in TreeReader(Source()).walk(record.ref))
        else:
            PayloadReader(Source()).load(record.ref)
            PayloadReader(Source()).items(record.ref)

    nodes = [place for place in world.original.places if blobs[place[0]].kind.startswith(("Payload", "Workspace"))]
    fuzz(st.tuples(st.sampled_from(nodes), st.sampled_from(world.original.values)), check, 300)


def test_bundles(world, fuzz):
    with zipfile.ZipFile(world.folder / "bundle.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    body = json.loads(members["manifest.json"])
    del body["manifest_digest"]

    def with_manifest(manifest):
        if isinstance(manifest, dict):
            with suppress(sd.Error):
                manifest = manifest | {"manifest_digest": digest_of(canonical.canonicalize(manifest))}
        with zipfile.ZipFile(path := world.new_path(".zip"), "w") as archive:
            for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
                archive.writestr(name, content)
        check(path)

    def check(path):
        if not archives.verify(path).errors:
            world.target.import_bundle(path)
            for artifact in world.target.artifacts.list():
                world.target.artifacts.lineage(artifact.artifact_id)
                world.target.delete_artifact(artifact.artifact_id)

    fuzz(one_change(body), with_manifest, 50)
    fuzz(spliced((world.folder / "bundle.zip").read_bytes()), lambda content: check(world.file(content, ".zip")), 50)


def test_oci_layouts(world, fuzz):
    def copy():
        return shutil.copytree(world.folder / "oci", world.new_path())

    def with_index(index):
        (folder := copy()).joinpath("index.json").write_text(json.dumps(index))
        world.take_in(folder)

    def with_runs(changed_runs):
        edit_contents(folder := copy(), lambda runs: runs.__setitem__(slice(None), [changed_runs]))
        world.take_in(folder)

    def with_config(new):
        repack(folder := copy(), lambda _files, config: config.update(new))
        world.take_in(folder)

    found = []
    edit_contents(copy(), found.extend)
    fields = st.sampled_from(["schemaVersion", "contents", "objects", "bytes"])
    fuzz(one_change(json.loads((world.folder / "oci/index.json").read_bytes())), with_index, 10)
    fuzz(one_change(found[0]), with_runs, 10)
    fuzz(st.dictionaries(fields, st.sampled_from(PAYLOADS), min_size=1, max_size=1), with_config, 5)
    fuzz(spliced((world.folder / "oci.tar").read_bytes()), lambda tar: world.take_in(world.file(tar, ".tar")), 10)


def test_transcripts(world, fuzz):
    samples = [*TRANSCRIPTS, json.loads((world.folder / "atif.json").read_bytes())]
    changes = st.one_of(*map(one_change, samples)).map(lambda value: json.dumps(value).encode())
    fuzz(changes, lambda content: world.take_in(world.file(content, ".json")), 30)


def test_previews(orm, local, fuzz):
    notebook = {"metadata": {"language_info": {"name": "python"}}, "cells": [{"source": ["a"], "outputs": [{}]}]}
    notebook["cells"][0]["outputs"] = [{"data": {"image/png": "", "text/plain": "a"}}, {"output_type": "error"}]
    texts = [b'sep=;\r\nTitle\r\na;"b\r\nc"\r\n1,5;2\r\n', "a\tb\n1\t2\n".encode("utf-16"), b'{"a": [1, {}]} ![a](b)']

    def check(content):
        ref = local.put(content)
        for name in ("a.csv", "a.json", "a.md", "a.ipynb"):
            assert "fault" not in previews.preview(orm, ref, name)

    fuzz(st.one_of(*map(spliced, texts), one_change(notebook).map(lambda v: json.dumps(v).encode())), check, 30)
