"""The pages for jobs, damage, storage and deleting."""

from cas.blobs import blob_of
from tests.support.browsing import logged_in
from tests.support.helpers import chat_turn, flip_byte, object_path, write_files


def test_an_operator_verifies_reads_the_report_and_quarantines(visit, local, data_dir, work):
    with local.start_run("a", workspace=write_files(work, {"<b>x": "content"})) as run:
        chat_turn(run, [])
    flip_byte(object_path(data_dir, ref := blob_of(b"content", "data").ref))
    url = visit.client.post("/admin/maintenance/", {"project": "", "run": ""}).url
    assert "Waiting for a worker" in visit(url)
    local.wait_for_job(local.jobs()[0].id)
    for html in (visit(url), visit("/admin/maintenance/damage/")):
        assert all(part in html for part in (ref.digest, run.id, "&lt;b&gt;x", "wrong-hash"))
    assert logged_in("maintainer").post("/admin/maintenance/damage/", {"digest": ref.digest}).status_code == 403
    assert object_path(data_dir, ref).exists()
    visit.client.post("/admin/maintenance/damage/", {"digest": ref.digest})
    assert not object_path(data_dir, ref).exists()
    assert ref.digest in visit("/admin/maintenance/log/")


def test_a_page_that_finds_damage_files_a_report(visit, local, data_dir):
    flip_byte(object_path(data_dir, ref := local.put("content")))
    from sciencediscovery.web.pages import links

    visit(links.download("default", ref), status=500)
    assert [item.digest for item in local.corruption_reports()] == [ref.digest]


def test_a_maintainer_starts_jobs_for_their_own_project_alone(visit, local):
    from sciencediscovery.access import accounts

    accounts.create_project("secret")
    client = logged_in("maintainer")
    forms = [{"project": "default", "quick": "true"}, {"project": "secret"}, {"project": ""}, {"gc": ""}]
    assert [client.post("/admin/maintenance/", form).status_code for form in forms] == [302, 404, 302, 403]
    assert [(job.project, job.options) for job in local.jobs()] == [("default", {}), ("default", {"quick": True})]
    for path in ("", "damage/", "storage/", "log/"):
        assert "secret" not in visit(f"/admin/maintenance/{path}", client=client)
        visit(f"/admin/maintenance/{path}", 403, logged_in("writer"))


def test_the_storage_page_shows_what_deduplication_saves(visit, local, orm, work):
    from sciencediscovery.maintenance import usage

    with local.start_run("a", workspace=write_files(work, {"a/same": "x" * 100, "b/same": "x" * 100})) as run:
        for _ in range(3):
            chat_turn(run, [])
    assert usage.workspace_copies(orm) == (3, 600, 100)
    assert "500 B" in visit("/admin/maintenance/storage/")


def test_deleting_asks_first(visit, local):
    run = local.start_run("a")
    assert "cannot be undone" in visit(f"delete/run/{run.id}/")
    assert logged_in("writer").post(f"/admin/p/default/delete/run/{run.id}/").status_code == 403
    visit.client.post("/admin/p/default/delete/project/default/", {"name": "mistyped"})
    assert len(local.runs()) == 1
    visit.client.post(f"/admin/p/default/delete/run/{run.id}/")
    assert local.runs() == []
