"""The store by bare hash, and its layout on disk."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cas.bare import CasStore
from cas.references import BareRef, as_state_ref, make_ref, sha256_file
from tests.support.harness import ROOT
from tests.support.helpers import flip_byte, refused, stored_files, write_files

HASH = hashlib.sha256(b"hello").hexdigest()


def test_objects_lie_in_an_oci_layout(tmp_path):
    assert CasStore(tmp_path).put("hello") == BareRef(HASH, 5) == CasStore(tmp_path, "data").put(b"hello")
    for pool in ("data", "agent-state"):
        folder = tmp_path / "versioning" / pool
        assert (folder / "oci-layout").read_bytes() == b'{"imageLayoutVersion":"1.0.0"}'
        assert (folder / "index.json").read_bytes() == b'{"schemaVersion":2,"manifests":[]}'
        assert (folder / "blobs/sha256" / HASH).read_bytes() == b"hello"
        assert (folder / "blobs/sha256" / HASH).stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_file_is_hashed_and_stored_as_a_stream(tmp_path):
    content = os.urandom(3 << 20 | 1)
    (tmp_path / "big").write_bytes(content)
    store = CasStore(tmp_path / "store")
    ref = store.put_file(tmp_path / "big")
    assert ref == sha256_file(tmp_path / "big") == BareRef(store.hash(content), len(content))
    assert store.read(ref.hash) == content


@pytest.mark.parametrize(
    "place", ["versioning/data/blobs/sha256", "versioning/agent-state/blobs/sha256", f"cas/sha256/{HASH[:2]}"]
)
def test_a_bare_hash_is_found_in_either_pool_or_the_legacy_layout(tmp_path, place):
    store = CasStore(write_files(tmp_path, {f"{place}/{HASH}": "hello"}))
    assert (store.has(HASH), store.verify(HASH), store.read(HASH)) == (True, True, b"hello")


def test_reading_an_absent_object_creates_nothing(tmp_path):
    store = CasStore(tmp_path)
    assert not store.has(HASH)
    with refused("OBJECT_NOT_FOUND"):
        store.read(HASH)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("malformed", ["", HASH.upper(), HASH + "\n", "../" + HASH[3:]])
def test_a_malformed_hash_is_an_error(tmp_path, malformed):
    with refused("INVALID_REF"):
        CasStore(tmp_path).verify(malformed)


def test_damage_is_reported_and_never_repaired(tmp_path):
    store = CasStore(tmp_path)
    store.put("hello")
    [path] = stored_files(tmp_path)
    flip_byte(path)
    assert not store.verify(HASH)
    for act in (lambda: store.read(HASH), lambda: store.put("hello")):
        with refused("OBJECT_DAMAGED"):
            act()
    assert path.read_bytes() == b"iello"
    CasStore(tmp_path, "data").put("hello")
    assert store.read(HASH) == b"hello"


def test_a_changed_marker_stops_writes(tmp_path):
    write_files(tmp_path, {"versioning/data/index.json": "{}"})
    with refused("LAYOUT_DAMAGED", "index.json"):
        CasStore(tmp_path).put("hello")


def test_racing_writers_leave_one_object(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: CasStore(tmp_path).put("hello"), range(32))) == {BareRef(HASH, 5)}
    assert len(stored_files(tmp_path)) == 1


def test_the_runtime_keeps_the_pools_apart(local):
    data = local.put(b"hello", pool="data")
    with refused("WRONG_POOL"):
        as_state_ref(data)
    with refused("OBJECT_NOT_FOUND"):
        local.read(make_ref("agent-state", data.digest, data.size))
    with refused("OBJECT_NOT_FOUND"):
        local.read(make_ref("data", data.digest, data.size + 1))


def test_mypy_keeps_the_pools_apart(tmp_path):
    program = "from cas.references import DataRef, StateRef\nstate: StateRef = DataRef('', 0, '')"
    options = ["--config-file=", f"--cache-dir={tmp_path}", "--follow-imports=silent"]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert 'expression has type "DataRef", variable has type "StateRef"' in checked.stdout


@pytest.mark.local_files
def test_collection_leaves_an_object_that_a_project_had_too(local):
    store = CasStore(local.data_dir, "data")
    store.put("hello")
    for content in (b"hello", b"the project's alone"):
        local.unpin(local.put(content, pool="data"))
    assert local.gc(ignore_leases=True).bytes == len(b"the project's alone")
    assert store.read(HASH) == b"hello"
    assert len(stored_files(local.data_dir)) == 1
