"""A damaged database is found, is named in the same way everywhere, and never reaches a backup."""

import os
import shutil

import httpx
import pytest

import sciencediscovery as sd
from sciencediscovery.maintenance.backup import back_up
from tests.support.databases import PAGE, contents, database_of, query, zero_page, zero_root_of
from tests.support.harness import Cli, Server
from tests.support.helpers import chat_turn, refused


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, empty_store):
    """A closed store with a searched run, a long text and free pages, beside its backup `copy`."""
    folder = tmp_path_factory.mktemp("recorded")
    project = sd.connect(shutil.copytree(empty_store, folder / "store"))
    for name in ("kept", "deleted"):
        with project.start_run("a", run_id=name) as run:
            chat_turn(run, [], "nitrate")
        project.evaluate(name, "quality", 1, rationale="because " * 2_000)
    project.search("nitrate")
    project.delete_run("deleted")
    back_up(project.data_dir, folder / "copy")
    project.backend.store.close()
    return folder


@pytest.fixture
def store(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "both") / "store"


def zero_free_list(store):
    zero_page(store, int.from_bytes(database_of(store).read_bytes()[32:36]))


def zero_end_of_text(store):
    content = database_of(store).read_bytes()
    pages = enumerate((content[start : start + PAGE] for start in range(0, len(content), PAGE)), 1)
    for number, page in pages:
        if page.startswith(bytes(4)) and b"because " in page[4:20]:  # An overflow page that has no next one.
            zero_page(store, number)


def lose_an_index_write(store):
    [(number,)] = query(store, "SELECT rootpage FROM sqlite_master WHERE name = 'runs_by_status'")
    before = database_of(store).read_bytes()[(number - 1) * PAGE : number * PAGE]
    query(store, "UPDATE versioning_run SET status = 'failed'")
    with database_of(store).open("r+b") as file:
        file.seek((number - 1) * PAGE)
        file.write(before)


