"""Several servers on PostgreSQL and a bucket: setting up, moving in, and what only a bucket has to get right."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

import sciencediscovery as sd
from cas.blobs import CHUNK, Blob, blob_of
from tests.support.harness import COMMAND, Cli, Server, environment
from tests.support.helpers import chat_turn, listing, object_path, refused, stored_files, write_files
from tests.support.services import BUCKET, PASSWORD

pytestmark = pytest.mark.local_files  # They bring their own stores.


def test_servers_that_start_together_migrate_once_and_share_logins_and_jobs(services, tmp_path):
    store = services.new_store(tmp_path / "scratch")
    with ExitStack() as running, ThreadPoolExecutor() as threads:
        starting = [threads.submit(Server, store.scratch, "--workers=1") for _ in range(2)]
        one, two = (running.enter_context(server.result()) for server in starting)
        assert store.query("SELECT count(*) - count(DISTINCT (app, name)) FROM django_migrations") == [(0,)]
        [password] = re.findall(r"with the password (\S+)", one.output + two.output)

        with httpx.Client() as browser:
            browser.get(f"{one.url}/admin/login/")
            form = {"username": "admin", "password": password}
            form["csrfmiddlewaretoken"] = browser.cookies["sciencediscovery_csrf"]
            assert browser.post(f"{one.url}/admin/login/", data=form).status_code == 302
            assert browser.get(f"{two.url}/admin/p/default/runs/").status_code == 200

        project = sd.connect(two.url, token=one.token())
        assert one.connect().read(project.put("shared")) == b"shared"
        jobs = [project.start_verify().id for _ in range(20)]
        assert {project.wait_for_job(job).status for job in jobs} == {"succeeded"}
        started = re.findall(r"Starting verify job (\d+)", one.output + two.output)
        assert sorted(map(int, started)) == jobs
    assert os.listdir(store.scratch) == []


def test_names_sort_by_their_bytes_and_the_longest_fit_in_an_index(shared_store):
    project = sd.connect(shared_store.scratch)
    target, names = project.put_record("Note", {}), ["a/B", "a/_", "a/b", "a/é", "a/😀", "A/a", "a-b", "ab"]
    for name in names:
        project.move_ref(name, target, expected=None)
    assert list(project.refs("a/")) == names[:5]

    def incompressible(first, count):
        return "".join(chr(first + int.from_bytes(os.urandom(2)) % 20_000) for _ in range(count))

    project.move_ref(incompressible(0x4E00, 512), target, expected=None)
    with project.start_run("a", run_id=incompressible(0x20000, 200)) as run:
        chat_turn(run, [], said="nul \0 and half a pair \ud800 of nitrate")
    assert [hit.run for hit in project.search("nitrate")] == [run.id]
    name = "/".join(incompressible(0x4E00, 65) for _ in range(10))
    assert project.artifacts.read(project.artifacts.declare(name, content="x")) == b"x"


def test_a_dead_writers_keys_and_parts_go_after_a_day_and_a_late_writer_is_refused(shared_store):
    project, blob = sd.connect(shared_store.scratch), blob_of(os.urandom(CHUNK + 1))
    dying = """if True:
        import os, time, sciencediscovery as sd
        from cas.blobs import Blob, blob_of
        from sciencediscovery.protocol.objects import Upload
        def chunks():
            yield from [bytes(1 << 20)] * 12
            os._exit(0)
        sd.connect().backend.call(Upload(), [blob_of(bytes(2 << 20)), Blob(blob_of(bytes(30 << 20)).ref, chunks())])
    """
    subprocess.run([sys.executable, "-c", dying], env=environment(data_dir=shared_store.scratch), check=True)

    def left():
        parts = shared_store.s3.list_multipart_uploads(Bucket=BUCKET, Prefix=shared_store.name).get("Uploads", [])
        return len(shared_store.sizes()), len(parts)

    assert (project.gc(ignore_leases=True).temporary_files, left()) == (0, (1, 1))

    def a_day_late():
        yield blob
        shared_store.query("UPDATE cas_upload SET created_at = created_at - interval '25 hours'")
        assert (project.gc(dry_run=True).temporary_files, left()) == (3, (2, 1))
        assert (project.gc().temporary_files, left()) == (3, (0, 0))

    from sciencediscovery.protocol.objects import Upload

    with refused("UPLOAD_EXPIRED"):
        project.backend.call(Upload(), a_day_late())
    assert not project.has(blob.ref)


def test_a_late_delete_cannot_hit_a_later_upload_and_a_key_with_no_row_is_let_be(shared_store):
    project = sd.connect(shared_store.scratch)
    first = object_path(shared_store.scratch, ref := project.put("again"))
    project.unpin(ref)
    assert project.gc(ignore_leases=True).objects == 1
    project.put("again")
    first.unlink()
    assert project.read(ref) == b"again"
    first.write_bytes(b"again")
    project.gc(ignore_leases=True)
    assert first.exists()


def test_the_sweeper_passes_over_an_object_that_a_writer_is_admitting(shared_store):
    from cas.objects import transact

    project, blob = sd.connect(shared_store.scratch), blob_of(b"unheld")
    project.unpin(project.put(blob.content))
    shared_store.query("DELETE FROM cas_holding")

    def admit_while_sweeping(caller):
        with transact(caller.project, [Blob(blob.ref, blob.content)]):
            assert project.gc().objects == 0

    project.backend.run(admit_while_sweeping)
    assert project.read(blob.ref) == b"unheld"


def test_wrong_settings_are_named_and_no_password_is(shared_store, data_dir, tmp_path):
    sd.connect(shared_store.scratch).put("something")
    good, url = shared_store.variables | {"data_dir": tmp_path / "other"}, shared_store.variables["database_url"]
    for changed, naming in [
        ({"s3_url": ""}, "Set both"),
        ({"database_url": url.replace("@", "%zz@")}, "must look like postgres://"),
        ({"database_url": url.replace("@", "x@")}, "authentication failed"),
        ({"s3_url": f"s3://key:{PASSWORD}@lab"}, "must look like s3://"),
        ({"s3_url": "s3://lab/mistyped"}, "STORE_MISMATCH"),
        ({"s3_url": "s3://absent"}, "NoSuchBucket"),
        ({"data_dir": data_dir}, "TWO_STORES"),
    ]:
        said = Cli(**good | changed)("serve", "--bind=127.0.0.1:0", status=1, timeout=60).stderr
        assert naming in said
        assert PASSWORD not in said
    assert "pg_dump" in Cli(**good)("backup", tmp_path / "copy", status=1).stderr


def test_a_local_store_needs_neither_library(data_dir):
    code = "import sys, sciencediscovery as sd; sd.connect().put('x'); print({'boto3', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(data_dir=data_dir)) == b"set()\n"


def test_a_dump_and_then_a_copy_of_the_bucket_restore(services, shared_store, tmp_path):
    project, restored = sd.connect(shared_store.scratch), services.new_store(tmp_path / "restored")
    with project.start_run("a") as run:
        chat_turn(run, messages := [], said="nitrate")
        programs = services.database.programs
        dump = subprocess.check_output([programs / "pg_dump", "-Fc", shared_store.variables["database_url"]])
        chat_turn(run, messages)
    for key in ["store-id", *(file.key.partition("/")[2] for file in shared_store.sizes())]:
        source = f"{BUCKET}/{shared_store.name}/{key}"
        shared_store.s3.copy_object(Bucket=BUCKET, Key=f"{restored.name}/{key}", CopySource=source)
    subprocess.run([programs / "pg_restore", "-d", restored.variables["database_url"]], input=dump, check=True)
    copy = sd.connect(restored.scratch)
    assert (copy.get_run(run.id).turns, copy.verify().faults, len(copy.search("nitrate"))) == (1, 0, 1)


def contents(data_dir):
    """SQLite's readers may leave an empty log and its index."""
    return {name: held for name, held in listing(data_dir).items() if not name.endswith((b"-shm", b"-wal"))}


