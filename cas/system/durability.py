"""The system calls that make files survive a power cut, and that keep processes out of each other's way."""

import ctypes
import errno
import fcntl
import os
import re
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_KERNEL_VERSION = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
# Before Linux 5.8, `syncfs` does not report a failed write.
CAN_SYNC_FILESYSTEM = sys.platform == "linux" and _KERNEL_VERSION >= [5, 8]
SYNC_EACH_UP_TO = 128
_SYNC_FILE_RANGE_WRITE = 2
# How a filesystem, such as an SMB share, says that it has no drive to flush or cannot sync a directory.
_CANNOT_FLUSH = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)
LARGE = 16 << 20  # A longer file is dropped from the page cache in steps of this size, as it streams.


def start_writeback(fd: int) -> None:
    """Start writing a file to disk now, so that the sync which follows has less to wait for."""
    if sys.platform == "linux":
        _libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def release_cache(fd: int, up_to: int) -> None:
    """Start writing out a file's first `up_to` bytes, and drop those that are on disk already from the page cache.

    A large file that streams through then reuses a few pages, rather than evicting everything else.
    """
    if sys.platform == "linux":
        os.posix_fadvise(fd, 0, up_to, os.POSIX_FADV_DONTNEED)


def syncs_each(files: int) -> bool:
    """Whether to fsync each file of a batch. `sync_filesystem` is faster, but also waits for other programs' writes."""
    return files <= SYNC_EACH_UP_TO or not CAN_SYNC_FILESYSTEM


def sync_filesystem(fd: int) -> None:
    """Sync the whole filesystem that holds `fd`. Raises if any write there has failed since `fd` was opened."""
    if _libc.syncfs(fd):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def sync(fd: int) -> None:
    """Make a file or directory durable. For many files, `os.fsync` each and then call `flush_drive` once."""
    os.fsync(fd)
    flush_drive(fd)


def flush_drive(fd: int) -> None:
    """On macOS, `fsync` leaves data in the drive's own cache. This empties the cache of the drive that holds `fd`."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _CANNOT_FLUSH:
                raise


def sync_directory(path: str | Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync(fd)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise
    finally:
        os.close(fd)


def write_all(fd: int, chunk: bytes) -> None:
    written = os.write(fd, chunk)
    while written < len(chunk):
        written += os.write(fd, memoryview(chunk)[written:])


def write_chunks(fd: int, chunks: Iterable[bytes], size: int) -> None:
    """A large file is written by a second thread, so that this one can meanwhile receive and hash."""
    if size <= LARGE:
        for chunk in chunks:
            write_all(fd, chunk)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(1) as writer:
        writes = deque[Future[None]]()
        written = 0
        for chunk in chunks:
            writes.append(writer.submit(write_all, fd, chunk))
            written += len(chunk)
            if written % LARGE < len(chunk):  # This chunk crossed a multiple of LARGE.
                writes.append(writer.submit(release_cache, fd, written))
            while len(writes) > 4:
                writes.popleft().result()
        for write in writes:
            write.result()


def make_directory(path: Path) -> None:
    """Create `path` and its parents durably. Only their owner may open them."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_directory(path.parent)


def write_once(path: Path, content: bytes) -> bytes:
    """Create a small file durably unless it exists, and return what it holds."""
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp", buffering=0) as temporary:
            write_all(temporary.fileno(), content)
            sync(temporary.fileno())
            with suppress(FileExistsError):
                os.link(temporary.name, path)
        sync_directory(path.parent)
    return path.read_bytes()


def locked(path: str | Path, *, shared: bool = False) -> AbstractContextManager[int]:
    """Hold the `flock` of a file or directory that exists. A crash frees it."""
    return _flocked(path, os.O_RDONLY, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def locked_file(path: str | Path) -> AbstractContextManager[int]:
    """Hold the exclusive `flock` of a file, creating it if need be. NFS grants that only to a writer of the file."""
    return _flocked(path, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)


@contextmanager
def _flocked(path: str | Path, flags: int, operation: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        fcntl.flock(fd, operation)
        yield fd
    finally:
        # Closing is not enough: a child forked in the meantime has the same open file.
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)
