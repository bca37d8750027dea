"""Disk space that is set aside for the database, so that a full store can still be opened, deleted from and collected.

The space is a file of zeros. When the disk is short, the file is emptied before each transaction and filled again
after it, so other programs have little chance to take the space. A transaction that adds to the store must `keep` the
reserve whole. Call the methods that change the file under the database's write lock.
"""

import os
import shutil
import sys
from contextlib import suppress

from cas.errors import NoSpace
from cas.limits import MIB

_LEAST, _MOST = 2 * MIB, 256 * MIB
# Writes are refused once less than this is free beside the reserve.
HEADROOM = 4 * MIB
_SMALLEST_TRANSACTION = 128 << 10


def disk_full() -> NoSpace:
    advice = "Delete something and run `sciencediscovery gc`, or free other space on that disk."
    return NoSpace("DISK_FULL", f"The store's disk is full. {advice}")


def no_room_at_all() -> NoSpace:
    advice = "Free a few megabytes on that disk. After that, `delete` and `gc` work."
    return NoSpace("DISK_FULL", f"The store's disk is full, and its reserve is missing or too small. {advice}")


class Reserve:
    def __init__(self, database: str) -> None:
        self._database = database
        self._folder = os.path.dirname(database)
        self._path = f"{self._folder}/reserve"
        self.is_lent = False

    def check_room(self) -> None:
        """Refuse unless the disk has room for the whole reserve, and for a write beside it."""
        disk = shutil.disk_usage(self._folder)
        if disk.free < _MOST + HEADROOM:
            wanted = self._wanted(disk.total)
            if disk.free + _size(self._path) < wanted + min(wanted, HEADROOM):
                raise disk_full()

    def room(self) -> int:
        """The most that a transaction can have."""
        return shutil.disk_usage(self._folder).free + _size(self._path)

    def is_spent(self) -> bool:
        return self.room() < _SMALLEST_TRANSACTION

    def can_grow(self) -> bool:
        disk = shutil.disk_usage(self._folder)
        return disk.free >= _SMALLEST_TRANSACTION and _size(self._path) < self._wanted(disk.total)

    def lend(self) -> None:
        """If the disk is short, give the reserve's space back to it."""
        with suppress(FileNotFoundError):
            disk = shutil.disk_usage(self._folder)
            if disk.free < _MOST and disk.free < self._wanted(disk.total):
                os.truncate(self._path, 0)
                self.is_lent = True

    def keep(self) -> None:
        """Make the reserve whole. If it does not fit, take what space there is, and refuse."""
        wanted = self._wanted(shutil.disk_usage(self._folder).total)
        if wanted <= _size(self._path) <= 2 * wanted:
            return
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.ftruncate(fd, min(wanted, os.fstat(fd).st_size))
            _allocate(fd, wanted)
        except OSError as error:
            with suppress(OSError):
                _allocate(fd, min(wanted, os.fstat(fd).st_size + shutil.disk_usage(self._folder).free))
            raise disk_full() from error
        finally:
            os.close(fd)

    def take_back(self) -> None:
        """Make the reserve as whole as the disk allows."""
        self.is_lent = False
        with suppress(NoSpace, OSError):
            self.keep()

    def _wanted(self, disk_size: int) -> int:
        """A deletion may write each page of the database to the log, whose pages must then fit into the database."""
        megabytes = (_size(self._database) + _size(f"{self._database}-wal")) // MIB
        return min(_LEAST + megabytes * MIB, _MOST, disk_size // 3)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def _allocate(fd: int, size: int) -> None:
    if sys.platform == "linux":
        os.posix_fallocate(fd, 0, size)
    else:
        while (end := os.fstat(fd).st_size) < size:
            os.pwrite(fd, bytes(min(MIB, size - end)), end)
