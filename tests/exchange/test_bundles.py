import json
import zipfile

import pytest

from sciencediscovery.exchange.bundles.archives import verify
from tests.support.harness import Cli
from tests.support.helpers import refused


@pytest.fixture
def bundle(local, tmp_path):
    local.artifacts.declare("a.csv", content="1,2")
    local.artifacts.declare("r.md", content="one", inputs=["a.csv"])
    local.artifacts.declare("r.md", content="two", inputs=["r.md"])
    local.export_bundle("r.md", tmp_path / "b.zip", with_inputs=True)
    return tmp_path / "b.zip"


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    members["manifest.json"] = json.dumps(manifest, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_a_bundle_is_the_same_from_any_store(bundle, remote, tmp_path):
    assert [remote.import_bundle(bundle).added for _ in range(2)] == [3, 0]
    remote.export_bundle(["r.md@1", "r.md", "a.csv"], tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == bundle.read_bytes()
    with refused("DESTINATION_EXISTS"):
        remote.export_bundle("a.csv", bundle)


def test_verify_needs_no_store_and_ignores_packaging(bundle, tmp_path):
    rewrite(bundle, lambda _manifest, _members: None)
    assert Cli(data_dir=tmp_path / "none").json("bundle", "verify", bundle)["verified_artifacts"] == 3
    assert not (tmp_path / "none").exists()


def test_every_fault_is_found_and_nothing_is_imported(bundle, remote):
    def spoil(manifest, members):
        del manifest["verification_policy"], members["files/v1/a.csv"]
        members.update({"files/v1/r.md": b"eno", "files/v2/r.md": b"longer"})
        first = manifest["artifacts"][0]
        manifest["artifacts"] += [first | {"logical_path": path} for path in ("../x", "/x", "a\\b", "C:x", "file:///x")]
        manifest["artifacts"] += [first | {"size_bytes": -1, "raw_byte_digest": "x"}]

    rewrite(bundle, spoil)
    assert sorted(finding.category for finding in verify(bundle).errors) == [
        "artifact-size-mismatch",
        "checksum-mismatch",
        "invalid-artifact-digest",
        *["invalid-artifact-path"] * 5,
        "missing-artifact",
        "missing-required-section",
        "negative-artifact-size",
        "stale-manifest-digest",
    ]
    with refused("INVALID_BUNDLE"):
        remote.import_bundle(bundle)
    assert remote.artifacts.list() == []


def test_import_never_overwrites(bundle, remote):
    remote.artifacts.declare("r.md", content="mine")
    with refused("DESTRUCTIVE_OVERWRITE", "r.md"):
        remote.import_bundle(bundle)
    assert len(remote.artifacts.log()) == 1


def test_an_input_that_is_here_already_joins_the_lineage(bundle, remote):
    mine = remote.artifacts.declare("a.csv", content="1,2")
    assert remote.import_bundle(bundle).added == 2
    assert mine.version_id in {node.id for node in remote.artifacts.lineage("r.md").nodes}
