"""The same bytes, and the same refusals, as the original system and RFC 8785."""

import base64
import json
import os

import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

import sciencediscovery as sd
from cas.blobs import Blob
from cas.references import MAX_SAFE_INTEGER, as_ref
from tests.support.helpers import listing, refused, shared
from versioning import records
from versioning.records import canonical


def vectors(name):
    return json.loads(shared(f"vectors/{name}.json").read_text())


def raw(encoded):
    return base64.urlsafe_b64decode(encoded + "==")


def build(root, entries):
    root.mkdir()
    for entry in entries:
        path = os.fsencode(root) + b"/" + raw(entry["path"])
        if entry["type"] == "file":
            with open(path, "wb") as file:
                file.write(base64.b64decode(entry["content"]))
        elif entry["type"] == "symlink":
            os.symlink(raw(entry["target"]), path)
        else:
            (os.mkdir if entry["type"] == "directory" else os.mkfifo)(path)
        if "mode" in entry:
            os.chmod(path, int(entry["mode"], 8))
    return root


def test_rfc_8785_vectors():
    inputs = sorted(shared("jcs/input").iterdir())
    assert len(inputs) == 6
    for path in inputs:
        assert canonical.canonicalize(json.loads(path.read_bytes())) == shared(f"jcs/output/{path.name}").read_bytes()


@pytest.mark.parametrize("parse_int", [float, int])
def test_records_have_the_originals_bytes_and_read_back(parse_int):
    for case in vectors("records")["cases"]:
        record = records.encode(case["kind"], json.loads(case["valueJson"], parse_int=parse_int), case["dependencies"])
        assert (record.content, record.ref.to_json()) == (base64.b64decode(case["recordBase64"]), case["ref"]), case[
            "name"
        ]
        assert records.decode(Blob(record.ref, record.content)).dependencies == record.dependencies


def test_records_that_the_original_refuses_to_write_are_refused():
    for case in vectors("records")["rejected"]:
        with refused("INVALID_REF" if case["reason"] == "invalid ref" else "INVALID_RECORD"):
            records.encode(case["kind"], json.loads(case["valueJson"], parse_int=float), case["dependencies"])


def test_stored_records_are_accepted_and_refused_as_by_the_original():
    for case in vectors("records")["reads"]:
        blob = Blob(as_ref(case["ref"]), case["recordText"].encode())
        if case["accepted"]:
            assert records.decode(blob).kind == "K"
        else:
            with refused("UNKNOWN_SCHEMA_VERSION" if case["name"].startswith("schema-version") else "INVALID_RECORD"):
                records.decode(blob)


def test_trees_have_the_originals_bytes_and_restore(project, tmp_path):
    for case in vectors("trees")["cases"]:
        source = build(tmp_path / case["name"], case["entries"])
        tree = project.snapshot(source)
        assert (tree.to_json(), project.read(tree).decode()) == (case["root"], case["rootRecord"]), case["name"]
        assert project.validate_closure(tree).count == case["closureCount"]
        project.restore(tree, tmp_path / "restored" / case["name"])
        assert listing(tmp_path / "restored" / case["name"]) == listing(source)


def test_trees_that_the_original_refuses_are_refused(local, tmp_path):
    [case] = vectors("trees")["rejected"]
    with refused("SPECIAL_FILE"):
        local.snapshot(build(tmp_path / "tree", case["entries"]))


scalars = st.none() | st.booleans() | st.integers(-MAX_SAFE_INTEGER, MAX_SAFE_INTEGER) | st.text()
values = st.recursive(
    scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.text(max_size=3) | st.text('aB_\n"\x7f', max_size=3), inner, max_size=4)
    ),
    max_leaves=8,
)


@given(values)
def test_the_fast_encoder_equals_rfc8785(value):
    assert canonical.canonicalize(value) == rfc8785.dumps(value)


def test_a_record_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(sd.Error, match="LIMIT_EXCEEDED"):
        records.encode("Loop", loop)
