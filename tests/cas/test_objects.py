"""Objects, records and refs in a project, embedded and over REST."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import sciencediscovery as sd
from cas.blobs import CHUNK, Blob, blob_of
from cas.references import RECORD
from sciencediscovery.protocol.objects import FindMissing, Upload
from tests.support.helpers import flip_byte, object_path, refused, stored_files
from versioning import records


@pytest.mark.parametrize("size", [0, 1, CHUNK, CHUNK + 1, 3 * CHUNK])
def test_bytes_read_back(project, tmp_path, size):
    (tmp_path / "file").write_bytes(content := os.urandom(size))
    ref = project.put(content)
    assert (ref.pool, ref.size, ref.media_type) == ("agent-state", size, "application/octet-stream")
    assert project.put_file(tmp_path / "file") == ref
    assert project.read(ref) == project.read(ref.to_json()) == project.read(ref.hex[:12]) == content


def test_a_record_depends_on_what_it_names(project):
    inside, beside = project.put(b"inside"), project.put(b"beside", pool="data")
    ref = project.put_record("Note", {"about": inside, "again": inside.to_json()}, dependencies=[beside.to_json()])
    record = project.read_record(ref)
    assert (record.kind, set(record.dependencies)) == ("Note", {inside, beside})
    assert project.validate_closure(ref).count == 3


def test_a_wrong_digest_publishes_nothing(project, store_dir):
    good, claimed = blob_of(os.urandom(9)), blob_of(os.urandom(9))
    with refused("DIGEST_MISMATCH"):
        project.backend.call(Upload(), [good, Blob(claimed.ref, b"different")])
    assert not object_path(store_dir, good.ref).exists()
    assert not object_path(store_dir, claimed.ref).exists()


def test_a_missing_dependency_publishes_nothing(project, store_dir):
    absent = blob_of(os.urandom(9)).ref
    before = stored_files(store_dir)
    with refused("MISSING_DEPENDENCY") as caught:
        project.put_record("Note", {"about": absent})
    assert caught.value.facts["missing"] == [absent.to_json()]
    assert stored_files(store_dir) == before


def test_bytes_are_a_record_only_if_they_were_admitted_as_one(project):
    dangling = records.encode("Note", {"about": blob_of(os.urandom(9)).ref})
    project.put(dangling.content)
    with refused("MISSING_DEPENDENCY"):
        project.put_record("Outer", dangling.ref)
    with refused("UNKNOWN_SCHEMA_VERSION"):
        project.put(b'{"dependencies":[],"kind":"K","schemaVersion":2,"value":1}', media_type=RECORD)


@pytest.mark.parametrize("size", [100, 3 * CHUNK])
def test_every_read_verifies(project, store_dir, size):
    intact, ref = project.put(os.urandom(50)), project.put(os.urandom(size))
    root = project.put_record("Note", [intact, ref])
    flip_byte(object_path(store_dir, ref))
    received = []
    with refused("OBJECT_DAMAGED"):
        received.extend(project.stream(ref))
    assert sum(map(len, received)) < size
    with refused("OBJECT_DAMAGED"):
        project.validate_closure(root)
    assert (project.has(intact), project.has(ref)) == (True, False)
    object_path(store_dir, ref).unlink()
    with refused("OBJECT_MISSING"):
        project.read(ref)


def test_another_projects_object_is_as_absent_as_one_that_never_was(server, remote, project_name):
    secret, never = server.connect(project_name + "-other").put(content := os.urandom(9)), blob_of(os.urandom(9)).ref
    for ref in (secret, never):
        with refused("OBJECT_NOT_FOUND"):
            remote.read(ref)
        with refused("MISSING_DEPENDENCY"):
            remote.put_record("Claim", ref)
        with refused("DIGEST_MISMATCH"):
            remote.backend.call(Upload(), [Blob(ref, b"a guess..")])
        assert remote.backend.call(FindMissing([ref])).missing == [ref]
    assert remote.read(remote.put(content)) == content


def test_a_ref_moves_by_compare_and_swap_and_keeps_its_history(project):
    first, second, third = (project.put_record("Note", number) for number in range(3))
    project.move_ref("notes/best", first, expected=None)
    project.move_ref("notes/best", second, expected=first)
    project.move_ref("notes/best", second, expected=first)  # As after a lost reply.
    for stale in (first, None):
        with refused("STALE_HEAD", second.digest):
            project.move_ref("notes/best", third, expected=stale)
    project.move_ref("Notes/other", first, expected=None)
    assert project.refs("notes/") == {"notes/best": second}
    assert project.ref_history("notes/best") == project.roots() == [first, second]


def test_one_of_many_racing_moves_wins(project):
    def move(target):
        try:
            project.move_ref("race", target, expected=None)
        except sd.Error as error:
            return error.code
        return "won"

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(move, [project.put_record("Note", number) for number in range(8)]))
    assert sorted(outcomes) == ["STALE_HEAD"] * 7 + ["won"]
    assert len(project.ref_history("race")) == 1


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("trajectories/r/head", "RESERVED_REF_NAME"),
        ("", "INVALID_REF_NAME"),
        ("🧪" * 257, "INVALID_REF_NAME"),
        ("a\n", "INVALID_REQUEST"),
    ],
    ids=["reserved", "empty", "long", "newline"],
)
def test_some_ref_names_are_refused(project, name, code):
    with refused(code):
        project.move_ref(name, project.put_record("Note", 1), expected=None)
