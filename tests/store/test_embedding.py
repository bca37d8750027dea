"""The SDK in the places where scientists run code."""

import asyncio
import multiprocessing
import shutil
import subprocess
import sys

import pytest

import sciencediscovery as sd
from cas.db import sql
from tests.support.harness import environment
from tests.support.helpers import chat_turn, listing, refused, stored_files, write_files


def record(project):
    with project.start_run(agent="a") as run:
        for _ in range(3):
            chat_turn(run, [])
    return project.read_turn(run.id, 2).model_result


def test_it_works_inside_an_event_loop_as_in_a_notebook(project):
    async def cell():
        return [record(project), await asyncio.to_thread(record, project)]

    assert all(asyncio.run(cell()))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_it_works_in_forked_children(project):
    record(project)
    children = [multiprocessing.get_context("fork").Process(target=record, args=(project,)) for _ in range(3)]
    for child in children:
        child.start()
    record(project)
    for child in children:
        child.join()
    assert [run.turns for run in project.runs()] == [3] * 5


def run_script(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=environment(), capture_output=True, text=True, check=True
    )
    return done.stdout + done.stderr


def test_a_process_with_few_descriptors_left_records_and_forks(data_dir, work, tmp_path):
    script = """if True:
        import os, resource, sys, sciencediscovery as sd
        project = sd.connect(sys.argv[1])
        run = project.start_run("a", workspace=sys.argv[2])
        resource.setrlimit(resource.RLIMIT_NOFILE, [len(os.listdir("/proc/self/fd")) + 14] * 2)
        with run.turn("Hello.") as turn:
            turn.model_result("Hello.")
        print(len(os.listdir(project.fork(run.id, 0, workspace=sys.argv[3]).workspace)))
    """
    write_files(work, {f"{number}": f"{number}" for number in range(60)})
    assert run_script(script, data_dir, work, tmp_path / "fork") == "60\n"


def test_collection_removes_the_bytes_even_after_the_main_thread_has_ended(local, data_dir):
    script = """if True:
        import sys, threading, sciencediscovery as sd
        (project := sd.connect(sys.argv[1])).gc(dry_run=True)
        threading.Thread(target=lambda: (threading.main_thread().join(), project.gc(ignore_leases=True))).start()
    """
    local.unpin(local.put("private"))
    assert (run_script(script, data_dir), stored_files(data_dir)) == ("", {})


@pytest.mark.parametrize(
    "at_the_end",
    ["atexit.register(save)", "threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()"],
)
def test_many_files_are_snapshotted_as_the_program_ends(local, data_dir, work, tmp_path, at_the_end):
    write_files(work, {f"{number}.txt": str(number) for number in range(1_000)})
    script = f"""if True:
        import atexit, sys, threading, sciencediscovery as sd
        (project := sd.connect(sys.argv[1])).runs()
        def save(): print(project.snapshot(sys.argv[2]).digest)
        {at_the_end}
    """
    local.restore(run_script(script, data_dir, work).strip(), tmp_path / "back")
    assert listing(tmp_path / "back") == listing(work)


@pytest.mark.local_files
def test_a_data_directory_that_has_vanished_is_not_created_again(local, data_dir, tmp_path):
    local.runs()
    local.backend.store.close()
    data_dir.rename(tmp_path / "moved")
    with refused("FILE_ERROR", str(data_dir)):
        local.runs()
    assert not data_dir.exists()


def test_two_data_directories_stay_apart(local, tmp_path, empty_store):
    other = sd.connect(shutil.copytree(empty_store, tmp_path / "other"))
    record(local)
    assert (len(local.runs()), other.runs()) == (1, [])


def test_processes_that_meet_an_empty_directory_together_create_one_store(tmp_path):
    script = "import sciencediscovery as sd; sd.connect().start_run('a')"
    racers = [
        subprocess.Popen([sys.executable, "-c", script], env=environment(data_dir=tmp_path / "new")) for _ in range(3)
    ]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert len(sd.connect(tmp_path / "new").runs()) == 3


def test_another_django_project_uses_a_server_and_is_told_so(server, project_name, tmp_path):
    script = f"""
import django, django.conf, sciencediscovery as sd
django.conf.settings.configure(INSTALLED_APPS=["django.contrib.contenttypes"]); django.setup()
print(sd.connect().start_run("a").status)
try: sd.connect({str(tmp_path)!r}).runs()
except sd.Error as error: print(error.code)
"""
    variables = environment(url=server.url, token=server.token(project_name))
    assert subprocess.check_output([sys.executable, "-c", script], env=variables, text=True).split() == [
        "running",
        "EMBEDDED_IN_DJANGO",
    ]


def test_a_database_and_objects_of_different_stores_are_refused(data_dir):
    (data_dir / "versioning/store-id").write_text("another")
    with refused("STORE_MISMATCH"):
        sd.connect(data_dir).runs()


def test_a_store_of_a_later_release_is_refused(orm, data_dir):
    sql.query("INSERT INTO django_migrations (app, name, applied) VALUES ('cas', '9999_future', '2099-01-01')")
    with refused("STORE_TOO_NEW"):
        sd.connect(data_dir).runs()


def test_a_dropped_project_may_be_finalised_inside_anothers_transaction(data_dir):
    code = """if True:
        import gc, sciencediscovery as sd
        from django.db import transaction
        gc.disable()
        old, new = sd.connect(), sd.connect()
        old.put("old")
        old.cycle = old
        del old
        with new.backend.store.connected(), transaction.atomic():
            gc.collect()
    """
    subprocess.run([sys.executable, "-c", code], env=environment(data_dir=data_dir), check=True, timeout=60)