HARMS = {
    "header": lambda store: zero_page(store, 1),
    "schema": lambda store: zero_page(store, int.from_bytes(database_of(store).read_bytes()[108:112])),
    "table": lambda store: zero_root_of(store, "versioning_turn"),
    "index": lambda store: zero_root_of(store, "runs_by_agent"),
    "search index": lambda store: zero_root_of(store, "search_index_data"),
    "free list": zero_free_list,
    "end of a text": zero_end_of_text,
    "stale index": lose_an_index_write,
    "lost row": lambda store: query(store, "DELETE FROM versioning_run"),
    "truncated": lambda store: os.truncate(database_of(store), 20 * PAGE),
    "one page": lambda store: os.truncate(database_of(store), PAGE),
    "empty": lambda store: os.truncate(database_of(store), 0),
    "missing": lambda store: database_of(store).unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_verify_finds_the_damage_and_backup_leaves_the_good_copy(store, harm):
    HARMS[harm](store)
    before = contents(store.parent / "copy")
    with refused("DATABASE_DAMAGED", "restore a backup"):
        sd.connect(store).verify(everything=True)
    with refused("DATABASE_DAMAGED"):
        back_up(store, store.parent / "copy")
    assert contents(store.parent / "copy") == before


def test_damage_that_arises_during_a_backup_does_not_reach_the_copy(store):
    before = database_of(store.parent / "copy").read_bytes()
    project = sd.connect(store)
    project.put("something to copy")
    project.backend.store.close()
    with refused("DATABASE_DAMAGED", "lost a row"):
        back_up(store, store.parent / "copy", lambda _text: HARMS["lost row"](store))
    assert database_of(store.parent / "copy").read_bytes() == before


def test_a_lost_database_is_not_replaced_by_a_new_store(store):
    database_of(store).unlink()
    for verb in (
        ["runs"],
        ["put", __file__],
        ["serve", "--bind=127.0.0.1:0"],
        ["worker"],
        ["backup", store.parent / "new"],
    ):
        assert "DATABASE_DAMAGED" in Cli(data_dir=store)(*verb, status=1, timeout=60).stderr
    assert not database_of(store).exists()


def test_nothing_is_collected_until_a_damaged_database_passes_a_verify(store):
    lose_an_index_write(store)
    project = sd.connect(store)
    for call in (lambda: project.verify(everything=True), lambda: project.gc(ignore_leases=True)):
        with refused("DATABASE_DAMAGED"):
            call()
    query(store, "REINDEX")
    project.verify(everything=True)
    assert project.gc(ignore_leases=True).objects


def test_a_verify_of_a_project_finds_the_damage_and_nothing_then_says_that_none_is_known(store):
    from tests.support.browsing import logged_in, text_of

    lose_an_index_write(store)
    project = sd.connect(store)
    for call in (project.verify, project.corruption_reports):
        with refused("DATABASE_DAMAGED", "restore a backup"):
            call()
    with project.backend.store.connected():
        browser = logged_in("maintainer")
        assert "Known damageThe database" in text_of(browser.get("/admin/").text)
        assert "restore a backup" in browser.get("/admin/maintenance/damage/").text


def test_a_damaged_database_is_not_migrated(store):
    query(store, "DELETE FROM django_migrations WHERE app = 'search'")
    HARMS["lost row"](store)
    with refused("DATABASE_DAMAGED", "lost a row"):
        sd.connect(store).runs()


def test_a_server_names_the_damage_in_the_api_on_pages_and_in_its_health(store):
    zero_root_of(store, "versioning_turn")
    with Server(store, "--workers", "1") as server:
        project = server.connect()
        with refused("DATABASE_DAMAGED", "restore a backup"):
            project.log("kept")
        with refused("DATABASE_DAMAGED"):
            server.connect(role="operator").verify(everything=True)
        health = httpx.get(f"{server.url}/healthz")
        assert (health.status_code, health.json()["code"]) == (503, "DATABASE_DAMAGED")
        assert "Traceback" not in server.output


@pytest.mark.parametrize("table", ["versioning_turn", "sqlite_autoindex_django_session_1"])
def test_a_page_names_the_damage_even_if_the_login_cannot_be_read(store, table):
    from tests.support.browsing import logged_in

    opened = sd.connect(store).backend.store
    with opened.connected():
        browser = logged_in()
    opened.close()
    zero_root_of(store, table)
    with opened.connected():
        page = browser.get("/admin/p/default/runs/kept/")
    assert page.status_code == 500
    assert "DATABASE_DAMAGED" in page.text and "restore a backup" in page.text


def test_an_object_is_not_called_absent_because_the_database_is_damaged(store):
    zero_root_of(store, "versioning_run")
    with refused("DATABASE_DAMAGED"):
        sd.connect(store).has("kept")


def test_a_damaged_backup_is_named_and_its_objects_are_kept(store):
    copy = store.parent / "copy"
    zero_page(copy, 1)
    assert "restore from another" in Cli(data_dir=copy)("verify", status=1).stderr
    with refused("BACKUP_DAMAGED", "delete that file"):
        back_up(store, copy)
    database_of(copy).unlink()
    assert back_up(store, copy).copied == 0
    assert sd.connect(copy).get_run("kept").turns == 1


def test_verify_finds_rows_that_postgres_has_lost(shared_store):
    project = sd.connect(shared_store.scratch)
    with project.start_run("a") as run:
        chat_turn(run, [])
    assert project.verify(everything=True).faults == 0
    shared_store.query("SET session_replication_role = replica; DELETE FROM versioning_run")
    with refused("DATABASE_DAMAGED", "versioning_run has lost a row"):
        project.verify(everything=True)


def test_a_page_that_postgres_cannot_read_is_damage(services, shared_store):
    project = sd.connect(shared_store.scratch)
    with project.start_run("a") as run:
        chat_turn(run, [])
    shared_store.query("CHECKPOINT")
    [(path,)] = shared_store.query("SELECT pg_relation_filepath('versioning_turn')")
    services.database.stop()
    (services.database.folder / "data" / path).write_bytes(b"\xff" * 8192)
    services.database.start()
    for call in (lambda: project.log(run.id), lambda: project.verify(everything=True)):
        with refused("DATABASE_DAMAGED", "PostgreSQL cannot read"):
            call()


def test_an_empty_database_beside_a_full_bucket_stays_empty_for_the_restore(shared_store):
    shared_store.query("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with refused("DATABASE_DAMAGED", "it is empty"):
        sd.connect(shared_store.scratch).put("x")
    assert shared_store.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
