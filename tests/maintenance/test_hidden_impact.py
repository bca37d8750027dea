"""A report says so when other damage hides what its object affects."""

import pytest

from cas.blobs import blob_of
from tests.support.browsing import text_of
from tests.support.helpers import chat_turn, flip_byte, object_path, write_files

FILE = blob_of(b"content", "data").ref


def report_of(found, ref):
    [report] = [item for item in found if item.digest == ref.digest]
    return report


@pytest.mark.parametrize(("lost", "turns_shown"), [("every folder", None), ("one folder", [1])])
def test_a_lost_folder_hides_the_impact_until_it_is_repaired(
    cli, visit, local, data_dir, work, tmp_path, lost, turns_shown
):
    with local.start_run("a", workspace=work) as run:
        messages, folders = [], []
        for name in ("table.csv", "same.csv"):
            write_files(work, {f"results/{name}": "content"})
            chat_turn(run, messages)
            folders.append(local.snapshot(work / "results"))
    folders = folders if lost == "every folder" else folders[:1]
    copies = write_files(tmp_path / "copies", {ref.hex: local.read(ref) for ref in folders})
    for ref in folders:
        object_path(data_dir, ref).unlink()
    flip_byte(object_path(data_dir, FILE))

    report = report_of(local.verify().damaged, FILE)
    assert (report.impact_hidden, report.turns.get(run.id)) == (True, turns_shown)
    assert report.projects[0].hidden_by == [ref.digest for ref in folders]
    assert "Other damage may hide" in report.next_step
    assert not report_of(local.corruption_reports(), folders[-1]).impact_hidden
    said = cli("damage", status=1).stdout
    assert f"this affects: {folders[0].digest[:19]}" in said and "nothing" not in said
    for page in ("damage/", f"jobs/{local.jobs()[0].id}/"):
        text = text_of(visit(f"/admin/maintenance/{page}"))
        assert "Other damage may hide more" in text and "nothing with a root" not in text

    [report] = local.repair(copies, verify=False).damaged
    assert (report.impact_hidden, report.turns) == (False, {run.id: [0, 1]})
    assert {"results/same.csv", "results/table.csv"} <= set(report.paths)


def test_hiding_damage_that_nobody_has_reported_gets_a_report(local, data_dir, work):
    folder = local.snapshot(write_files(work, {"file": "content"}))
    for ref in (FILE, folder):
        flip_byte(object_path(data_dir, ref))
    [report] = local.quarantine(FILE.digest)
    assert report.projects[0].hidden_by == [folder.digest]
    assert [item.digest for item in local.corruption_reports()] == [FILE.digest, folder.digest]


def test_a_lost_row_hides_the_impact_too(local, orm, data_dir):
    from cas.models import Holding

    inner = local.put_record("Inner", 1, [file := local.put("content")])
    outer = local.put_record("Outer", 1, [inner])
    local.unpin(inner)
    Holding.objects.filter(object__digest=inner.digest).delete()
    flip_byte(object_path(data_dir, file))
    assert report_of(local.verify().damaged, file).projects[0].hidden_by == [outer.digest]
