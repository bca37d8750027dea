"""The contract of a blob store, on local files and on a bucket."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import sciencediscovery as sd
from cas.blobs import CHUNK, Blob, blob_of
from cas.references import make_ref
from tests.support.helpers import flip_byte, object_path, refused, stored_files

pytestmark = pytest.mark.local_files  # They cover both stores by themselves.

SIZES = [0, 1, CHUNK, CHUNK + 1, 8 * CHUNK, 16 * CHUNK + 1]  # Around those of a chunk and of a part.


@pytest.fixture(params=["files", "bucket"])
def place(request):
    return (
        request.getfixturevalue("data_dir")
        if request.param == "files"
        else request.getfixturevalue("shared_store").scratch
    )


@pytest.fixture
def local(place):
    return sd.connect(place)


@pytest.fixture
def store(orm):
    from cas.db.connections import current_store

    return current_store()


@pytest.fixture
def put(local):
    from cas.objects import transact

    def write(caller, blobs):
        with transact(caller.project, blobs):
            pass

    return lambda *blobs: local.backend.run(lambda caller: write(caller, blobs))


def fresh(size=100):
    return blob_of(os.urandom(size), "data")


def rows():
    from cas.models import Object

    return list(Object.objects.order_by("size").values_list("pool", "digest", "size", "key"))


def test_objects_of_every_size_read_back_in_order(store, put):
    blobs = [*map(fresh, SIZES), *(fresh() for _ in range(40))]
    put(*blobs)
    wanted = [*reversed(blobs), blobs[0]]
    assert [blob.read() for blob in store.fetch([blob.ref for blob in wanted])] == [blob.content for blob in wanted]


def test_a_stream_may_come_in_pieces_of_any_size(store, put):
    blob = fresh(17 * CHUNK)
    put(Blob(blob.ref, (blob.content[start : start + 3_000_001] for start in range(0, blob.ref.size, 3_000_001))))
    assert store.read(rows()[0]) == blob.content


def test_the_same_bytes_are_stored_once_whoever_races(place, put):
    blobs = [fresh(), fresh(CHUNK + 1)]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: put(*blobs, *blobs), range(12)))
    assert sorted(stored_files(place).values()) == [100, CHUNK + 1]


@pytest.mark.parametrize("size", [100, 9 * CHUNK])
@pytest.mark.parametrize("is_stored", [False, True])
def test_bytes_that_belie_their_reference_publish_nothing(place, put, size, is_stored):
    blob = fresh(size)
    if is_stored:
        put(blob)
    before = stored_files(place)
    for content in (bytes(size), blob.content[:-1], blob.content + b"x"):
        with refused("DIGEST_MISMATCH"):
            put(fresh(), Blob(blob.ref, content))
    assert stored_files(place) == before


def test_a_write_sees_what_it_staged_and_a_refusal_leaves_nothing(place, orm):
    from cas.objects import transact

    blob = fresh(CHUNK + 1)
    with pytest.raises(ZeroDivisionError), transact(orm, [blob]) as write:  # noqa: PT012
        assert next(write.fetch([blob.ref])).read() == blob.content
        raise ZeroDivisionError
    assert (stored_files(place), rows()) == ({}, [])


@pytest.mark.parametrize("size", [100, 2 * CHUNK + 1])
def test_damage_is_never_read_whole_and_never_overwritten(place, store, put, size):
    put(blob := fresh(size))
    flip_byte(path := object_path(place, blob.ref))
    damaged, received = path.read_bytes(), []
    with refused("OBJECT_DAMAGED"):
        received.extend(next(store.fetch([blob.ref])).chunks())
    assert sum(map(len, received)) < size
    with refused("OBJECT_DAMAGED"):
        put(blob)
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("size", [100, CHUNK + 1])
def test_a_put_brings_back_bytes_that_are_gone(place, store, put, size):
    put(blob := fresh(size))
    object_path(place, blob.ref).unlink()
    with refused("OBJECT_MISSING"):
        store.read(rows()[0])
    put(blob)
    assert store.read(rows()[0]) == blob.content
    assert len(stored_files(place)) == 1


def test_a_pickled_store_names_each_fault(place, store, put):
    put(*(blobs := [fresh(size) for size in (10, 11, 12, 13)]))
    flip_byte(object_path(place, blobs[1].ref))
    object_path(place, blobs[2].ref).write_bytes(b"short")
    object_path(place, blobs[3].ref).unlink()
    twin = pickle.loads(pickle.dumps(store))

    def faults(quick):
        return {position: error.facts["fault"] for position, error in twin.inspect(rows(), quick=quick)}

    assert faults(quick=True) == {2: "wrong-size", 3: "missing"}
    assert faults(quick=False) == {1: "wrong-hash", 2: "wrong-size", 3: "missing"}
    assert list(twin.read_ahead(rows()))[1:] == [None] * 3


def test_quarantine_keeps_the_damaged_bytes_and_makes_way_for_the_right_ones(place, local):
    ref = local.put(content := os.urandom(100))
    object_path(place, ref).write_bytes(b"rot")
    local.quarantine(ref.digest)
    assert "quarantine/" in local.audit_log()[0].details["moved_to"]
    assert local.read(local.put(content)) == content
    local.gc()
    assert (list(stored_files(place).values()), local.verify().faults) == ([100], 0)


def test_a_collection_between_staging_and_commit_loses_nothing(place, local, store, put, orm):
    from cas.objects import transact

    put(blob := fresh(CHUNK + 1))

    def staged_and_then_collected():
        yield blob
        assert local.gc(ignore_leases=True).objects == 1

    with transact(orm, staged_and_then_collected()):
        pass
    local.gc()
    assert (local.read(blob.ref), len(stored_files(place))) == (blob.content, 1)


def test_collection_removes_more_than_a_page_of_objects(place, local, put):
    put(*(fresh(10) for _ in range(1_010)))
    kept = local.put("kept")
    assert local.gc(ignore_leases=True).objects == 1_010
    assert (list(stored_files(place).values()), local.read(kept)) == ([4], b"kept")


def test_a_store_keeps_its_first_id(store):
    from cas.models import Installation

    assert store.claim("another") == Installation.objects.get().store_id


def test_what_was_never_stored_is_missing(store):
    with refused("OBJECT_MISSING"):
        next(store.fetch([make_ref("data", "sha256:" + "0" * 64, 1)]))