def token_with_a_maker():
    from sciencediscovery.access import accounts
    from sciencediscovery.access.changes import Actor

    accounts.create_user("root", admin=True)
    return accounts.create_token(accounts.get_project("default"), "writer", by=Actor(accounts.get_user("root")))


def test_a_killed_move_goes_on_and_brings_everything_and_leaves_the_source(services, local, data_dir, work, tmp_path):
    write_files(work, {f"f{number}": str(number) for number in range(1_400)} | {"big": os.urandom(9 * CHUNK)})
    doomed = local.put("collected between the attempts")
    with local.start_run("a", workspace=work) as run:
        chat_turn(run, [], said="nitrate \0", result="1")
        version = local.artifacts.declare("big", workspace=work)
    token = local.backend.store.run(token_with_a_maker)
    assert len(local.search("nitrate")) == 1
    store = services.new_store(tmp_path / "scratch")
    move = Cli(data_dir=data_dir, **store.variables)

    with subprocess.Popen([*COMMAND, "move"], env=move.environment) as first:
        while not (store.query("SELECT to_regclass('cas_object')")[0][0] and store.query("SELECT 1 FROM cas_object")):
            assert first.poll() is None
            time.sleep(0.05)
        first.kill()
    with refused("MOVE_UNFINISHED"):
        sd.connect(store.scratch).runs()

    local.unpin(doomed)
    local.gc(ignore_leases=True)
    local.backend.store.close()
    before, count = contents(data_dir), len(stored_files(data_dir))
    done = move.json("move")
    assert (done["objects"], done["copied"], done["damaged"]) == (count, count - 999, [])
    assert contents(data_dir) == before
    assert store.query("SELECT username FROM access_token JOIN auth_user ON auth_user.id = maker_id") == [("root",)]
    assert sd.connect(store.scratch).audit_log()[1:] == local.audit_log() != []

    with Server(store.scratch, "--workers=1") as server:
        moved = sd.connect(server.url, token=token)
        assert (moved.runs(), moved.log(run.id), moved.refs()) == (local.runs(), local.log(run.id), local.refs())
        assert (moved.artifacts.get("big"), len(moved.search("nitrate"))) == (version, 1)
        assert moved.artifacts.read("big") == (work / "big").read_bytes()
        with moved.start_run("a") as later:
            chat_turn(later, [])
        assert not moved.has(doomed)


