import sys

from tests.support.helpers import flip_byte, object_path, write_files

PLOT = """svg = '<svg xmlns="http://www.w3.org/2000/svg" width="99" height="99"><circle cx="50" cy="50" r="40"/></svg>'
open("figure.svg", "w").write(svg)
print("drawn")
"""


def publish(project, work):
    project.artifacts.declare("data.csv", content="x\n1\n", origin="uploaded")
    write_files(work, {"plot.py": PLOT})
    with project.start_run("analyst", workspace=work, run_id="r1") as run, run.turn({}) as turn:
        turn.materialize_artifact("data.csv", 1, "data.csv")
        done = turn.execute([sys.executable, "plot.py"], echo=False)
        turn.declare_artifact("figure.svg")
    chips = [{"label": "<b>fig", "id": "figure.svg"}]
    project.artifacts.declare("<b>r.md", content="# Result\nold\n", inputs="figure.svg")
    return project.artifacts.declare("<b>r.md", content="# Result\nnew\n", inputs="<b>r.md", references=chips), done


def test_pages_keep_names_as_text_and_damage_in_place(local, work, visit):
    report, done = publish(local, work)
    for path, shown in {
        "artifacts/": "&lt;b&gt;r.md",
        f"artifacts/{report.version_id}/": "Changes from v1",
        "audit-records/": "plot.py",
        f"audit-records/{done.id}/": "drawn",
    }.items():
        page = visit(f"/admin/p/default/{path}")
        assert shown in page
        assert "<b>r" not in page and "<b>fig" not in page
    flip_byte(object_path(local.data_dir, report.content))
    page = visit(f"/admin/p/default/artifacts/{report.version_id}/")
    assert "OBJECT_DAMAGED" in page and "data.csv" in page


def test_a_figure_leads_to_its_turn(remote, work, tab):
    publish(remote, work)
    tab.get_by_role("link", name="Artifacts", exact=True).click()
    tab.get_by_role("link", name="figure.svg").click()
    tab.locator(".node-turn a").click()
    tab.wait_for_url("**/runs/r1/turns/0/")
    assert "figure.svg" in tab.inner_text("main")
