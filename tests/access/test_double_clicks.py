"""Double clicks, reloads and the back button, in Chromium."""

import pytest

from tests.support.browsing import chromium_tab


@pytest.fixture
def admin_tab(server, remote, admin_cookies, scripts):
    with chromium_tab(server.url, java_script_enabled=scripts) as tab:
        tab.context.add_cookies(
            [{"name": name, "value": value, "url": server.url} for name, value in admin_cookies.items()]
        )
        yield tab


def double_click(tab, label):
    """With a pause between the clicks, so that the first has sent its request before the second comes."""
    box = tab.get_by_role("button", name=label).bounding_box()
    tab.mouse.dblclick(box["x"] + 5, box["y"] + 5, delay=30)


def shown_secret(tab):
    return tab.locator(".command code").inner_text()


def logged(server, action, **match):
    from cas.models import OperatorLogEntry

    return server.store.run(
        lambda: [entry.subject for entry in OperatorLogEntry.objects.filter(action=action, **match)]
    )


@pytest.mark.parametrize("scripts", [False])  # So that both clicks reach the server.
def test_each_secret_is_made_once_and_survives_a_double_click_and_a_reload(admin_tab, server, project_name):
    from sciencediscovery.access import accounts, rights

    tab, name = admin_tab, project_name

    def make(button):
        double_click(tab, button)
        secret = shown_secret(tab)
        tab.reload()
        assert shown_secret(tab) == secret and "sent before" in tab.content()
        return secret

    def is_password(secret):
        return server.store.run(lambda: accounts.get_user(name).check_password(secret))

    tab.goto("/admin/users/")
    tab.locator("#add").get_by_label("Username").fill(name)
    assert is_password(make("Create user"))
    tab.goto(f"/admin/users/?q={name}")
    tab.get_by_label(f"New password for {name}").click()
    assert is_password(make("Make a new password"))
    assert logged(server, "change password", subject=name) == [name]

    tab.goto(f"/admin/access/tokens/?project={name}")
    token = make("Create token")
    assert server.store.run(lambda: rights.of_token(token)).role == "writer"
    assert logged(server, "create token", project_name=name, actor="root") == [token[:12]]

    tab.get_by_role("link", name="Done").click()
    tab.wait_for_url("**/tokens/?project=*")
    with pytest.raises(Exception, match="ERR_CACHE_MISS"):  # The browser has kept no copy of the secret's page.
        tab.go_back()


@pytest.mark.parametrize("scripts", [True])
def test_a_double_click_revokes_or_removes_only_its_own_row(admin_tab, server, project_name):
    from sciencediscovery.access import accounts

    tab, people = admin_tab, [f"{project_name}-{number}" for number in range(3)]
    tokens = [server.token(project_name)[:12] for _ in people]

    def join():
        from django.contrib.auth.models import User

        for name in people:
            User.objects.create(username=name)
            accounts.add_member(name, accounts.get_project(project_name), "reader")

    server.store.run(join)
    for page, row, button, action, subject in (
        ("tokens", f"Revoke {tokens[1]}", "Revoke token", "revoke token", tokens[1]),
        ("members", f"Remove {people[1]}", "Remove member", "remove member", people[1]),
    ):
        tab.goto(f"/admin/access/{page}/?project={project_name}")
        tab.get_by_label(row).dblclick()
        tab.get_by_role("button", name=button).wait_for()
        # The slow second half of a double click, on a button that has appeared under the pointer.
        tab.get_by_role("button", name=button).hover()
        tab.mouse.down(click_count=2)
        tab.mouse.up(click_count=2)
        tab.reload()
        assert logged(server, action, project_name=project_name) == []
        confirmation = tab.url
        double_click(tab, button)
        tab.locator("#rows").wait_for()  # Not `wait_for_url`, which fails when the second click cancels the first.
        tab.reload()
        assert tab.goto(confirmation).status == 200
        assert logged(server, action, project_name=project_name) == [subject]


@pytest.mark.parametrize("scripts", [True])
def test_going_back_to_a_saved_form_does_not_tick_a_box_that_someone_has_cleared_since(admin_tab, server, project_name):
    from django.contrib.auth.models import User

    tab = admin_tab
    user = server.store.run(lambda: User.objects.create(username=project_name, is_active=False))
    tab.goto(f"/admin/users/{user.pk}/")
    tab.get_by_label("Can log in").check()
    tab.get_by_role("button", name="Save").click()
    tab.locator("#rows").wait_for()
    server.store.run(user.save)
    tab.go_back(wait_until="networkidle")  # The browser fills a form in again after the page has loaded.
    assert not tab.get_by_label("Can log in").is_checked()
