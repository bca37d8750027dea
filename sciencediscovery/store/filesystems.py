"""The filesystems that cannot hold a data directory.

SQLite's processes coordinate through a file that they all map into memory. That needs one kernel to keep the file.
Where another machine, a virtual machine's host or a FUSE program keeps it, the database can be corrupted silently.
"""

import os
from pathlib import Path

from cas.errors import Conflict
from sciencediscovery import config

MOUNTS = Path("/proc/self/mounts")

_NETWORK = {
    "afs",
    "beegfs",
    "ceph",
    "cifs",
    "gfs2",
    "glusterfs",
    "gpfs",
    "lustre",
    "nfs",
    "nfs4",
    "ocfs2",
    "panfs",
    "smb3",
    "wekafs",
}
# A host's folders as WSL, Docker Desktop, Podman, VirtualBox, Parallels and VMware show them.
_SHARED_WITH_A_HOST = {"9p", "drvfs", "fakeowner", "prl_fs", "vboxsf", "virtiofs", "vmhgfs"}
# This one is the root of a rootless container, and lies on a local disk.
_LOCAL_FUSE = "fuse.fuse-overlayfs"


def require_local(data_dir: Path) -> None:
    """Only Linux lists its mounts in a file, so elsewhere this checks nothing."""
    if not MOUNTS.exists():
        return
    kind = _filesystem_of(data_dir)
    is_fuse = kind.startswith("fuse") and kind != _LOCAL_FUSE
    if (is_fuse or kind in _NETWORK | _SHARED_WITH_A_HOST) and kind != config.setting("ALLOW_FILESYSTEM"):
        message = (
            f"{data_dir} is on {kind}, where SQLite can corrupt its database. Set SCIENCEDISCOVERY_DATA_DIR to a "
            "folder on a local disk (in WSL your Linux home, in Docker a named volume), and copy there any store "
            "that you have. Or connect to a server."
        )
        raise Conflict("NETWORK_FILESYSTEM", message)


def _filesystem_of(folder: Path) -> str:
    path = os.path.realpath(folder) + "/"
    deepest = filesystem = ""
    for line in filter(None, os.fsdecode(MOUNTS.read_bytes()).split("\n")):
        _device, escaped, kind, *_options = line.split(" ")
        mount_point = escaped.replace("\\040", " ").rstrip("/") + "/"
        # Of two mounts at the same point, the later one hides the earlier.
        if path.startswith(mount_point) and len(mount_point) >= len(deepest):
            deepest, filesystem = mount_point, kind
    return filesystem
