"""Downloads go on where they broke off, and a resumed one is as well checked as a whole one."""

import os
import subprocess

import pytest

import sciencediscovery as sd
from cas import parts
from cas.blobs import CHUNK, blob_of
from sciencediscovery.web.pages import links
from tests.support.harness import Cli
from tests.support.helpers import chat_turn, flip_byte, listing, object_path, program, refused, write_files
from tests.support.relays import relay


def route(ref):
    return f"blobs/{ref.pool}/{ref.digest}"


def test_a_range_is_served_as_rfc_9110_says(remote, http):
    ref = remote.put(content := os.urandom(size := 2 * CHUNK + 9))
    served = {
        "0-0": (0, 1),
        "5-": (5, size),
        "-7": (size - 7, size),
        f"-{size + 1}": (0, size),
        f"{CHUNK - 1}-{2 * CHUNK}": (CHUNK - 1, 2 * CHUNK + 1),
        f"{size - 1}-{9 * size}": (size - 1, size),
    }
    for asked, (start, stop) in served.items():
        response = http.get(route(ref), headers={"Range": f"bytes={asked}", "If-Range": f'"{ref.digest}"'})
        assert (response.status_code, response.headers["Content-Range"]) == (206, f"bytes {start}-{stop - 1}/{size}")
        assert response.content == content[start:stop]
    for asked in (f"{size}-", "-0"):
        response = http.get(route(ref), headers={"Range": f"bytes={asked}"})
        assert (response.status_code, response.headers["Content-Range"]) == (416, f"bytes */{size}")
    ignored = [{"Range": text} for text in ("bytes=9-1", "bytes=0-1,5-6", "bytes=-", "lines=1-", "bytes=" + "9" * 5000)]
    for headers in [*ignored, {"Range": "bytes=5-", "If-Range": '"other"'}]:
        response = http.get(route(ref), headers=headers)
        assert (response.status_code, response.content == content) == (200, True)
    for response in (http.head(route(ref)), http.get(route(ref))):
        assert (response.headers["Accept-Ranges"], response.headers["ETag"]) == ("bytes", f'"{ref.digest}"')


def test_a_pages_download_takes_a_range(local, visit):
    response = visit.client.get(links.download("default", local.put(b"0123456789")), headers={"Range": "bytes=7-"})
    assert (response.status_code, response.getvalue()) == (206, b"789")


def test_curl_resumes_a_download_but_never_completes_a_damaged_one(server, remote, http, tmp_path):
    ref, saved = remote.put(content := os.urandom(4 * CHUNK)), tmp_path / "saved"
    login = f"Authorization: {http.headers['Authorization']}"
    curl = [program("curl"), "-fsS", "-C", "-", "-o", saved, "-H", login, f"{http.base_url}{route(ref)}"]
    saved.write_bytes(content[:1000])
    subprocess.run(curl, check=True)
    assert saved.read_bytes() == content

    flip_byte(object_path(server.data_dir, ref))  # In the part that curl has already.
    saved.write_bytes(b"?" + content[1:1000])
    for _ in range(3):
        assert subprocess.run(curl, check=False).returncode != 0
    assert saved.stat().st_size < len(content)
    assert [report.digest for report in remote.corruption_reports()] == [ref.digest]

    (tmp_path / "copy").write_bytes(content)
    assert len(sd.connect(server.data_dir).repair(tmp_path / "copy").repaired) == 1
    assert subprocess.run(curl, check=False).returncode != 0  # What it has saved is still damaged.
    again = http.get(route(ref), headers={"Range": "bytes=1000-", "If-Range": f'"{ref.digest}"'})  # As a browser asks.
    assert (again.status_code, again.content == content) == (200, True)
    assert http.get(route(ref), headers={"Range": "bytes=1000-"}, params={"verify": False}).content == content[1000:]


