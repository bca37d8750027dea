"""Small things that many tests need."""

import hashlib
import os
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import sciencediscovery as sd
from tests.support.harness import ROOT, SHARED_STORES


def shared(name):
    """A public test file from the folder beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    return found or pytest.skip(f"{name} is not installed")


@contextmanager
def refused(code, naming=""):
    with pytest.raises(sd.Error) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert naming in caught.value.message


def write_files(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def stored_files(data_dir):
    """The size of every object in a data directory, by path."""
    if store := SHARED_STORES.get(data_dir):
        return store.sizes()
    return {path: path.stat().st_size for path in Path(data_dir).glob("versioning/*/blobs/sha256/*")}


def object_path(data_dir, ref):
    if store := SHARED_STORES.get(data_dir):
        return store.file_of(ref)
    return Path(data_dir, "versioning", ref.pool, "blobs", "sha256", ref.hex)


def flip_byte(path):
    with open(path, "r+b") if isinstance(path, str | Path) else path.edited() as file:
        first = file.read(1)
        file.seek(0)
        file.write(bytes([first[0] ^ 1]))


def chat_turn(run, messages, said="ok", result=None):
    """One turn in the OpenAI chat dialect, with a tool call if there is a `result`. It extends `messages`."""
    with run.turn({"model": "m", "messages": messages}) as turn:
        message = {"role": "assistant", "content": said}
        call = {"id": f"call_{turn.index}", "type": "function", "function": {"name": "tool", "arguments": "{}"}}
        if result is not None:
            message["tool_calls"] = [call]
        turn.model_result({"choices": [{"message": message}], "usage": {"prompt_tokens": 10, "completion_tokens": 2}})
        messages.append(message)
        if result is not None:
            turn.tool_result(call, result)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return turn


def listing(root):
    """All that a tree keeps of a folder, found without any of our code."""
    found = {}
    for folder, folders, files in os.walk(os.fsencode(root)):
        for path in (os.path.join(folder, name) for name in folders + files):
            name = os.path.relpath(path, os.fsencode(root))
            if os.path.islink(path):
                found[name] = os.readlink(path)
            elif os.path.isdir(path):
                found[name] = "folder"
            else:
                with open(path, "rb") as file:
                    found[name] = (hashlib.file_digest(file, "sha256").digest(), os.stat(path).st_mode & 0o111)
    return found


def cut_off(http, method, route, headers, pieces):
    """Send the start of a request, stop sending, and return the answer."""
    url = urlsplit(f"{http.base_url}{route}")
    head = {"Host": url.netloc, "Authorization": http.headers["Authorization"], "Connection": "close", **headers}
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall(
            "\r\n".join([f"{method} {url.path} HTTP/1.1", *(f"{k}: {v}" for k, v in head.items()), "\r\n"]).encode()
        )
        for piece in pieces:
            connection.sendall(piece)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read().decode()