def test_a_move_refuses_damage_a_busy_source_and_another_store(services, shared_store, local, data_dir, tmp_path):
    from sciencediscovery.store.moving import move
    from sciencediscovery.store.opening import Store

    kept, lost = local.put("kept"), local.put("lost")
    object_path(data_dir, lost).write_bytes(b"rot!")
    store = services.new_store(tmp_path / "target")
    opened = Store(store.scratch, prepared=False)
    with refused("OBJECT_DAMAGED", "quarantine"):
        opened.run(lambda: move(data_dir, print))
    local.quarantine(lost.digest)
    with refused("STORE_IN_USE"):
        opened.run(lambda: move(data_dir, local.put))
    assert [lost.digest in detail for detail in opened.run(lambda: move(data_dir, print)).damaged] == [True]
    moved = sd.connect(store.scratch)
    assert (moved.read(kept), moved.read(moved.put("lost"))) == (b"kept", b"lost")
    again = opened.run(lambda: move(data_dir, print))
    assert (again.was_moved_before, again.copied, again.damaged) == (True, 0, [])
    local.put("later")
    with refused("DESTINATION_NOT_EMPTY", "recorded more"):
        opened.run(lambda: move(data_dir, print))
    with refused("DESTINATION_NOT_EMPTY", "another store"):
        Store(shared_store.scratch).run(lambda: move(data_dir, print))
