"""Getting out of a full disk with `delete` and `gc`."""

import os
import re
from datetime import UTC, datetime

import httpx
import pytest

import sciencediscovery as sd
from tests.support.disks import fill, on_a_small_disk
from tests.support.harness import Cli, Server
from tests.support.helpers import chat_turn, refused, write_files

pytestmark = pytest.mark.local_files


def record(project, name, work, megabytes):
    with project.start_run("a", run_id=name, workspace=write_files(work, {"f": os.urandom(megabytes << 20)})) as run:
        chat_turn(run, [], said="nitrate")


def filled_by_the_store(disk, work):
    project, cli = sd.connect(disk / "store"), Cli(data_dir=disk / "store")
    record(project, "large", work, 6)
    with refused("DISK_FULL", "gc"):
        for number in range(200):
            project.put(os.urandom(200_000 + number))
    assert (disk / "store/versioning/reserve").stat().st_size >= 2 << 20
    project.backend.store.close()
    fill(disk)
    assert "1 turn was not searched" in cli("search", "nitrate", timeout=60).stderr
    cli("delete", "run", "large", "--yes")
    fill(disk)
    assert cli.json("gc")["bytes"] > 6 << 20
    assert (disk / "store/versioning/reserve").stat().st_size >= 2 << 20
    (disk / "ballast").unlink()
    assert project.read(project.put("room again")) == b"room again"
    assert project.verify(everything=True).faults == 0


def test_the_command_deletes_and_collects_on_a_full_disk(tmp_path):
    on_a_small_disk(filled_by_the_store, tmp_path)


def submit(browser, path, **fields):
    hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', browser.get(path).text)
    assert browser.post(path, data=dict(hidden) | fields).status_code == 302


def filled_under_a_server(disk, work):
    with Server(disk / "store", "--workers=1") as server, httpx.Client(base_url=server.url) as browser:
        project, operator = server.connect(), server.connect(role="operator")
        record(project, "by-rest", work, 4)
        record(project, "by-page", work, 4)
        fill(disk)
        health = browser.get("/healthz")
        assert (health.status_code, health.json()["code"]) == (503, "DISK_FULL")
        with refused("DISK_FULL"):
            project.put("more")

        submit(browser, "/admin/login/", username="admin", password=server.wait_for(r"with the password (\S+)")[1])
        submit(browser, "/admin/p/default/delete/run/by-page/")
        project.delete_run("by-rest")
        for _ in range(300):  # Together, these small writes are larger than the reserve.
            server.store.run(add_a_small_row)
        assert operator.gc().bytes > 8 << 20
        assert browser.get("/healthz").status_code == 200
        record(project, "later", work, 1)


def add_a_small_row():
    from cas.models import Job

    Job.objects.create(key=os.urandom(8).hex(), kind="verify", status="cancelled")


def test_a_server_shows_a_full_disk_and_lets_an_admin_log_in_delete_and_collect(tmp_path):
    on_a_small_disk(filled_under_a_server, tmp_path)


def filled_without_a_reserve(disk, work):
    project, reserve = sd.connect(disk / "store"), disk / "store/versioning/reserve"
    record(project, "large", work, 6)
    queued = project.start_gc()

    from cas.models import Job

    project.backend.store.run(lambda: Job.objects.update(created_at=datetime(2020, 1, 1, tzinfo=UTC)))
    reserve.unlink()
    fill(disk)
    with refused("DISK_FULL", "a few megabytes"):
        project.get_job(queued.id)
    project.backend.store.close()
    fill(disk)
    cli = Cli(data_dir=disk / "store")
    assert "DISK_FULL" in cli("delete", "run", "large", "--yes", status=1).stderr

    os.truncate(disk / "ballast", (disk / "ballast").stat().st_size - (1 << 20))
    cli("delete", "run", "large", "--yes")
    assert project.gc().bytes > 6 << 20
    assert reserve.stat().st_size >= 2 << 20


def test_a_full_store_without_a_reserve_says_what_it_needs_and_then_gets_one(tmp_path):
    on_a_small_disk(filled_without_a_reserve, tmp_path)


def test_the_reserve_comes_with_the_first_write_and_is_not_backed_up(local, cli, data_dir, tmp_path):
    local.runs()
    assert not list(data_dir.rglob("reserve"))
    local.put("x")
    assert [path.stat().st_size for path in data_dir.rglob("reserve")] == [2 << 20]
    cli("backup", tmp_path / "copy")
    assert not list((tmp_path / "copy").rglob("reserve"))