def test_a_short_range_of_a_damaged_object_is_refused(server, remote, http):
    flip_byte(object_path(server.data_dir, ref := remote.put(os.urandom(100))))
    assert http.get(route(ref), headers={"Range": "bytes=50-60"}).json()["code"] == "OBJECT_DAMAGED"


def test_a_part_is_refused_if_the_object_was_repaired_after_it_was_read():
    blob = blob_of(b"0123456789")
    with refused("OBJECT_DAMAGED", "changed while"):
        list(parts.verified_part(blob.ref, range(2, 5), [b"2?4"], blob.chunks()))


class Cutter:
    """Cuts each connection after `limit` bytes of replies."""

    def __init__(self, limit):
        self.limit, self.cuts, self.passed = limit, 0, 0

    def __call__(self, chunks):
        left = self.limit
        for chunk in chunks:
            self.passed += min(left, len(chunk))
            yield chunk[:left]
            if (left := left - len(chunk)) <= 0:
                self.cuts += 1
                return


def test_every_streamed_read_gets_through_a_link_that_keeps_breaking(server, remote, project_name, work, tmp_path):
    files = {f"f{number}": os.urandom(5_000) for number in range(100)}
    write_files(work, files | {"empty": b"", "medium": os.urandom(700_000), "large": os.urandom(2 * CHUNK)})
    with remote.start_run("a", workspace=work) as run:
        chat_turn(run, [])
    remote.artifacts.declare("large", workspace=work)
    token = server.token(project_name)
    (tmp_path / "other").mkdir()
    with relay(server, cutter := Cutter(300_000)) as url:
        project = sd.connect(url, token=token)
        project.restore(run.id, tmp_path / "restored")
        assert cutter.cuts >= 10
        assert cutter.passed < 1.1 * sum(path.stat().st_size for path in work.iterdir())  # Little is sent twice.
        project.fork(run.id, 0, workspace=tmp_path / "fork")
        project.export_run(run.id, tmp_path / "cut.tar", allow_secrets=True)
        assert project.artifacts.read("large") == (work / "large").read_bytes()
        Cli(url=url, token=token)("artifact", "materialize", "large", "got", "--workspace", tmp_path / "other")
    assert listing(tmp_path / "restored") == listing(tmp_path / "fork") == listing(work)
    assert (tmp_path / "other/got").read_bytes() == (work / "large").read_bytes()
    remote.export_run(run.id, tmp_path / "whole.tar", allow_secrets=True)
    assert (tmp_path / "cut.tar").read_bytes() == (tmp_path / "whole.tar").read_bytes()


def read_through(url, server, project_name, ref):
    project = sd.connect(url, token=server.token(project_name), retry_seconds=0.5)
    return [blob.read() for blob in project.backend.fetch([ref])]


def without_ranges(chunks):
    return (chunk.replace(b"\r\nRange:", b"\r\nOther:") for chunk in chunks)


def test_a_download_that_gets_no_further_is_given_up(server, remote, project_name):
    ref = remote.put(os.urandom(2 * CHUNK))
    with relay(server, Cutter(300_000), requests=without_ranges) as url, refused("DOWNLOAD_INCOMPLETE", "broke after"):
        read_through(url, server, project_name, ref)


def test_a_proxy_that_ignores_the_range_does_no_harm(server, remote, project_name):
    ref, cutter = remote.put(content := os.urandom(2 * CHUNK)), Cutter(300_000)
    with relay(server, lambda chunks: chunks if cutter.cuts else cutter(chunks), requests=without_ranges) as url:
        assert read_through(url, server, project_name, ref) == [content]
    assert cutter.cuts == 1


@pytest.mark.parametrize("size", [500_000, 2 * CHUNK])
def test_damage_is_named_though_the_link_breaks_too(server, remote, project_name, size):
    flip_byte(object_path(server.data_dir, ref := remote.put(os.urandom(size))))
    with relay(server, Cutter(300_000)) as url, refused("OBJECT_DAMAGED"):
        read_through(url, server, project_name, ref)
