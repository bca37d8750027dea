"""Running a command, with its output shown as it comes and kept in files."""

import codecs
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple, TextIO

from cas.blobs import CHUNK

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5


class Ended(NamedTuple):
    exit_code: int  # As a shell reports it: 127 if there is no such program, 128 + N after signal N.
    is_cancelled: bool = False
    interrupt: KeyboardInterrupt | None = None  # For the caller to raise, once it has recorded the command.

    @property
    def status(self) -> Literal["succeeded", "failed", "cancelled"]:
        if self.is_cancelled:
            return "cancelled"
        return "failed" if self.exit_code else "succeeded"


class Tee:
    """Writes output to a file, and also shows it on `echo` if there is one."""

    def __init__(self, file: IO[bytes], echo: TextIO | None) -> None:
        self._file = file
        self._echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        if self._echo:
            self._echo.flush()
            if hasattr(self._echo, "buffer"):
                self._echo.buffer.write(chunk)
            else:  # A notebook's streams take only text.
                self._echo.write(self._decoder.decode(chunk))
            self._echo.flush()


def run(
    command: Sequence[str], folder: Path, variables: Mapping[str, str], out: Tee, err: Tee, timeout: float | None
) -> Ended:
    # With a timeout the command gets its own process group, so that we can stop its children too. Otherwise it stays in
    # our group, where it can use the terminal.
    group = None if timeout is None else 0
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(command, cwd=folder, env=variables, stdout=pipe, stderr=pipe, process_group=group)  # noqa: S603
    except OSError as error:
        err.write(os.fsencode(f"{command[0]}: {error.strerror}\n"))
        return Ended(127 if isinstance(error, FileNotFoundError) else 126)
    assert process.stdout
    assert process.stderr
    interrupt, has_ended = None, False

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            if group is None:
                process.send_signal(number)
            else:
                os.killpg(process.pid, number)

    with process, selectors.DefaultSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ, out)
        pipes.register(process.stderr, selectors.EVENT_READ, err)
        try:
            try:
                has_ended = _copy_output(process, pipes, timeout)
            except KeyboardInterrupt as caught:
                has_ended, interrupt = False, caught
                _copy_output(process, pipes, 0.25)  # The command may have got the Ctrl-C too, so let it end.
            if not has_ended:
                send(signal.SIGTERM)
                _copy_output(process, pipes, _GRACE_SECONDS)
        finally:
            if not has_ended:
                send(signal.SIGKILL)
    code = process.returncode  # Negative if a signal ended the command.
    return Ended(128 - code if code < 0 else code, not has_ended, interrupt)


def _copy_output(process: "subprocess.Popen[bytes]", pipes: selectors.BaseSelector, timeout: float | None) -> bool:
    """Copy output until the command ends, or return False after `timeout`. Its background processes are not awaited."""
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    while True:
        has_ended = process.poll() is not None
        wait = 0 if has_ended else _POLL_SECONDS
        ready = pipes.select(wait) if pipes.get_map() else []
        for key, _events in ready:
            try:
                chunk = os.read(key.fd, CHUNK)
                key.data.write(chunk)
            except BrokenPipeError:
                # Our own output was closed, as in `| head`. Close the command's pipe, so that it gets the same error.
                chunk = b""
            if not chunk:
                pipes.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]
        if has_ended or time.monotonic() > deadline:
            return has_ended
        if not pipes.get_map():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
