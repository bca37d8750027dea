import json
import re
import shutil
import subprocess
import time

import pytest

from tests.support.harness import Server
from tests.support.helpers import chat_turn, program, refused, write_files


@pytest.fixture
def registry(tmp_path):
    """The address of a real registry on a free loopback port."""
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}},
        "http": {"addr": "127.0.0.1:0"},
    }
    (config := tmp_path / "registry.yml").write_text(json.dumps(settings))
    with open(log := tmp_path / "registry.log", "w") as output:
        process = subprocess.Popen([program("docker-registry"), "serve", config], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 30
        while not (found := re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        yield found[1]
    finally:
        process.kill()
        process.wait()


def copy(source, destination):
    command = [program("skopeo"), "copy", "--src-tls-verify=false", "--dest-tls-verify=false", source, destination]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_run_moves_through_a_registry_to_another_server_and_goes_on(
    remote, registry, empty_store, work, tmp_path, scale
):
    files = {f"plate-{number % 50}/{number}.csv": f"well,{number}\n" for number in range(scale(300, 20_000))}
    with remote.start_run("analyst", workspace=write_files(work, files), state={"plan": ["count"]}) as run:
        chat_turn(run, [{"role": "user", "content": "go"}], "first", result="counted")
    exported = remote.export_run(run.id, tmp_path / "out")
    assert (tmp_path / "out/blobs/sha256" / exported.digest[7:]).stat().st_size < 1_000

    copy(f"oci:{tmp_path}/out:latest", f"docker://{registry}/lab/runs:{run.id}")
    copy(f"docker://{registry}/lab/runs@{exported.digest}", f"oci-archive:{tmp_path}/in.tar")

    with Server(shutil.copytree(empty_store, tmp_path / "far"), "--workers", "1") as server:
        far = server.connect()
        assert far.import_path(tmp_path / "in.tar").runs == [run.id]
        assert far.validate_closure(run.id) == remote.validate_closure(run.id)
        with far.resume(run.id, workspace=tmp_path / "there") as again:
            assert again.state == {"plan": ["count"]}
            chat_turn(again, again.messages, "second")
        assert [turn.said for turn in far.log(run.id)] == ["first", "second"]
        verified = far.verify()
        assert verified.checked > len(files) and not verified.damaged
    assert all((tmp_path / "there" / name).read_text() == content for name, content in files.items())


def test_a_tag_chooses_among_the_runs_of_one_layout(local, remote, tmp_path):
    for name in ("one", "two"):
        local.export_run(local.start_run("a", run_id=name).id, tmp_path / f"{name}.tar")
        copy(f"oci-archive:{tmp_path}/{name}.tar", f"oci:{tmp_path}/both:{name}")
    with refused("TAG_REQUIRED", "one, two"):
        remote.import_path(tmp_path / "both")
    assert remote.import_path(tmp_path / "both", tag="two").runs == ["two"]
