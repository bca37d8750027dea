"""Run by test_limits.py: input past each limit, in a process whose memory and processor time are capped.

It prints each case's name and refusal.
"""

import json
import resource
import sys
import tarfile
import time
import zipfile
from functools import partial, reduce
from pathlib import Path

import msgspec

import sciencediscovery as sd
from cas import limits
from cas.references import DataRef, as_ref, digest_of
from sciencediscovery.protocol.objects import FindMissing, Upload
from sciencediscovery.protocol.recording import StartRun
from tests.support.mutations import Original
from versioning import records
from versioning.payloads.reader import PayloadReader
from versioning.payloads.reopening import reopened
from versioning.records import closures
from versioning.trees.nodes import EMPTY_TREE, Directory, encode_name, encode_tree

MEMORY, SECONDS_EACH = 400 * limits.MIB, 5


def stored_chain(project, first, wrap, length):
    chain = [first]
    for _ in range(length):
        chain.append(wrap(chain[-1].ref))
    project.backend.call(Upload(), chain)
    return chain[-1].ref


def folders(*names):
    return lambda inner: encode_tree({name: Directory(encode_name(name), inner) for name in names})


def sparse(path, size):
    with open(path, "wb") as file:
        file.write(b"[")
        file.truncate(size)
    return path


def cases(project, folder):
    def node(kind, value):
        return records.encode(kind, msgspec.to_builtins(value))

    chain = partial(stored_chain, project)
    wide_tree = chain(EMPTY_TREE, folders(b"a", b"b"), 40)
    deep_tree = chain(EMPTY_TREE, folders(b"a"), limits.TREE_DEPTH + 1)
    leaf = node("PayloadList", {"items": ["1"]})
    spans = chain(leaf, lambda ref: node("PayloadList", {"items": [{"span": ref, "length": 1}] * 2}), 40)
    maps = chain(leaf, lambda ref: node("PayloadMap", {"entries": [['"a"', ref], ['"b"', ref]]}), 40)
    deep = reduce(lambda inner, _: [inner], range(100_000), [])
    original = Original(project, folder / "work")
    project.delete_run("run")

    def turn_with_the_wide_tree():
        after = as_ref(project.read_record(original.steps[0]).value["after"])
        _changed, refusals = original.commit(project, (after, ("workspace",)), wide_tree.to_json())
        raise refusals[0]

    original.blobs |= {blob.ref: blob for blob in closures.walk(project.backend, [wide_tree])}
    with zipfile.ZipFile(folder / "bomb.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
        bundle.writestr("manifest.json", b"{}")
        bundle.getinfo("manifest.json").file_size = 1 << 31
    with tarfile.open(folder / "index.tar", "w") as archive:
        archive.add(sparse(folder / "index", 5 * limits.MIB), "index.json")
        (folder / "marker").write_text('{"imageLayoutVersion": "1.0.0"}')
        archive.add(folder / "marker", "oci-layout")
    declare, nothing = partial(project.artifacts.declare, content="a"), DataRef(digest_of(b""), 0, "a")
    return {
        "wide tree": lambda: project.restore(wide_tree, folder / "wide"),
        "deep tree": lambda: project.restore(deep_tree, folder / "deep"),
        "wide tree in a turn": turn_with_the_wide_tree,
        "wide tree in a diff": lambda: _raise_fault(project.diff(EMPTY_TREE.ref, wide_tree)),
        "deep path": lambda: project.backend.call(StartRun("a", files={"a/" * 100_000 + "b": ""})),
        "long list": lambda: PayloadReader(project.backend).load(spans),
        "long list's items": lambda: PayloadReader(project.backend).items(spans),
        "long list's end": lambda: reopened(project.backend, print, spans, without_last=10**9),
        "large mapping": lambda: PayloadReader(project.backend).load(maps),
        "deep record": lambda: project.put_record("K", deep),
        "deep payload": lambda: project.start_run("a", behavior=deep),
        "many objects": lambda: project.backend.call(FindMissing([nothing] * (limits.BATCH_OBJECTS + 1))),
        "long run id": lambda: project.start_run("a", run_id="x" * 10**6),
        "long agent": lambda: project.start_run("x" * 10**6),
        "long ref name": lambda: project.move_ref("x" * 513, leaf.ref, expected=None),
        "long media type": lambda: project.put(b"", media_type="x" * 256),
        "long search": lambda: project.search("x " * 10**6),
        "long artifact name": lambda: declare("x" * 2_001),
        "long description": lambda: declare("a", description="x" * 10_001),
        "many inputs": lambda: declare("a", inputs=["a"] * 10_001),
        "large transcript": lambda: project.import_path(sparse(folder / "t.json", limits.TRANSCRIPT_BYTES + 1)),
        "large manifest": lambda: project.import_bundle(folder / "bomb.zip"),
        "large index": lambda: project.import_path(folder / "index.tar"),
    }


def _raise_fault(comparison):
    raise sd.Error(comparison.faults[0].code, comparison.faults[0].message)


def main(folder):
    found = cases(sd.connect(), folder)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for name, case in found.items():
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 1 + SECONDS_EACH, resource.RLIM_INFINITY))
        try:
            case()
        except sd.Error as error:
            print(json.dumps([name, error.message[:300]]), flush=True)
        else:
            print(json.dumps([name, "accepted"]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
