"""Chromium against gunicorn, as a developer uses it."""

from playwright.sync_api import expect

from sciencediscovery.demo.__main__ import record
from tests.support.helpers import chat_turn, write_files


def test_from_a_failed_tool_to_its_diff_to_a_comparison_and_from_a_figure_to_its_turn(tab, remote, tmp_path):
    run, fork = record(remote, tmp_path)
    tab.reload()
    tab.get_by_role("link", name=run, exact=True).last.click()
    tab.get_by_role("link", name="Tool errors").click()
    expect(tab.locator("[data-row]")).to_have_text(["1"])
    tab.keyboard.press("j")
    tab.keyboard.press("Enter")
    expect(tab.locator(".pair.failed")).to_contain_text("KeyError")
    expect(tab.locator("#files")).to_contain_text("analyse.py")
    tab.keyboard.press("j")
    expect(tab.locator("#files td.added", has_text="nitrate_mg_l").first).to_be_visible()
    tab.get_by_role("button", name="Copy").first.click()
    assert tab.evaluate("getSelection().toString()").startswith(f"sciencediscovery fork {run}@2 ")

    tab.get_by_label("Main").get_by_role("link", name="Runs").click()
    tab.get_by_label(f"Compare {run}").check()
    expect(tab.get_by_role("button", name="Compare")).to_be_disabled()
    tab.get_by_label(f"Compare {fork}").check()
    tab.get_by_role("button", name="Compare").click()
    expect(tab.locator("main")).to_contain_text("turn 4")
    expect(tab.locator("main")).to_contain_text("Keep every value")

    tab.get_by_label("Main").get_by_role("link", name="Artifacts").click()
    tab.get_by_role("link", name="figure.svg").first.click()
    assert tab.locator(".preview img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    tab.locator(f'main svg a[href*="/runs/{run}/turns/5/"]').first.click()
    expect(tab.locator("#reply")).to_contain_text("Here is the figure.")
    assert not tab.complaints


def test_a_live_run_updates_by_itself(tab, remote, project_name):
    with remote.start_run(agent="a") as run:
        tab.goto(f"/admin/p/{project_name}/runs/{run.id}/")
        expect(tab.locator("main")).to_contain_text("No turns yet")
        chat_turn(run, [], "fresh words")
    expect(tab.locator("main")).to_contain_text("fresh words", timeout=20_000)
    expect(tab.locator("h1")).to_contain_text("completed")
    expect(tab.locator("[data-live]")).to_have_count(0)


def test_a_script_in_a_file_never_runs_and_a_name_stays_text(tab, remote, project_name, work):
    script = "<script>console.log('it ran')</script>"
    files = {
        "page.html": f"<h1>Findings</h1>{script}",
        "plot.svg": f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9">{script}</svg>',
        "note.md": script,
        "<b>x": script,
    }
    tree, said = remote.snapshot(write_files(work, files)), []
    tab.on("console", lambda line: said.append(line.text))
    for name in files:
        tab.goto(f"/admin/p/{project_name}/files/{tree.digest}/")
        tab.get_by_role("link", name=name).click()
        expect(tab.locator(".path")).to_have_text(f"workspace / {name}")
        if name == "page.html":
            expect(tab.frame_locator("iframe").locator("h1")).to_have_text("Findings")
        if name in ("page.html", "plot.svg"):
            tab.goto(tab.locator(".preview [src]").get_attribute("src"))
            assert tab.evaluate("window.origin") == "null"
    assert "it ran" not in said and any("Blocked script execution" in line for line in said)


def test_a_maintainer_makes_a_token_with_a_double_click_and_revokes_it(tab, project_name):
    tab.get_by_label("Main").get_by_role("link", name="Access").click()
    expect(tab.locator("h1")).to_contain_text(f"Tokens of {project_name}")
    tab.get_by_label("What it is for").fill("nightly")
    tab.get_by_role("button", name="Create token").dblclick()
    prefix = tab.locator(".command code").inner_text()[:12]
    tab.get_by_role("link", name="Done").click()
    expect(tab.locator("tr", has_text="nightly")).to_have_count(1)
    tab.get_by_label(f"Revoke {prefix}").click()
    tab.get_by_role("button", name="Revoke token").click()
    expect(tab.locator("tr", has_text="nightly")).to_contain_text("revoked")
    assert not tab.complaints
