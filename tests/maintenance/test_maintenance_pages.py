"""The pages for jobs, damage, storage and deleting."""

import re

from cas.blobs import blob_of
from tests.support.browsing import logged_in, text_of
from tests.support.helpers import chat_turn, flip_byte, object_path, write_files

JOBS = "/admin/maintenance/jobs/"


def hidden_fields(html):
    return {"form_id": re.search(r'name="form_id" value="(\w+)"', html)[1]}


def test_an_operator_verifies_reads_the_report_and_quarantines(visit, local, data_dir, work):
    with local.start_run("a", workspace=write_files(work, {"<b>x": "content"})) as run:
        chat_turn(run, [])
    flip_byte(object_path(data_dir, ref := blob_of(b"content", "data").ref))
    url = visit.client.post(f"{JOBS}add/", {"project": "", "run": ""}).url
    assert "Waiting for a worker" in visit(url)
    local.wait_for_job(local.jobs()[0].id)
    for html in (visit(url), visit("/admin/maintenance/damage/")):
        assert all(part in html for part in (ref.digest, run.id, "&lt;b&gt;x", "wrong-hash"))
    quarantine = re.search(r'href="([^"]*/quarantine/)"', html)[1]
    assert logged_in("maintainer").post(quarantine).status_code == 403
    assert ref.digest in visit(quarantine)
    assert object_path(data_dir, ref).exists()
    assert [visit.client.post(quarantine).status_code for _ in range(2)] == [302, 302]
    assert not object_path(data_dir, ref).exists()
    assert ref.digest in visit("/admin/maintenance/log/")
    assert len(local.audit_log()) == 1
    assert ref.digest not in visit("/admin/maintenance/damage/?closed")
    local.put(b"content", pool="data")
    local.verify()
    assert "No damage is known" in visit("/admin/maintenance/damage/")
    assert "wrong-hash" in visit("/admin/maintenance/damage/?closed")


def test_a_page_that_finds_damage_files_a_report(visit, local, data_dir):
    flip_byte(object_path(data_dir, ref := local.put("content")))
    from sciencediscovery.web.pages import links

    visit(links.download("default", ref), status=500)
    assert [item.digest for item in local.corruption_reports()] == [ref.digest]


def test_a_maintainer_starts_jobs_for_their_own_project_alone(visit, local):
    from sciencediscovery.access import accounts

    accounts.create_project("secret")
    client = logged_in("maintainer")
    forms = [{"project": "default", "quick": "true"}, {"project": "secret"}, {"project": "absent"}, {"project": ""}]
    answers = [client.post(f"{JOBS}add/", form) for form in forms]
    assert [answer.status_code for answer in answers] == [302, 400, 400, 302]
    assert text_of(answers[1].text) == text_of(answers[2].text)
    assert client.post(f"{JOBS}collect/").status_code == 403
    assert client.get("/admin/maintenance/").url == JOBS
    visit("/admin/maintenance/", 403, logged_in("writer"))
    assert [(job.project, job.options) for job in local.jobs()] == [("default", {}), ("default", {"quick": True})]
    for path in ("jobs/", "jobs/add/", "damage/", "storage/", "log/"):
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


def test_a_form_that_is_sent_twice_starts_one_job(visit, local):
    for view in ("add/", "collect/"):
        form = hidden_fields(visit(JOBS + view))
        assert visit.client.post(JOBS + view, form).url == visit.client.post(JOBS + view, form).url
    visit.client.post(f"{JOBS}collect/", form | {"dry_run": "on"})
    assert [(job.kind, job.options) for job in local.jobs()] == [("gc", {"dry_run": True}), ("gc", {}), ("verify", {})]


def test_cancelling_asks_first_and_stops_only_the_job_that_it_names(visit, local):
    first, second = local.start_verify(), local.start_verify()
    cancel = f"{JOBS}{first.id}/cancel/"
    assert cancel in visit(f"{JOBS}{first.id}/") and f"Verify {first.id}" in visit(cancel)
    assert local.get_job(first.id).status == "queued"
    assert [visit.client.post(cancel).status_code for _ in range(2)] == [302, 302]
    assert [local.get_job(job.id).status for job in (first, second)] == ["cancelled", "queued"]


def test_a_deletion_that_is_sent_again_spares_a_new_run_of_the_same_name(visit, local):
    local.start_run("a", run_id="same").finish()
    url = "/admin/p/default/delete/run/same/"
    form = hidden_fields(visit(url))
    assert [visit.client.post(url, form).status_code for _ in range(2)] == [302, 302]
    local.start_run("a", run_id="same")
    assert "nothing more was deleted" in visit.client.post(url, form, follow=True).text
    assert len(local.runs()) == len(local.audit_log()) == 1


def test_a_mistyped_run_is_an_error_in_the_verify_form(visit, local):
    response = visit.client.post(f"{JOBS}add/", {"project": "default", "run": "typo"})
    assert (response.status_code, local.jobs()) == (400, [])
    assert "RUN_NOT_FOUND" in response.text and 'value="typo"' in response.text


def test_a_project_is_deleted_by_typing_its_name(visit, local):
    from sciencediscovery.access import accounts

    accounts.create_project("lab")
    url = "/admin/p/lab/delete/project/lab/"
    assert url in visit("/admin/access/tokens/", project="lab")
    assert [visit.client.post(url, {"name": name}).status_code for name in ("", "default", "lab")] == [400, 400, 302]
    visit("/admin/p/lab/runs/", 404)
    assert "delete project" in visit("/admin/maintenance/log/")
