"""Which filesystems may hold a data directory. The tests write their own table of mounts."""

import pytest

import sciencediscovery as sd
from sciencediscovery.store import filesystems
from tests.support.helpers import refused


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """`mount(name, kind)` makes a folder of that name look like a filesystem of that kind."""
    table = tmp_path / "mounts"
    table.write_text("/dev/a / ext4 rw 0 0\n")
    monkeypatch.setattr(filesystems, "MOUNTS", table)

    def add(name, kind):
        escaped = str(tmp_path / name).replace(" ", "\\040")
        table.write_text(f"{table.read_text()}device {escaped} {kind} rw 0 0\n")
        return tmp_path / name

    return add


@pytest.mark.parametrize(
    "kind", ["nfs4", "cifs", "9p", "drvfs", "virtiofs", "fakeowner", "fuse", "fuseblk", "fuse.sshfs", "fuse.rclone"]
)
def test_a_filesystem_that_can_corrupt_sqlite_is_refused_before_any_write(mount, kind):
    folder = mount("our lab", kind)
    with refused("NETWORK_FILESYSTEM", f"is on {kind},"):
        sd.connect(folder / "store").runs()
    assert not folder.exists()


def test_the_nearest_mount_decides_and_links_are_followed(mount, tmp_path):
    share = mount("lab", "nfs4")
    for kind in ("xfs", "overlay", "fuse.fuse-overlayfs"):
        filesystems.require_local(mount(f"lab/{kind}", kind) / "store")
    filesystems.require_local(tmp_path / "laboratory")
    (tmp_path / "link").symlink_to(share)
    with refused("NETWORK_FILESYSTEM", "nfs4"):
        filesystems.require_local(tmp_path / "link/store")


def test_one_kind_can_be_allowed_by_name(mount, monkeypatch):
    monkeypatch.setenv("SCIENCEDISCOVERY_ALLOW_FILESYSTEM", "9p")
    assert sd.connect(mount("sandbox", "9p")).runs() == []
    with refused("NETWORK_FILESYSTEM", "nfs4"):
        sd.connect(mount("share", "nfs4")).runs()
